package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestNoVersionBecomesCurrentBeforeItHasLoaded(t *testing.T) {
	t.Parallel()
	workers, dir := rig.Workers(t, 1, sim.Config{}), t.TempDir()
	r, w := rig.Serve(t, workers, "--lora-resolver", dir, "--lora-refresh", "50ms", "--lora-grace", "1s"), workers[0]
	failLoads := func(fail bool) {
		if err := w.SetFaults(sim.Faults{FailLoads: fail}); err != nil {
			t.Fatal(err)
		}
	}
	upload := func(name, weights string) {
		loratest.Write(t, filepath.Join(dir, name), loratest.Files(sim.DefaultModel, weights))
	}
	earlier := addAdapter(r, "added", adapterFolder(t, "1"))
	current := addAdapter(r, "added", adapterFolder(t, "2"))
	canary := startCanary(r, "added", adapterFolder(t, "3"), 0)
	upload("found", "one")
	r.Served(openai.Completions, adapterPrompt("found"))
	r.Call(http.MethodPost, "/v1/loras/found/keep", rig.Body{"min_workers": 1}, nil)
	found := listedAdapter(r, "found")
	rig.Eventually(t, "only the kept adapter is loaded", func() bool { return slices.Equal(w.Adapters(), []string{found.EngineName}) })

	failLoads(true)
	for path, body := range map[string]rig.Body{
		"/v1/loras":                adapterOrder("added", adapterFolder(t, "4")).With("canary_percent", 50),
		"/v1/loras/added/promote":  {},
		"/v1/loras/added/rollback": {"digest": earlier.Digest},
	} {
		wantAdapterRefusal(t, r.Do(http.MethodPost, r.AdminURL+path, body), http.StatusBadGateway, "could not load it")
	}
	if now := listedAdapter(r, "added"); now.Digest != current.Digest || now.Canary.Version.Digest != canary.Digest {
		t.Errorf("the adapter has become %v", now)
	}
	upload("unseen", "w")
	wantAdapterRefusal(t, r.Post(openai.Completions, adapterPrompt("unseen")), http.StatusBadGateway, "could not load it")
	if unseen := listedAdapter(r, "unseen"); unseen != nil {
		t.Errorf("an adapter that never loaded is registered: %v", unseen)
	}
	upload("found", "a later one")
	rig.Eventually(t, "the refusal is shown", func() bool {
		return strings.Contains(listedAdapter(r, "found").GetProblem().GetCause(), "could not load it")
	})
	if r.Served(openai.Completions, adapterPrompt("found")); lastModelAsked(w, openai.Completions) != found.EngineName {
		t.Error("the refused files were served")
	}

	failLoads(false)
	rig.Eventually(t, "the new files are current", func() bool {
		now := listedAdapter(r, "found")
		return now.Digest != found.Digest && now.Problem == nil && now.MinWorkers == 1
	})
}

func TestAnAdapterThatVanishedIsShownAndCanBePruned(t *testing.T) {
	t.Parallel()
	dir, elsewhere := t.TempDir(), t.TempDir()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--lora-resolver", dir, "--lora-refresh", "50ms")
	files := loratest.Files(sim.DefaultModel, "w")
	for _, name := range []string{"found", "back", "stays"} {
		loratest.Write(t, filepath.Join(dir, name), files)
		r.Served(openai.Completions, adapterPrompt(name))
	}
	addAdapter(r, "added", loratest.Write(t, elsewhere, files))
	for _, path := range []string{filepath.Join(dir, "found"), filepath.Join(dir, "back"), filepath.Join(elsewhere, loratest.Weights)} {
		if err := os.RemoveAll(path); err != nil {
			t.Fatal(err)
		}
	}
	rig.Eventually(t, "three are missing", func() bool {
		return strings.Contains(r.Metrics(), `kvrouter_adapter_problems{kind="source_missing"} 3`)
	})
	if r.Served(openai.Completions, adapterPrompt("found")); listedAdapter(r, "found").GetProblem().GetKind() != "source_missing" {
		t.Errorf("the list has %v", listedAdapter(r, "found"))
	}

	loratest.Write(t, filepath.Join(dir, "back"), files)
	var pruned pb.PruneLorasResponse
	if r.Call(http.MethodPost, "/v1/router/prune-loras", nil, &pruned); !slices.Equal(pruned.Removed, []string{"added", "found"}) {
		t.Errorf("removed %q", pruned.Removed)
	}
	wantAdapterRefusal(t, r.Post(openai.Completions, adapterPrompt("added")), http.StatusNotFound, "model_not_found")
	wantAdapterRefusal(t, r.Post(openai.Completions, adapterPrompt("found")), http.StatusNotFound, "model_not_found")
	loratest.Write(t, filepath.Join(dir, "found"), files)
	rig.Eventually(t, "the resolver finds it again", func() bool {
		return r.Post(openai.Completions, adapterPrompt("found")).Status == http.StatusOK && listedAdapter(r, "found") != nil
	})
}

func TestAnAdapterIsKeptOnItsNumberOfWorkers(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 3, sim.Config{})
	r := rig.Serve(t, workers, "--lora-grace", "1s")
	var kept pb.AddLoraResponse
	r.Call(http.MethodPost, "/v1/loras", adapterOrder("kept", adapterFolder(t, "1")).With("min_workers", 2), &kept)
	idle := addAdapter(r, "idle", adapterFolder(t, "2"))
	holders := func(version *pb.Lora) (ids []string) {
		for i, w := range workers {
			if slices.Contains(w.Adapters(), version.EngineName) {
				ids = append(ids, rig.Name(i))
			}
		}
		return ids
	}
	rig.Eventually(t, "the idle one is unloaded", func() bool { return holders(idle) == nil && len(holders(kept.Lora)) == 2 })
	r.Call(http.MethodPost, "/v1/router/workers/"+holders(kept.Lora)[0]+"/drain", nil, nil)
	rig.Eventually(t, "the third worker stands in for a drained one", func() bool {
		return !slices.ContainsFunc(workers, func(w *sim.Server) bool { return w.Loads()[kept.Lora.EngineName] != 1 })
	})
}

func TestAnAdapterIsServedOnItsModelUnderAnyName(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, []*sim.Server{
		rig.Worker(t, sim.Config{Name: "a", Model: "Qwen/Qwen3-8B"}), rig.Worker(t, sim.Config{Name: "b", Model: "Qwen/Qwen3-8B-FP8"}),
	})
	for _, c := range []struct{ trainedOn, baseModel, worker string }{
		{"unsloth/Qwen3-8B-bnb-4bit", "", "a"},
		{"/models/qwen3-8b-fp8", "", "b"},
		{"/workspace/model", "Qwen/Qwen3-8B-FP8", "b"},
		{"/mnt/our-copy", "Qwen/Qwen3-8B", "a"},
		{"/workspace/model", "", ""},
		{"meta-llama/Llama-3.1-8B", "", ""},
		{"unsloth/Qwen3-4B-bnb-4bit", "Qwen/Qwen3-8B", ""},
	} {
		order := adapterOrder("x", loratest.Write(t, t.TempDir(), loratest.Files(c.trainedOn, "w"))).With("base_model", c.baseModel)
		reply := r.Do(http.MethodPost, r.AdminURL+"/v1/loras", order)
		if c.worker == "" {
			wantAdapterRefusal(t, reply, http.StatusBadRequest, c.trainedOn)
		} else if reply.Status != http.StatusOK || r.Served(openai.Completions, adapterPrompt("x")).Worker() != c.worker {
			t.Errorf("%+v: %v", c, reply)
		}
	}
}
