// Package doctor finds out whether cache-aware routing works on each worker, by trying it.
//
// It sends a few short prompts twice through a router, pinned to one worker, and compares
// the router's tokens, the worker's events and the reuse that the engine reports. A Doctor
// is safe for concurrent use, and runs one examination at a time.
package doctor

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/lora"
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
const probeFailed worker.ProblemKind = "probe_failed"

const (
	workersAtOnce = 32
	joinWait      = 15 * time.Second
	pollInterval  = 25 * time.Millisecond
)

// Config configures a Doctor.
type Config struct {
	Router  *router.Router
	Gate    *call.Gate
	Catalog *lora.Catalog
	HTTP    *http.Client // reaches the engines
	// Expected are the workers that the router was told of, so that one that never joined fails too.
	Expected func() []worker.Spec
}

// Doctor examines a router's workers.
type Doctor struct {
	Config
	turn chan struct{}
}

// New returns a Doctor.
func New(config Config) *Doctor { return &Doctor{Config: config, turn: make(chan struct{}, 1)} }

// Examine diagnoses the workers with these ids, or all if there are none. It fails if the router stays too far from ready to judge them.
func (d *Doctor) Examine(ctx context.Context, ids []string) (*pb.DiagnoseResponse, error) {
	select {
	case d.turn <- struct{}{}:
		defer func() { <-d.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// A router with workers of its own knows them at once, and a dead one must not hold up its own diagnosis.
	if len(d.Expected()) == 0 {
		if err := d.awaitFleet(ctx); err != nil {
			return nil, err
		}
	}
	urls := map[string]string{}
	for _, spec := range d.Expected() {
		urls[spec.ID(spec.URL)] = spec.URL
	}
	for _, state := range d.Router.KnownWorkers() {
		urls[state.ID] = state.URL
	}
	for _, id := range ids {
		if urls[id] == "" {
			return nil, apierror.New(apierror.NotFound, "worker_not_found", "there is no worker %.300q; kvrouter workers lists them", id)
		}
	}
	out := &pb.DiagnoseResponse{}
	examinations, ctx := errgroup.WithContext(ctx)
	examinations.SetLimit(workersAtOnce)
	for id, url := range urls {
		if len(ids) == 0 || slices.Contains(ids, id) {
			x := d.newExamination(id, url)
			out.Workers = append(out.Workers, x.Diagnosis)
			examinations.Go(func() error { return x.run(ctx) })
		}
	}
	if err := examinations.Wait(); err != nil {
		return nil, err
	}
	slices.SortFunc(out.Workers, func(a, b *pb.Diagnosis) int { return cmp.Compare(a.Id, b.Id) })
	out.Ok = len(out.Workers) > 0 && !slices.ContainsFunc(out.Workers, func(w *pb.Diagnosis) bool { return w.Verdict == Fail })
	return out, nil
}
