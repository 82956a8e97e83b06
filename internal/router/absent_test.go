package router

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// die has a worker fail its probes with its agent silent, until it is out of its pool.
func (b *bench) die(id string) {
	delete(b.statuses, id)
	w := b.Members.get(id)
	for range 3 {
		w.model.locked(func() { w.monitor.Probed(b.now(), monitor.Unreachable) })
	}
	b.pass(15*time.Second, time.Second)
}

func TestAWorkerThatDiedWithItsAgentStaysListedUntil(t *testing.T) {
	for name, end := range map[string]func(*bench, worker.Status){
		"an hour has passed": func(b *bench, _ worker.Status) { b.pass(absentRetention, time.Minute) },
		"it is back":         func(b *bench, _ worker.Status) { b.join("a", worker.Exact) },
		"another has its address": func(b *bench, status worker.Status) {
			status.ID, status.Agent = "b", "another"
			b.Members.Heartbeat(status)
		},
		"it is removed": func(b *bench, _ worker.Status) {
			agent, _ := b.Absent.SilentAgent("a")
			b.Members.Goodbye("a", agent)
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, scheduler.Config{})
			b.join("a", worker.Exact)
			status := b.Members.get("a").Status
			b.die("a")
			b.pass(absentRetention-time.Minute, time.Minute)
			known := b.KnownWorkers()
			if len(b.Workers()) != 0 || len(known) != 1 || known[0].Healthy || !known[0].Absent || known[0].Model != status.Model ||
				!strings.Contains(known[0].Problems[0].Cause, "refuses connections") {
				t.Fatalf("the workers are %+v", known)
			}
			end(b, status)
			if known := b.KnownWorkers(); len(known) != len(b.Workers()) {
				t.Errorf("the workers are still %+v", known)
			}
		})
	}
}

func TestWaitingAgentsAreBoundedAndOurOwnOutlastsItsTwin(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	waiting := worker.Waiting{ID: "a", URL: "http://127.0.0.1:1", Agent: "own", Cause: "ours"}
	b.Members.AnnounceWaiting(waiting)
	waiting.Agent, waiting.Cause = "twin", strings.Repeat("long", 1000)
	b.Absent.Heartbeat(waiting)
	b.Members.Goodbye("a", "twin")
	for i := range maxWorkers + 1 {
		waiting.ID = "w" + strconv.Itoa(i)
		b.Absent.Heartbeat(waiting)
	}
	if known := b.KnownWorkers(); len(known) != maxWorkers || len(known[1].Problems[0].Cause) > 600 {
		t.Fatalf("%d workers are listed, with causes of %d bytes", len(known), len(known[1].Problems[0].Cause))
	}
	b.pass(2*absentRetention, absentRetention)
	if known := b.KnownWorkers(); len(known) != 1 || !strings.HasSuffix(known[0].Problems[0].Cause, "ours") {
		t.Errorf("%d workers are left", len(known))
	}
}

func TestADrainLastsWhileItsWorkerIsAbsent(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.Members.AnnounceWaiting(worker.Waiting{ID: "a", URL: b.url, Agent: "own"})
	if err := b.Replicas.SetDraining("a", peers.Drain{Draining: true}); err != nil {
		t.Fatal(err)
	}
	b.pass(2*peers.DrainRetention, peers.DrainRetention)
	b.join("a", worker.Exact)
	if state, _ := b.Worker("a"); !state.Draining {
		t.Error("a worker that was away for two hours came back undrained")
	}
}
