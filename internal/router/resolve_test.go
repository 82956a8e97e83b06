package router

import (
	"testing"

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
