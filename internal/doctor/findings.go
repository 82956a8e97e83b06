package doctor

import (
	"cmp"
	"fmt"
	"slices"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// findings collects one worker's problems and warnings, each once, and comes to a verdict.
type findings struct {
	*pb.Diagnosis
	dialect engine.Dialect // of the worker's engine, once it has joined
}

// adoptKnownProblems prefers the words of the agent and the router, which have watched for longer.
func (f *findings) adoptKnownProblems(problems []worker.Problem) {
	var known []*pb.Problem
	for _, p := range problems {
		known = append(known, &pb.Problem{Kind: string(p.Kind), Cause: p.Cause, Fix: p.Fix})
	}
	found := f.Problems
	f.Problems = known
	for _, p := range found {
		kind := worker.ProblemKind(p.Kind)
		if !f.has(kind) && (kind != worker.EventsSilent || !f.has(worker.EventsUndecodable)) {
			f.Problems = append(f.Problems, p)
		}
	}
}

func (f *findings) has(kind worker.ProblemKind) bool {
	return slices.ContainsFunc(f.Problems, func(p *pb.Problem) bool { return p.Kind == string(kind) })
}

// report keeps the first finding of each kind. With no fix, it takes the engine's advice.
func (f *findings) report(kind worker.ProblemKind, fix, format string, args ...any) {
	if !f.has(kind) {
		f.Problems = append(f.Problems, &pb.Problem{
			Kind: string(kind), Cause: fmt.Sprintf(format, args...), Fix: cmp.Or(fix, monitor.Advice(f.dialect, kind)),
		})
	}
}

func (f *findings) warn(format string, args ...any) {
	if warning := fmt.Sprintf(format, args...); !slices.Contains(f.Warnings, warning) {
		f.Warnings = append(f.Warnings, warning)
	}
}

func (f *findings) conclude() {
	switch {
	case len(f.Problems) > 0:
		f.Verdict = Fail
	case len(f.Warnings) > 0:
		f.Verdict = Warn
	default:
		f.Verdict = Pass
	}
}
