package e2e

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func awaitNothingHeld(t *testing.T, router *rig.Router, workers []*sim.Server) {
	t.Helper()
	awaitOpen(t, workers, 0)
	rig.Eventually(t, "all is back at zero", func() bool {
		state := router.Core.Pools()[0]
		return router.IsIdle() && state.Queued == 0 && state.PredictionNodes == 0 && router.Frontend.BytesInFlight() == 0
	})
}

func TestAbortsAtEveryStageLeaveNothingBooked(t *testing.T) {
	t.Parallel()
	// Each stage keeps a request from getting further, and returns the test for its having got there.
	for name, prepare := range map[string]func(*testing.T, *rig.Router, []*sim.Server, rig.Body) (reached func() bool, undo func()){
		"in the queue": func(_ *testing.T, r *rig.Router, _ []*sim.Server, _ rig.Body) (func() bool, func()) {
			return func() bool { return r.Core.Pools()[0].Queued == 1 }, closeWorkers(r, "a", "b")
		},
		"before its prompt": func(t *testing.T, _ *rig.Router, w []*sim.Server, _ rig.Body) (func() bool, func()) {
			return func() bool { return w[0].Open()+w[1].Open() == 1 }, holdAll(t, w, 0)
		},
		"in its answer": func(t *testing.T, _ *rig.Router, w []*sim.Server, _ rig.Body) (func() bool, func()) {
			return func() bool { return w[0].Stats().GeneratedTokens+w[1].Stats().GeneratedTokens >= 5 }, holdAll(t, w, 5)
		},
		"in a retry": func(t *testing.T, r *rig.Router, w []*sim.Server, body rig.Body) (func() bool, func()) {
			r.Served(openai.Completions, body, "X-Kvrouter-Worker", "b")
			r.AwaitCached(body.AsQuery(), "b", 384)
			setFaults(t, w[1], sim.Faults{Status: http.StatusTooManyRequests})
			return func() bool { return w[0].Open() == 1 && w[1].Stats().Received == 2 }, w[0].Hold(0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for _, streamed := range []bool{false, true} {
				workers := rig.Workers(t, 2, sim.Config{})
				router := rig.Serve(t, workers)
				body := rig.Body{"model": "demo", "prompt": rig.Tokens(1, 400), "max_tokens": 20, "stream": streamed}
				reached, undo := prepare(t, router, workers, body)
				ctx, abort := context.WithCancel(t.Context())
				go func() { _, _ = router.Try(ctx, http.MethodPost, router.URL+string(openai.Completions), body) }()
				rig.Eventually(t, "the request is "+name, reached)
				abort()
				rig.Eventually(t, "its client is known to have left", func() bool { return router.Frontend.BytesInFlight() == 0 })
				undo()
				awaitNothingHeld(t, router, workers)
			}
		})
	}
}

func TestAnAbortedUploadLeavesNothingHeld(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, workers)
	rest, sender := io.Pipe()
	request := orPanic(http.NewRequest(http.MethodPost, router.URL+string(openai.Completions), io.MultiReader(strings.NewReader("{"), rest)))
	go func() { _, _ = router.HTTP.Do(request) }() //nolint:bodyclose // it gets no response
	rig.Eventually(t, "the body is being read", func() bool { return router.Frontend.BytesInFlight() > 0 })
	sender.CloseWithError(context.Canceled)
	awaitNothingHeld(t, router, workers)
}

func TestAbortsAtRandomMomentsLeaveNothingBooked(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{Speedup: 20})
	router := rig.Serve(t, workers)
	setFaults(t, workers[1], sim.Faults{Status: http.StatusTooManyRequests}) // so that some are aborted in a retry
	var clients sync.WaitGroup
	for client := range 25 {
		clients.Go(func() {
			random := rand.New(rand.NewPCG(uint64(client), 0))
			for i := range 40 {
				body := rig.Body{"model": "demo", "prompt": rig.Tokens(client*100+i, 400), "max_tokens": 2000, "stream": i%2 == 0}
				ctx, abort := context.WithTimeout(t.Context(), time.Duration(random.IntN(60_000))*time.Microsecond)
				_, _ = router.Try(ctx, http.MethodPost, router.URL+string(openai.Completions), body)
				abort()
			}
		})
	}
	clients.Wait()
	awaitNothingHeld(t, router, workers)
}
