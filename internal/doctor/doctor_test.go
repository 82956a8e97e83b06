package doctor_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/doctor"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

// startSlowHub points the process at a hub that has the built-in tokenizer, and answers only after release.
func startSlowHub(t *testing.T) (release func()) {
	dir, released := t.TempDir(), make(chan struct{})
	if err := prompt.WriteBuiltin(dir); err != nil {
		t.Fatal(err)
	}
	hub := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		<-released
		w.Header().Set("X-Repo-Commit", strings.Repeat("a", 40))
		file := filepath.Join(dir, path.Base(r.URL.Path))
		data, err := os.ReadFile(file)
		if err != nil {
			w.Header().Set("X-Error-Code", "EntryNotFound")
		}
		w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256(data)))
		http.ServeFile(w, r, file)
	}))
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(func() { release(); hub.Close() })
	for name, value := range map[string]string{"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.URL, "HF_HOME": t.TempDir(), "HF_HUB_CACHE": t.TempDir(), "HF_TOKEN": "none"} {
		t.Setenv(name, value)
	}
	return release
}

func expectNoVerdict(t *testing.T, r *rig.Router, cause string, ids ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if reply, err := r.Doctor.Examine(ctx, ids); err == nil || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v and the error %v; want an error with %q", reply, err, cause)
	}
}

func examine(t *testing.T, r *rig.Router) []*pb.Diagnosis {
	t.Helper()
	reply, err := r.Doctor.Examine(t.Context(), nil)
	if err != nil || len(reply.Workers) == 0 {
		t.Fatalf("got %v and the error %v", reply, err)
	}
	return reply.Workers
}

func TestNoWorkerIsJudgedWhileTheTokenizerLoads(t *testing.T) {
	release := startSlowHub(t)
	w := rig.Worker(t, sim.Config{Name: "a", Engine: sim.TRTLLM, Faults: sim.Faults{NoRender: true}})
	dead := rig.Worker(t, sim.Config{Name: "b"})
	dead.Kill()
	r := rig.Start(t, append(rig.Flags(w, dead), "--tokenizer", "some/model", "--ready-timeout", "1ms")...)
	r.AwaitMode("a", worker.Exact)
	expectNoVerdict(t, r, "the tokenizer of demo is loading")
	release()
	if diagnosis := examine(t, r)[0]; diagnosis.Verdict != doctor.Pass {
		t.Errorf("once the tokenizer can load: %v", diagnosis)
	}
}

func TestNoWorkerIsJudgedWhileItsCacheIsMirrored(t *testing.T) {
	bus, sent := rig.StartNATS(t, server.Options{}), make(chan struct{})
	agent, err := rig.StartStandIn(rig.Connect(t, bus.URL, zap.NewNop()), "a", rig.Worker(t, sim.Config{}).URL(), 1,
		func() ([]index.Change, error) { <-sent; return nil, nil })
	if err != nil {
		t.Fatal(err)
	}
	defer agent.Leave()
	defer close(sent)
	r := rig.Start(t, "--nats", bus.URL, "--ready-timeout", "1ms")
	r.AwaitMode("a", worker.Partial)
	expectNoVerdict(t, r, "not mirrored yet")
}

func TestARouterThatHasHeardOfNoWorkerDoesNotDenyThatThereAreAny(t *testing.T) {
	bus := rig.StartNATS(t, server.Options{})
	bus.Stop()
	r := rig.Start(t, "--nats", bus.URL)
	expectNoVerdict(t, r, "NATS is not connected")
	expectNoVerdict(t, r, "NATS is not connected", "a")
}

func TestADegradedRouterStillJudgesAndSaysWhatItLacks(t *testing.T) {
	silent, dead := rig.Worker(t, sim.Config{Name: "a", Faults: sim.Faults{EventsOff: true}}), rig.Worker(t, sim.Config{Name: "b"})
	dead.Kill()
	r := rig.Start(t, append(rig.Flags(silent, dead), "--ready-timeout", "1ms")...)
	if diagnosis := examine(t, r)[0]; diagnosis.Verdict != doctor.Fail || !strings.Contains(fmt.Sprint(diagnosis.Warnings), "the router itself is degraded") {
		t.Errorf("got %v", diagnosis)
	}
}
