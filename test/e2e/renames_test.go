package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestInARollingRenameEveryWorkerThatListsANameServesIt(t *testing.T) {
	t.Parallel()
	bus, workers := rig.StartNATS(t, server.Options{}), rig.Workers(t, 2, sim.Config{})
	rig.Agent(t, "--worker", workers[0].Spec(), "--nats", bus.URL)
	rig.Agent(t, "--worker", workers[1].Spec(), "--nats", bus.URL, "--model", "renamed")
	r := rig.Start(t, "--nats", bus.URL)
	r.AwaitReady()
	r.AwaitWorkers(2)
	r.Core.Members.SetModels([]router.ModelConfig{{Name: sim.DefaultModel, Aliases: []string{"configured"}}})
	r.Call(http.MethodPost, "/v1/loras", adapterOrder("tuned", adapterFolder(t, "w")).With("base_model", sim.DefaultModel), nil)
	for _, name := range []string{sim.DefaultModel, "configured"} {
		if got := firstTurns(t, r, name); min(strings.Count(got, "a"), strings.Count(got, "b")) < 15 {
			t.Errorf("%s was served by %s", name, got)
		}
	}
	if got := firstTurns(t, r, "renamed"); strings.Contains(got, "a") {
		t.Errorf("the new name was served by %s", got)
	}
	for _, id := range []string{"a", "b"} {
		for _, name := range []string{sim.DefaultModel, "tuned", ""} {
			if reply := r.Served(openai.Chat, rig.Chat(name, "Hello"), "X-Kvrouter-Worker", id); reply.Worker() != id {
				t.Errorf("%q, pinned to %s, went to %s", name, id, reply.Worker())
			}
		}
	}
	for i := range 10 {
		first := r.Served(openai.Chat, rig.Chat(sim.DefaultModel, fmt.Sprint(i)))
		if next := r.Served(openai.Chat, rig.Chat(sim.DefaultModel, fmt.Sprint(i), "Yes.", "Why?")); next.Worker() != first.Worker() {
			t.Errorf("conversation %d left its cache", i)
		}
	}

	r.Core.Members.SetModels(nil)
	wantAdapterRefusal(t, r.Post(openai.Chat, rig.Chat("configured", "Hello")), http.StatusNotFound, "model_not_found")
	_ = workers[0].Close()
	if got := firstTurns(t, r, sim.DefaultModel); strings.Contains(got, "a") {
		t.Errorf("with its first worker dead, the name was served by %s", got)
	}
}

func TestAWorkerThatComesBackWithOtherWeightsIsShown(t *testing.T) {
	t.Parallel()
	address := fmt.Sprint("127.0.0.1:", rig.ReservePort(t, "127.0.0.1"))
	w := rig.Worker(t, sim.Config{Model: "first", Listen: address})
	r := rig.Start(t, "--worker", w.URL()+",name=a", "--model", "first")
	r.AwaitWorkers(1)
	for _, model := range []string{"second", "first"} {
		_ = w.Close()
		w = rig.Worker(t, sim.Config{Model: model, Listen: address})
		rig.Eventually(t, "the problem follows the weights", func() bool {
			state := r.State("a")
			return state.Healthy && worker.HasProblem(state.Problems, worker.WeightsChanged) == (model == "second")
		})
	}
	if log := rig.Text(r.Logs.All()); !strings.Contains(log, `other weights: "second"`) {
		t.Errorf("the log is:\n%s", log)
	}
}
