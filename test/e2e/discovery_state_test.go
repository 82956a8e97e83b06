package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestTheListOfAddedWorkersIsRebuiltOrItsLossReported(t *testing.T) {
	t.Parallel()
	const copied, rebuilt, lost = "workers-default.json", "NATS had lost the list of added workers", "the list of added workers is lost"
	w, stored := rig.Workers(t, 2, sim.Config{}), t.TempDir()
	add := func(w *sim.Server) {
		r := rig.Start(t, "--state-dir", stored)
		requireAnswer(t, addWorker(r, w.Spec()), http.StatusOK, "url")
		r.Close()
	}
	add(w[0])
	older := copyOfState(t, stored)
	add(w[1])

	loseStore := func(t *testing.T, dir string) {
		if err := os.RemoveAll(filepath.Join(dir, "nats")); err != nil {
			t.Fatal(err)
		}
	}
	// The file is still a list, of another worker.
	damageCopy := func(t *testing.T, dir string) {
		damageFile(t, filepath.Join(dir, copied), func(data []byte) []byte { return []byte(strings.Replace(string(data), "name=b", "name=c", 1)) })
	}
	for name, test := range map[string]struct {
		damage      func(t *testing.T, dir string)
		ids, logged string
	}{
		"the copy is damaged": {damageCopy, "a b", "the copy of the added workers cannot be read"},
		"the store is lost":   {loseStore, "a b", rebuilt},
		"the store is damaged": {func(t *testing.T, dir string) {
			damageFile(t, filepath.Join(dir, "nats/jetstream/*/streams/*-workers/msgs/*.blk"), flipBitIn(`"workers"`))
		}, "a b", rebuilt},
		"the store is older": {func(t *testing.T, dir string) {
			loseStore(t, dir)
			if err := os.CopyFS(filepath.Join(dir, "nats"), os.DirFS(filepath.Join(older, "nats"))); err != nil {
				t.Fatal(err)
			}
		}, "a b", rebuilt},
		"the copy is from before it had a checksum": {func(t *testing.T, dir string) {
			loseStore(t, dir)
			saveText(t, filepath.Join(dir, copied), fmt.Sprintf(`{"format":1,"workers":[%q]}`, w[1].Spec()))
		}, "b", rebuilt},
		"both are gone": {func(t *testing.T, dir string) { loseStore(t, dir); damageCopy(t, dir) }, "", lost},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := copyOfState(t, stored)
			test.damage(t, dir)
			r := rig.Start(t, "--state-dir", dir)
			rig.Eventually(t, "the log says "+test.logged, func() bool { return r.Logs.FilterMessageSnippet(test.logged).Len() > 0 })
			awaitIDs(t, test.ids, r)
			hasProblem := func() bool { return strings.Contains(fmt.Sprint(r.Core.Problems()), "added_workers_lost") }
			if hasProblem() != (test.logged == lost) {
				t.Errorf("the router's problems are %v", r.Core.Problems())
			}
			requireAnswer(t, addWorker(r, w[1].Spec()), http.StatusOK, "url")
			if text := string(orPanic(os.ReadFile(filepath.Join(dir, copied)))); hasProblem() || !strings.Contains(text, "sha256") || !strings.Contains(text, "name=b") {
				t.Errorf("in the end the problems are %v, and the copy is %s", r.Core.Problems(), text)
			}
		})
	}
}
