package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestStoredResponsesAndDrainsOutliveTheRouter(t *testing.T) {
	t.Parallel()
	workers, live, killed := rig.Workers(t, 3, sim.Config{}), t.TempDir(), t.TempDir()
	r := rig.Serve(t, workers, "--state-dir", live)
	holders := map[string]string{}
	for i := range 6 {
		reply := r.Served(openai.Responses, rig.Body{"model": "demo", "input": rig.Prose(i, 100)}, "X-Kvrouter-Worker", rig.Name(i%3))
		id, _ := openai.String(openai.Member(reply.Body, "id"))
		holders[id] = reply.Worker()
	}
	for _, order := range []string{"a/drain", "b/drain", "a/undrain"} {
		if reply := r.Do(http.MethodPost, r.AdminURL+"/v1/router/workers/"+order, nil); reply.Status != http.StatusOK {
			t.Fatal(reply)
		}
	}
	// A drain is on disk when its call returns, and a response a moment after it.
	drains := orPanic(os.ReadFile(filepath.Join(live, "drains.json")))
	var journal []byte
	rig.Eventually(t, "every response has ended in the journal", func() bool {
		journal, _ = os.ReadFile(filepath.Join(live, "responses.jsonl"))
		return strings.Count(string(journal), `"tokens"`) == len(holders)
	})
	r.Close()
	writeFile(t, filepath.Join(killed, "drains.json"), drains)
	writeFile(t, filepath.Join(killed, "responses.jsonl"), append(journal, `{"format":1,"key":"12`...))

	for range 2 {
		r = rig.Start(t, append(rig.Flags(workers...), "--state-dir", killed)...)
		for id := range holders { // before the workers have joined
			if read := r.Do(http.MethodGet, r.URL+"/v1/responses/"+id, nil); read.Status != http.StatusOK {
				t.Errorf("right after the start: %v", read)
			}
		}
		r.AwaitReady()
		if r.State("a").Draining || !r.State("b").Draining || r.State("c").Draining {
			t.Errorf("only b was left draining, and the workers are %+v", r.Core.Workers())
		}
		for id, holder := range holders {
			if read := r.Do(http.MethodGet, r.URL+"/v1/responses/"+id, nil); read.Status != http.StatusOK || read.Worker() != holder {
				t.Errorf("%s is on %s, and was read from %q: %v", id, holder, read.Worker(), read)
			}
			next := r.Served(openai.Responses, rig.Body{"model": "demo", "input": "more", "previous_response_id": id})
			if next.Worker() != holder || next.Predicted() == 0 {
				t.Errorf("%s is on %s, and was continued on %s with %d tokens predicted", id, holder, next.Worker(), next.Predicted())
			}
		}
		added := r.Served(openai.Responses, rig.Body{"model": "demo", "input": rig.Prose(9, 100)})
		id, _ := openai.String(openai.Member(added.Body, "id"))
		holders[id] = added.Worker()
		rig.Eventually(t, "it has ended", r.IsIdle)
		r.Close()
	}
}

func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
}

func adapterNames(r rig.Client) (names []string) {
	var list pb.ListLorasResponse
	r.Call(http.MethodGet, "/v1/loras", nil, &list)
	for _, adapter := range list.Loras {
		names = append(names, adapter.LoraName)
	}
	return names
}

// storedRegistry returns the state of a router that had a0 to a5, and then removed a0.
func storedRegistry(t *testing.T, workers []*sim.Server) (dir string, names []string) {
	dir = t.TempDir()
	r := rig.Serve(t, workers, "--state-dir", dir)
	for i := range 6 {
		names = append(names, addAdapter(r, fmt.Sprint("a", i), adapterFolder(t, fmt.Sprint(i))).LoraName)
	}
	r.Call(http.MethodDelete, "/v1/loras/a0", nil, &pb.RemoveLoraResponse{})
	r.Close()
	return dir, names[1:]
}

func copyOfState(t *testing.T, stored string) string {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS(stored)); err != nil {
		t.Fatal(err)
	}
	return dir
}

func damageFile(t *testing.T, pattern string, damage func([]byte) []byte) {
	t.Helper()
	paths := orPanic(filepath.Glob(pattern))
	if len(paths) != 1 {
		t.Fatalf("%s matches %v", pattern, paths)
	}
	writeFile(t, paths[0], damage(orPanic(os.ReadFile(paths[0]))))
}

func flipBitIn(text string) func([]byte) []byte {
	return func(data []byte) []byte {
		data[strings.Index(string(data), text)+len(text)+10] ^= 4
		return data
	}
}

const registryBlock = "nats/jetstream/*/streams/*-adapters/msgs/*.blk"

var blockDamage = map[string]func([]byte) []byte{
	"a bit of the first length": func(data []byte) []byte { data[1] ^= 64; return data },
	"a bit of a record":         flipBitIn(`"name":"a3"`),
	"cut in half":               func(data []byte) []byte { return data[:len(data)/2] },
	"emptied":                   func([]byte) []byte { return nil },
}

func readyWords(r *rig.Router) string {
	return strings.TrimSpace(string(r.Do(http.MethodGet, r.AdminURL+"/readyz", nil).Body))
}

func TestADamagedRegistryIsRebuiltFromItsCopy(t *testing.T) {
	t.Parallel()
	stored, want := storedRegistry(t, rig.Workers(t, 1, sim.Config{}))
	for name, damage := range blockDamage {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			workers, dir := rig.Workers(t, 1, sim.Config{}), copyOfState(t, stored)
			damageFile(t, filepath.Join(dir, registryBlock), damage)
			r := rig.Serve(t, workers, "--state-dir", dir)
			if got := adapterNames(r.Client); !slices.Equal(got, want) || readyWords(r) != "ready" {
				t.Fatalf("it lists %v, and is %s", got, readyWords(r))
			}
			if metrics := r.Metrics(); !strings.Contains(metrics, "registry_recoveries_total 1\n") || !strings.Contains(metrics, "registry_loss 0\n") {
				t.Error("the metrics do not show one recovery with no loss")
			}
			r.Served(openai.Completions, adapterPrompt("a3"))
			wantAdapterRefusal(t, r.Post(openai.Completions, adapterPrompt("a0")), http.StatusNotFound, "a0")
			rig.Eventually(t, "the store is whole again", func() bool {
				records := 0
				for _, block := range orPanic(filepath.Glob(filepath.Join(dir, registryBlock))) {
					data, _ := os.ReadFile(block)
					records += strings.Count(string(data), `{"format":`)
				}
				return records > len(want)
			})
		})
	}
}

// The first release kept no copy.
func TestWithoutACopyTheRestIsSalvagedAndTheLossReported(t *testing.T) {
	t.Parallel()
	stored, all := storedRegistry(t, rig.Workers(t, 1, sim.Config{}))
	if err := os.RemoveAll(filepath.Join(stored, "registry")); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]struct {
		names []string
		cause string
	}{
		"a bit of the first length": {all, `a record of ["a0"]`},
		"a bit of a record":         {[]string{"a1", "a2", "a4", "a5"}, `a record of ["a3"]`},
		"cut in half":               {[]string{"a0", "a1", "a2"}, "cut short"},
		"emptied":                   {nil, "its last 7 changes are missing"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			workers, dir := rig.Workers(t, 1, sim.Config{}), copyOfState(t, stored)
			damageFile(t, filepath.Join(dir, registryBlock), blockDamage[name])
			rig.Serve(t, workers, "--state-dir", dir).Close()

			r := rig.Serve(t, workers, "--state-dir", dir) // the report outlives a restart
			got, words := adapterNames(r.Client), readyWords(r)
			if !slices.Equal(got, want.names) || !strings.HasPrefix(words, "degraded: ") || !strings.Contains(words, want.cause) {
				t.Errorf("it lists %v, and is %s", got, words)
			}
			if !strings.Contains(r.Metrics(), "kvrouter_registry_loss 1\n") {
				t.Error("no metric shows the loss")
			}
			if err := os.Remove(filepath.Join(dir, "registry", "default.loss")); err != nil {
				t.Fatal(err)
			}
			rig.Eventually(t, "the report ends", func() bool { return readyWords(r) == "ready" })
		})
	}
}

func TestADamagedCopyIsALossOnlyIfTheStoreLacksTheRecord(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	dir, all := storedRegistry(t, workers)
	spoilCopy := func() { damageFile(t, filepath.Join(dir, "registry/default/a2~*.json"), flipBitIn(`"uri"`)) }

	spoilCopy()
	r := rig.Serve(t, workers, "--state-dir", dir)
	if got := adapterNames(r.Client); !slices.Equal(got, all) || readyWords(r) != "ready" {
		t.Errorf("with a whole store it lists %v, and is %s", got, readyWords(r))
	}
	r.Close()

	spoilCopy() // the same bit again, which would mend a file that had not been rewritten
	if err := os.RemoveAll(filepath.Join(dir, "nats")); err != nil {
		t.Fatal(err)
	}
	r = rig.Serve(t, workers, "--state-dir", dir)
	if got := adapterNames(r.Client); !slices.Equal(got, []string{"a1", "a3", "a4", "a5"}) || !strings.Contains(readyWords(r), `["a2"]`) {
		t.Errorf("with no store it lists %v, and is %s", got, readyWords(r))
	}
}
