package router

import (
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

func TestAnEnginesOwnAdapterIsNoTargetOnceItsWorkersDrain(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("holder", worker.Exact)
	other := b.join("other", worker.Exact)
	other.Adapters = nil
	b.beat(other)
	if err := b.Replicas.SetDraining("holder", peers.Drain{Draining: true}); err != nil {
		t.Fatal(err)
	}
	alias := lora.Alias{Name: "chat", Targets: []lora.Target{{Model: "adapter", Weight: 100}, {Model: "m", Weight: 1}}}
	n := resolution{router: b.Router, table: b.Members.names.Load(), request: &Request{TokenIDs: promptOf(1, 10)}}
	if target := n.chooseTarget(alias); target != "m" {
		t.Errorf("the request goes to %q", target)
	}
}

func TestAnAdapterIsNotSentToAWorkerWhoseAgentCannotLoadIt(t *testing.T) {
	b, version := newBench(t, scheduler.Config{}), lora.Version{Name: "sql", Digest: "0123456789abcdef0123456789abcdef"}
	holder, idle := b.join("holder", worker.Exact), b.join("idle", worker.Exact)
	holder.Adapters = []worker.Adapter{{EngineName: version.EngineName(), Digest: version.Digest, State: worker.AdapterReady}}
	idle.LoadsAdapters = true
	for _, want := range []string{"idle", "holder"} {
		b.pass(5*time.Second, time.Second)
		for seed := range 10 {
			b.route(Request{TokenIDs: promptOf(seed, 100_000), Pin: "holder"})
		}
		plan, err := b.PlanLoad(version)
		if err != nil {
			t.Fatal(err)
		}
		if decision, err := b.Query(plan); err != nil || decision.Worker != want {
			t.Errorf("the request goes to %q, want %q: %v", decision.Worker, want, err)
		}
		delete(b.statuses, "idle")
	}
}
