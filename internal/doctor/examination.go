package doctor

import (
	"context"
	"errors"
	"net/http"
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
	findings
	sender sender
	client *engine.Client
	state  router.WorkerState
	pins   http.Header // of its probes
}

func (d *Doctor) newExamination(id, url string) *examination {
	return &examination{
		Doctor: d, findings: findings{Diagnosis: &pb.Diagnosis{Id: id, Url: url}},
		sender: sender{gate: d.Gate, http: d.HTTP, newID: d.Router.NewID, worker: id}, client: &engine.Client{URL: url, HTTP: d.HTTP},
	}
}

func (x *examination) run(ctx context.Context) error {
	if x.reach(ctx) {
		if err := x.awaitRouter(ctx); err != nil {
			return err
		}
		x.probe(ctx)
		x.refresh()
		x.adoptKnownProblems(x.state.Problems)
		x.Engine, x.Model, x.Mode, x.BlockSize = x.state.Engine, x.state.Model, string(x.state.Mode), uint32(x.state.BlockSize)
		if x.state.Mode != worker.Exact && len(x.Problems) == 0 && !x.onlyReceives() {
			x.warn("its mode is %s, so the router goes partly or wholly by predictions; %s", x.state.Mode, monitor.Advice(x.dialect, worker.EventsSilent))
		}
		x.warnOfRouter()
	}
	x.conclude()
	return ctx.Err()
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
