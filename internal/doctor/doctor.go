// Package doctor finds out whether cache-aware routing works on each worker, by trying it.
//
// It sends a few short prompts twice through a router, pinned to one worker, and compares
// the router's tokens, the worker's events and the reuse that the engine reports. A Doctor
// is safe for concurrent use, and runs one examination at a time.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// The verdicts on a worker.
const (
	Pass = "pass"
	Warn = "warn"
	Fail = "fail"
)

// What only an examination can find.
const (
	unreachable  worker.ProblemKind = "unreachable"
	probeFailed  worker.ProblemKind = "probe_failed"
	scopeIgnored worker.ProblemKind = "scope_ignored"
)

const (
	workersAtOnce = 32
	joinWait      = 15 * time.Second
	pollInterval  = 25 * time.Millisecond
)

// Config configures a Doctor.
type Config struct {
	Router  *router.Router
	Catalog *lora.Catalog
	HTTP    *http.Client // reaches the engines
	// Expected are the workers that the router was told of, so that one that never joined fails too.
	Expected []worker.Spec
}

// Doctor examines a router's workers.
type Doctor struct {
	Config
	turn chan struct{}
}

// New returns a Doctor.
func New(config Config) *Doctor { return &Doctor{Config: config, turn: make(chan struct{}, 1)} }

// Examine diagnoses the workers with these ids, or all if there are none.
func (d *Doctor) Examine(ctx context.Context, ids []string) (*pb.DiagnoseResponse, error) {
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	urls := map[string]string{}
	for _, spec := range d.Expected {
		urls[spec.ID(spec.URL)] = spec.URL
	}
	for _, state := range d.Router.Workers() {
		urls[state.ID] = state.URL
	}
	for _, id := range ids {
		if urls[id] == "" {
			return nil, openai.Refuse(http.StatusNotFound, "worker_not_found", "there is no worker %.300q; kvrouter workers lists them", id)
		}
	}
	out := &pb.DiagnoseResponse{}
	var examinations errgroup.Group
	examinations.SetLimit(workersAtOnce)
	for id, url := range urls {
		if len(ids) == 0 || slices.Contains(ids, id) {
			x := &examination{Doctor: d, Diagnosis: &pb.Diagnosis{Id: id, Url: url}, client: &engine.Client{URL: url, HTTP: d.HTTP}}
			out.Workers = append(out.Workers, x.Diagnosis)
			examinations.Go(func() error { x.run(ctx); return ctx.Err() })
		}
	}
	if err := examinations.Wait(); err != nil {
		return nil, err
	}
	slices.SortFunc(out.Workers, func(a, b *pb.Diagnosis) int { return cmp.Compare(a.Id, b.Id) })
	out.Ok = len(out.Workers) > 0 && !slices.ContainsFunc(out.Workers, func(w *pb.Diagnosis) bool { return w.Verdict == Fail })
	return out, nil
}

// An examination fills in the diagnosis of one worker.
type examination struct {
	*Doctor
	*pb.Diagnosis
	client  *engine.Client
	state   router.WorkerState
	dialect engine.Dialect
}

func (x *examination) run(ctx context.Context) {
	if x.reach(ctx) {
		x.probe(ctx)
		x.refresh()
		x.adoptKnownProblems()
		x.Engine, x.Model, x.Mode, x.BlockSize = x.state.Engine, x.state.Model, string(x.state.Mode), uint32(x.state.BlockSize)
		if x.state.Mode != worker.Exact && len(x.Problems) == 0 {
			x.warn("its mode is %s, so the router goes partly or wholly by predictions; %s", x.state.Mode, router.Advice(x.dialect, worker.EventsSilent))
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
	cause := "it lists a model, but its other routes do not answer as its engine's should"
	if err != nil {
		cause = err.Error()
	}
	x.Problems = append(x.Problems, &pb.Problem{
		Kind: string(unreachable), Cause: cause, Fix: "check the URL and any engine= key, and that the engine has finished starting",
	})
	return false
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
			Kind: string(kind), Cause: fmt.Sprintf(format, args...), Fix: cmp.Or(fix, router.Advice(x.dialect, kind)),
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
