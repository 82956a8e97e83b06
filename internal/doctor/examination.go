package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// An examination fills in the diagnosis of one worker.
type examination struct {
	*Doctor
	*pb.Diagnosis
	client  *engine.Client
	state   router.WorkerState
	dialect engine.Dialect
	pins    http.Header // of its probes
}

func (x *examination) run(ctx context.Context) {
	if x.reach(ctx) {
		x.probe(ctx)
		x.refresh()
		x.adoptKnownProblems()
		x.Engine, x.Model, x.Mode, x.BlockSize = x.state.Engine, x.state.Model, string(x.state.Mode), uint32(x.state.BlockSize)
		if x.state.Mode != worker.Exact && len(x.Problems) == 0 && !x.onlyReceives() {
			x.warn("its mode is %s, so the router goes partly or wholly by predictions; %s", x.state.Mode, monitor.Advice(x.dialect, worker.EventsSilent))
		}
	}
	switch {
	case len(x.Problems) > 0:
		x.Verdict = Fail
	case len(x.Warnings) > 0:
		x.Verdict = Warn
	default:
		x.Verdict = Pass
	}
}

// reach asks the engine itself first, since a worker that does not join cannot say why.
func (x *examination) reach(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, joinWait)
	defer cancel()
	_, err := x.client.Models(ctx)
	if err == nil && await(ctx, x.refresh) {
		return true
	}
	problem := &pb.Problem{
		Kind:  string(worker.Unreachable),
		Cause: "it lists a model, but its other routes do not answer as its engine's should",
		Fix:   "check the URL and any engine= key, and that the engine has finished starting",
	}
	if err != nil {
		problem.Cause = err.Error()
	}
	if refusal, ok := errors.AsType[*engine.StatusError](err); ok && (refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden) {
		problem.Fix = "give the engine's key with --worker-key-file"
	}
	x.Problems = append(x.Problems, problem)
	return false
}

// refresh reads the worker's state again, and reports whether it is there.
func (x *examination) refresh() bool {
	state, ok := x.Router.Worker(x.Id)
	if ok {
		x.state, x.dialect = state, dialects.Named(state.Engine)
	}
	return ok
}

// adoptKnownProblems prefers the words of the agent and the router, which have watched for longer.
func (x *examination) adoptKnownProblems() {
	var known []*pb.Problem
	for _, p := range x.state.Problems {
		known = append(known, &pb.Problem{Kind: string(p.Kind), Cause: p.Cause, Fix: p.Fix})
	}
	found := x.Problems
	x.Problems = known
	for _, p := range found {
		kind := worker.ProblemKind(p.Kind)
		if !x.has(kind) && (kind != worker.EventsSilent || !x.has(worker.EventsUndecodable)) {
			x.Problems = append(x.Problems, p)
		}
	}
}

func (x *examination) has(kind worker.ProblemKind) bool {
	return slices.ContainsFunc(x.Problems, func(p *pb.Problem) bool { return p.Kind == string(kind) })
}

// report keeps the first finding of each kind. With no fix, it takes the engine's advice.
func (x *examination) report(kind worker.ProblemKind, fix, format string, args ...any) {
	if !x.has(kind) {
		x.Problems = append(x.Problems, &pb.Problem{
			Kind: string(kind), Cause: fmt.Sprintf(format, args...), Fix: cmp.Or(fix, monitor.Advice(x.dialect, kind)),
		})
	}
}

func (x *examination) warn(format string, args ...any) {
	if warning := fmt.Sprintf(format, args...); !slices.Contains(x.Warnings, warning) {
		x.Warnings = append(x.Warnings, warning)
	}
}

// await reports whether a condition came to hold before ctx ended.
func await(ctx context.Context, holds func() bool) bool {
	for !holds() {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pollInterval):
		}
	}
	return true
}
