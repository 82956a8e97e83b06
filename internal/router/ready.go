package router

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// Agents answer a roll call at once, so a quiet spell this long means that all have.
	rollCallQuiet = 250 * time.Millisecond
	// If none has, they may still be reconnecting to a NATS that restarted with the router.
	emptyFleetQuiet = 1500 * time.Millisecond
)

type readiness struct {
	deadline    time.Time
	connectedAt time.Time
	ready       chan struct{} // closed once
	leaving     atomic.Bool
	// These two may be nil.
	ownWorkers func() string
	problems   func() []worker.Problem
}

// ExpectWorkers has readiness wait until lacking, which names the router's own workers that have yet to join, returns "".
// Call it before Run.
func (r *Router) ExpectWorkers(lacking func() string) { r.readiness.ownWorkers = lacking }

// WatchProblems names who knows what is wrong with the process around the router. Call it before anything asks for Problems.
func (r *Router) WatchProblems(list func() []worker.Problem) { r.readiness.problems = list }

// Problems lists what is wrong with this replica rather than with a worker. None of them makes it unready.
func (r *Router) Problems() []worker.Problem {
	if r.readiness.problems == nil {
		return nil
	}
	return r.readiness.problems()
}

func (s *readiness) lackingWorkers() string {
	if s.ownWorkers == nil {
		return ""
	}
	return s.ownWorkers()
}

// Ready reports whether the router should get traffic, and why in a few words. It turns
// true once the router is in sync or its deadline has passed, and false again only for Leave.
func (r *Router) Ready() (bool, string) {
	if r.readiness.leaving.Load() {
		return false, "shutting down"
	}
	lacking := r.lacking()
	switch ready := r.readiness.isReady(); {
	case lacking == "" && ready:
		return true, "ready"
	case ready:
		return true, "degraded: " + lacking
	case lacking == "":
		return false, "starting: waiting for agents to answer"
	}
	return false, "starting: " + lacking
}

// Started is closed when the router first turns ready.
func (r *Router) Started() <-chan struct{} { return r.readiness.ready }

// Leave makes the router unready for good. It goes on serving what still comes.
func (r *Router) Leave() { r.readiness.leaving.Store(true) }

// Leaving reports whether Leave has been called.
func (r *Router) Leaving() bool { return r.readiness.leaving.Load() }

func (s *readiness) isReady() bool {
	select {
	case <-s.ready:
		return true
	default:
		return false
	}
}

// lacking names what keeps the router from being in sync, or returns "".
func (r *Router) lacking() string {
	if !r.config.Fleet.Connected() {
		return "NATS is not connected"
	}
	if lacking := r.readiness.lackingWorkers(); lacking != "" {
		return lacking
	}
	if model := r.Members.LoadingTokenizer(); model != "" {
		return "the tokenizer of " + model + " is loading"
	}
	if behind := r.Members.Unmirrored(); behind > 0 {
		return fmt.Sprintf("the caches of %d workers are not mirrored yet", behind)
	}
	if !r.config.Records.Synced() {
		return "the adapter registry has not been read"
	}
	return ""
}

// LoadingTokenizer names a model whose tokenizer is loading, or returns "".
func (s *Members) LoadingTokenizer() string {
	for _, m := range s.models() {
		if m.tokenizer.Loading() {
			return m.name
		}
	}
	return ""
}

// Unmirrored counts the workers of which the router lacks some rank's cache.
func (s *Members) Unmirrored() (workers int) {
	s.each(func(w *member) {
		if slices.ContainsFunc(w.Ranks, func(rank *pool.Rank) bool { return rank.Follower.Behind() }) {
			workers++
		}
	})
	return workers
}

// checkReadiness belongs to Run's goroutine.
func (r *Router) checkReadiness(now time.Time) {
	s := &r.readiness
	if s.isReady() {
		return
	}
	if s.connectedAt.IsZero() || !r.config.Fleet.Connected() {
		s.connectedAt = now
	}
	r.Members.mu.Lock()
	empty, lastJoin := r.Members.count == 0, r.Members.lastJoin
	r.Members.mu.Unlock()
	if empty && !r.config.Fleet.Connected() {
		// Being ready would only draw requests away from replicas that can serve them.
		s.deadline = now.Add(r.config.ReadyTimeout)
	}
	quiet := min(now.Sub(s.connectedAt), now.Sub(lastJoin)) >= rollCallQuiet && (!empty || now.Sub(s.connectedAt) >= emptyFleetQuiet)
	switch lacking := r.lacking(); {
	case lacking == "" && quiet:
		r.log(zap.InfoLevel, "ready")
	case now.After(s.deadline):
		r.log(zap.WarnLevel, "ready, but degraded: the wait for sync ran out", "lacking", lacking)
	default:
		return
	}
	close(s.ready)
}

// AwaitStart gives a router that has only just started a moment to meet its workers,
// so that a client's first request is not refused for being quick.
func (r *Router) AwaitStart(ctx context.Context) {
	if r.readiness.isReady() {
		return
	}
	select {
	case <-r.readiness.ready:
	case <-ctx.Done():
	case <-time.After(2 * time.Second):
	}
}
