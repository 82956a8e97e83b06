package main

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// secondRelease has a sample of each file that 0.2.0 added or extended. They are never written again.
const secondRelease = "testdata/released-0.2/"

// withEngine copies a sample that names an engine, with the address of a running one.
func withEngine(t *testing.T, sample, to string, engine *sim.Server) {
	text := strings.ReplaceAll(read(t, secondRelease+sample), "127.0.0.1:43907", strings.TrimPrefix(engine.URL(), "http://"))
	if err := os.WriteFile(to, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func expectSecondReleasesRegistry(t *testing.T, r *rig.Router) {
	t.Helper()
	rig.Eventually(t, "the registry is read", func() bool { return strings.Contains(runLora(t, r, "list"), "acme/sql") })
	expectPrinted(t, `kept on 2 .*current +b7fe24dc1132 +75% .*canary +8bfe132b5519 +25% `, "lora", "--admin", r.AdminURL)
	expectPrinted(t, `chat +demo .*chat +acme/sql `, "alias", "--admin", r.AdminURL)
	expectPrinted(t, `"demo",\s+"weight": +3,.*"acme/sql",\s+"weight": +1,`, "alias", "--admin", r.AdminURL, "--json")
}

// It was given the worker a, and drained it. It added the worker b, which stored a response. The folder nats is left out,
// so all must come from the copies.
func TestTheSecondReleasesStateFolderOpensWhole(t *testing.T) {
	dir, workers := t.TempDir(), rig.Workers(t, 2, sim.Config{})
	if err := os.CopyFS(dir, os.DirFS(secondRelease+"state")); err != nil {
		t.Fatal(err)
	}
	withEngine(t, "state/workers-default.json", filepath.Join(dir, "workers-default.json"), workers[1])
	r := rig.Start(t, "--worker", workers[0].Spec(), "--state-dir", dir)
	r.AwaitWorkers(2)
	expectSecondReleasesRegistry(t, r)
	if !r.State("a").Draining || r.State("b").URL != workers[1].URL() {
		t.Errorf("the workers are %+v", r.Core.Workers())
	}
	if reply := r.Do(http.MethodGet, r.URL+"/v1/responses/resp_52ed94f9a7c731c0", nil); reply.Worker() != "b" {
		t.Errorf("the response was looked for on %q: %v", reply.Worker(), reply)
	}
}

func TestTheSecondReleasesBackupIsRestoredWhole(t *testing.T) {
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	expectPrinted(t, "2 of the backup's 2 names.*no error", "lora", "restore", secondRelease+"backup.json", "--admin", r.AdminURL)
	expectSecondReleasesRegistry(t, r)
}

func TestTheFilesThatUsersWroteForTheSecondReleaseAreRead(t *testing.T) {
	list := filepath.Join(t.TempDir(), "workers")
	withEngine(t, "workers.txt", list, rig.Worker(t, sim.Config{}))
	r := rig.Start(t, "--discover", "file://"+list, "--tenants", secondRelease+"tenants.yaml")
	r.AwaitWorkers(1)
	r.AwaitReady()
	reply := r.Served(openai.Chat, rig.Chat("demo", "Hello"), "Authorization", "Bearer search-key")
	if reply.Worker() != "listed" || reply.Header.Get("X-Ratelimit-Limit-Requests") != "600" || reply.Header.Get("X-Ratelimit-Limit-Tokens") != "2000000" {
		t.Errorf("the answer has the headers %v", reply.Header)
	}
	entries, err := readAdapterFile(strings.NewReader(read(t, secondRelease+"adapters.yaml")), ".")
	if err != nil || len(entries) != 1 || entries[0].MinWorkers == nil || *entries[0].MinWorkers != 2 {
		t.Errorf("the list of adapters gives %+v: %v", entries, err)
	}
}
