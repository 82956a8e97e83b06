package e2e

import (
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestSIGTERM(t *testing.T) {
	t.Parallel()
	binary := rig.Build(t, rig.Command)
	start := func(t *testing.T, streams int, flags ...string) (r *rig.RouterProcess, open []io.Reader, release func()) {
		w := rig.Worker(t, sim.Config{})
		r, release = rig.RunRouter(t, binary, append(flags, "--worker", w.Spec())...), w.Hold(1)
		t.Cleanup(release)
		rig.Eventually(t, "the router is ready", func() bool { return readyz(r.Client) == "200 ready\n" })
		for range streams {
			response, err := r.Open(t.Context(), http.MethodPost, r.URL+string(openai.Chat), rig.Chat("demo", "hi").With("stream", true))
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(func() { response.Body.Close() })
			open = append(open, response.Body)
		}
		return r, open, release
	}
	t.Run("comes after a SIGHUP that ended nothing", func(t *testing.T) { reloadsOnSIGHUP(t, binary) })
	isWhole := func(stream io.Reader) bool {
		text, err := io.ReadAll(stream)
		return err == nil && strings.HasSuffix(string(text), done)
	}
	terminate := func(t *testing.T, r *rig.RouterProcess) {
		r.Signal(syscall.SIGTERM)
		rig.Eventually(t, "the router is unready", func() bool { return readyz(r.Client) == "503 shutting down\n" })
	}

	t.Run("turns unready first, and accepts during the pause", func(t *testing.T) {
		t.Parallel()
		r, _, _ := start(t, 0, "--drain-pause", "1h")
		terminate(t, r)
		r.HTTP.CloseIdleConnections()
		response, err := r.Open(t.Context(), http.MethodGet, r.URL+"/v1/models", nil)
		if err != nil {
			t.Fatal(err)
		}
		if response.Body.Close(); response.StatusCode != http.StatusOK || !response.Close {
			t.Errorf("the answer is %s; it tells the client to connect anew: %v", response.Status, response.Close)
		}
		if r.Signal(syscall.SIGTERM); r.ExitCode() == 0 {
			t.Error("a second signal did not end the router at once")
		}
	})
	t.Run("lets open streams finish", func(t *testing.T) {
		t.Parallel()
		r, streams, release := start(t, 20, "--drain-pause", "100ms")
		terminate(t, r)
		rig.Eventually(t, "the port is closed", func() bool {
			_, err := r.Try(t.Context(), http.MethodGet, r.URL+"/health", nil)
			return err != nil
		})
		release()
		for i, stream := range streams {
			if !isWhole(stream) {
				t.Errorf("stream %d was cut", i)
			}
		}
		if code := r.ExitCode(); code != 0 {
			t.Errorf("the exit code is %d", code)
		}
	})
	t.Run("cuts them at the deadline", func(t *testing.T) {
		t.Parallel()
		r, streams, _ := start(t, 1, "--drain-pause", "0s", "--drain-timeout", "100ms")
		if r.Signal(syscall.SIGTERM); r.ExitCode() != 0 || isWhole(streams[0]) {
			t.Error("the router failed, or a cut stream looks whole")
		}
	})
	t.Run("does not pause during start-up", func(t *testing.T) {
		t.Parallel()
		cable := newCable(t, newSite(t, 0, sim.Config{}).nats)
		cable.Cut()
		r := rig.RunRouter(t, binary, "--nats", cable.URL, "--ready-timeout", "1h", "--drain-pause", "1h")
		if r.Signal(syscall.SIGTERM); r.ExitCode() != 0 {
			t.Error("the router failed")
		}
	})
}

// It looks at the whole process's goroutines, and so does not run in parallel.
func TestClosingLeavesNoGoroutine(t *testing.T) {
	before := goleak.IgnoreCurrent()
	t.Run("a router with its own NATS, its own agent and a sidecar", func(t *testing.T) {
		workers := rig.Workers(t, 2, sim.Config{})
		router := rig.Serve(t, workers[:1], "--nats-listen", rig.AnyPort, "--state-dir", t.TempDir())
		router.Served(openai.Completions, completion(blocksOf(1, 8)).With("stream", true))
		warm(t, router, workers[1], openai.Completions, completion(blocksOf(2, 8)))
		rig.Agent(t, "--nats", router.NATSAddress, "--worker", workers[1].Spec(), "--admin", rig.AnyPort)
		router.AwaitCached(byTokens(blocksOf(2, 8)), "b", 128)
	})
	left := goleak.Find(before)
	defer func() {
		if left != nil {
			t.Log(left)
		}
	}()
	rig.Eventually(t, "every goroutine has ended", func() bool { left = goleak.Find(before); return left == nil })
}
