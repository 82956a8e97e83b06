package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func awaitIDs(t *testing.T, want string, routers ...*rig.Router) {
	t.Helper()
	for _, router := range routers {
		rig.Eventually(t, "the workers are "+want, func() bool {
			var ids []string
			for _, w := range router.Core.KnownWorkers() {
				ids = append(ids, w.ID+map[bool]string{true: "(absent)"}[w.Absent])
			}
			return strings.Join(ids, " ") == want
		})
	}
}

func awaitReadiness(t *testing.T, router *rig.Router, want string) {
	t.Helper()
	rig.Eventually(t, "readiness says "+want, func() bool { _, words := router.Core.Ready(); return strings.Contains(words, want) })
}

// keepAsking fails the test for any request that fails before stop is called.
func keepAsking(t *testing.T, router *rig.Router) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var asking sync.WaitGroup
	asking.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			reply, err := router.Try(context.Background(), http.MethodPost, router.URL+string(openai.Completions), completion(rig.Tokens(i, 4)))
			if err != nil || reply.Status != http.StatusOK {
				t.Errorf("request %d: %v %v", i, reply, err)
				return
			}
			time.Sleep(5 * time.Millisecond) // leaves the processor to other tests
		}
	})
	stop = func() { cancel(); asking.Wait() }
	t.Cleanup(stop)
	return stop
}

func saveText(t *testing.T, path string, lines ...string) {
	t.Helper()
	if err := os.WriteFile(path, []byte(strings.Join(lines, "\n")), 0o600); err != nil {
		t.Fatal(err)
	}
}

func requireAnswer(t *testing.T, reply rig.Reply, status int, text string) {
	t.Helper()
	if reply.Status != status || !strings.Contains(string(reply.Body), text) {
		t.Errorf("got %v, want %d with %s", reply, status, text)
	}
}

func addWorker(router *rig.Router, spec string) rig.Reply {
	return router.Do(http.MethodPost, router.AdminURL+"/v1/router/workers", rig.Body{"spec": spec})
}

func removeWorker(router *rig.Router, id string) rig.Reply {
	return router.Do(http.MethodDelete, router.AdminURL+"/v1/router/workers/"+id, nil)
}

func TestWorkersFollowAFileAndOutliveItsFaults(t *testing.T) {
	t.Parallel()
	w, path := rig.Workers(t, 4, sim.Config{}), filepath.Join(t.TempDir(), "workers")
	saveText(t, path, w[0].Spec())
	router := rig.Start(t, "--discover", "file://"+path)
	router.AwaitReady()
	stop := keepAsking(t, router)

	saveText(t, path, w[1].Spec(), w[2].Spec(), w[3].Spec())
	awaitIDs(t, "b c d", router)
	requireAnswer(t, removeWorker(router, "b"), http.StatusConflict, "is given with file://")

	saveText(t, path, w[1].Spec(), "gpu-3:8000")
	awaitReadiness(t, router, "line 2: ")
	if want := fmt.Sprintf("kvrouter_discovery_up{source=%q} 0", "file://"+path); !strings.Contains(router.Metrics(), want) {
		t.Errorf("the metrics lack %s", want)
	}
	_ = os.Remove(path)
	awaitReadiness(t, router, "no such file")
	saveText(t, path)
	awaitReadiness(t, router, "lists no worker")
	_ = w[1].Close()
	awaitIDs(t, "c d", router)
	requireAnswer(t, removeWorker(router, "c"), http.StatusOK, "{}")
	awaitIDs(t, "d", router)

	saveText(t, path, w[3].Spec(), fmt.Sprintf("http://127.0.0.1:%d,name=e", rig.ReservePort(t, "127.0.0.1")))
	awaitIDs(t, "d e(absent)", router)
	saveText(t, path, w[3].Spec())
	awaitIDs(t, "d", router)
	stop()
}

func TestAnAddedWorkerOutlivesARestart(t *testing.T) {
	t.Parallel()
	w, dir := rig.Workers(t, 3, sim.Config{}), t.TempDir()
	router := rig.Serve(t, w[:1], "--state-dir", dir)
	for _, spec := range []string{w[1].Spec(), w[1].Spec(), w[2].Spec()} {
		requireAnswer(t, addWorker(router, spec), http.StatusOK, `"demo"`)
	}
	router.Served(openai.Completions, completion(blocksOf(1, 1)), "X-Kvrouter-Worker", "b")
	requireAnswer(t, addWorker(router, "gpu-1"), http.StatusBadRequest, "write it as http://HOST:PORT")
	requireAnswer(t, addWorker(router, w[0].URL()), http.StatusConflict, "already given with --worker")
	requireAnswer(t, addWorker(router, w[1].URL()+"/other,name=b"), http.StatusConflict, "already given with the admin API")
	requireAnswer(t, removeWorker(router, "a"), http.StatusConflict, "is given with --worker")
	requireAnswer(t, removeWorker(router, "c"), http.StatusOK, "{}")
	requireAnswer(t, removeWorker(router, "c"), http.StatusNotFound, "there is no worker")
	router.Close()

	router = rig.Start(t, "--state-dir", dir)
	router.AwaitReady()
	router.Served(openai.Completions, completion(blocksOf(1, 1)))
	awaitIDs(t, "b", router)
}

func TestReplicasAgreeOnAddedWorkers(t *testing.T) {
	t.Parallel()
	s, w, dir := newSite(t, 0, sim.Config{}), rig.Workers(t, 4, sim.Config{}), t.TempDir()
	replicas := []*rig.Router{s.replica(), s.replica("--state-dir", dir)}
	var adding sync.WaitGroup
	for i := range w {
		adding.Go(func() {
			router := replicas[i%2]
			reply, err := router.Try(t.Context(), http.MethodPost, router.AdminURL+"/v1/router/workers", rig.Body{"spec": w[i].Spec()})
			if err != nil || reply.Status != http.StatusOK {
				t.Error(reply, err)
			}
		})
	}
	adding.Wait()
	awaitIDs(t, "a b c d", replicas...)
	replicas[0].Call(http.MethodDelete, "/v1/router/workers/b", nil, &pb.RemoveWorkerResponse{})
	awaitIDs(t, "a c d", replicas...)

	t.Log("a replica that was away does not bring back what was removed meanwhile")
	replicas[1].Close()
	requireAnswer(t, removeWorker(replicas[0], "d"), http.StatusOK, "{}")
	replicas[1] = s.replica("--state-dir", dir)
	replicas[0].Close()
	awaitIDs(t, "a c", replicas[1])

	t.Log("one that starts without NATS goes by its copy, and gives it to a NATS that has lost its store")
	replicas[1].Close()
	s.nats.Stop()
	alone := rig.Start(t, "--nats", s.nats.URL, "--state-dir", dir)
	awaitIDs(t, "a c", alone)
	requireAnswer(t, removeWorker(alone, "a"), http.StatusServiceUnavailable, "kept in NATS")
	s.nats.Restart()
	fresh := s.replica()
	rig.Eventually(t, "a new replica has the list", func() bool { return len(fresh.Discovery.Specs()) == 2 })
	alone.Close()
	awaitIDs(t, "a c", fresh)
}

func TestOneReplicaPollsAnEngineAndAnotherTakesOver(t *testing.T) {
	t.Parallel()
	s, w := newSite(t, 0, sim.Config{}), rig.Worker(t, sim.Config{Name: "a", Engine: "trtllm"})
	poller, standby := s.replica(rig.Flags(w)...), s.replica(rig.Flags(w)...)
	poller.AwaitMode("a", worker.Exact)
	standby.AwaitMode("a", worker.Exact)
	if standby.Logs.FilterMessageSnippet("polling the engine").Len() > 0 {
		poller, standby = standby, poller
	}
	// Neither router sends these, so only events can tell of them.
	sendPast := func(seed int) []uint32 {
		tokens := rig.Tokens(seed, 129)
		requireAnswer(t, standby.Do(http.MethodPost, w.URL()+string(openai.Completions), completion(tokens)), http.StatusOK, "choices")
		return tokens
	}
	for seed := range 10 {
		tokens := sendPast(seed)
		poller.AwaitCached(byTokens(tokens), "a", 128)
		standby.AwaitCached(byTokens(tokens), "a", 128)
	}
	if state := standby.State("a"); state.Mode != worker.Exact || state.Events.Gaps > 0 || len(state.Problems) > 0 {
		t.Errorf("with two replicas, the worker is %+v", state)
	}

	stop := keepAsking(t, standby)
	poller.Close()
	standby.AwaitMode("a", worker.Partial)
	stop()
	standby.AwaitCached(byTokens(sendPast(100)), "a", 128)
	if left := standby.Logs.FilterMessage("worker left"); left.Len() > 0 {
		t.Error(rig.Text(left.All()))
	}
}
