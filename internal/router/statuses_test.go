package router

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

func newLargeBench(t *testing.T) *bench {
	b := newBench(t, scheduler.Config{})
	first := b.join("a", worker.Exact)
	for i := range batchFromWorkers {
		status := *first
		status.ID, status.Agent, status.Ranks = fmt.Sprint(i), fmt.Sprint("agent ", i), slices.Clone(first.Ranks)
		b.Members.Heartbeat(status)
	}
	return b
}

func (b *bench) isDraining(id string) bool {
	state, _ := b.Worker(id)
	return state.Draining
}

func TestALargeFleetsHeartbeatDoesNotWaitForAQuery(t *testing.T) {
	b := newLargeBench(t)
	m, status, taken := b.Members.get("a").model, *b.statuses["a"], make(chan struct{})
	status.Draining = true
	m.mu.RLock()
	go func() {
		defer close(taken)
		b.Members.Heartbeat(status)
	}()
	select {
	case <-taken:
	case <-time.After(30 * time.Second):
		t.Error("the heartbeat waits for the query, and so do the events behind it")
	}
	m.mu.RUnlock()
	<-taken
	if b.tick(b.now()); !b.isDraining("a") {
		t.Error("the next tick did not apply the heartbeat")
	}
}

func TestAPendingHeartbeatDoesNotUndoWhatFollowsIt(t *testing.T) {
	for name, follow := range map[string]func(*bench, *worker.Status){
		"another heartbeat": func(*bench, *worker.Status) {},
		"a new epoch":       func(_ *bench, status *worker.Status) { status.Ranks[0].Epoch++ },
		"a new agent":       func(_ *bench, status *worker.Status) { status.Agent = "its next agent" },
		"a goodbye":         func(b *bench, status *worker.Status) { b.Members.Goodbye(status.ID, status.Agent) },
	} {
		t.Run(name, func(t *testing.T) {
			b := newLargeBench(t)
			status, prompt := b.statuses["a"], promptOf(1, 100)
			status.Draining = true
			b.beat(status)
			status.Draining = false
			follow(b, status)
			b.beat(status)
			b.store("a", prompt)
			b.tick(b.now())
			if draining, cached := b.isDraining("a"), b.cached(prompt); draining || cached != 96 {
				t.Errorf("draining: %v; %d tokens are cached, want 96", draining, cached)
			}
		})
	}
}
