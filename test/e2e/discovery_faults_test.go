package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

// stoppedWorker returns the spec of a worker whose engine does not run.
func stoppedWorker(t *testing.T, name string) string {
	return fmt.Sprintf("http://127.0.0.1:%d,name=%s", rig.ReservePort(t, "127.0.0.1"), name)
}

func TestAnEjectionGoesWithWhatTheSourceSays(t *testing.T) {
	t.Parallel()
	w, path := rig.Workers(t, 2, sim.Config{}), filepath.Join(t.TempDir(), "workers")
	saveText(t, path, w[0].Spec(), w[1].Spec())
	r := rig.Start(t, "--discover", "file://"+path)
	r.AwaitReady()
	setFault := func(name string) {
		requireAnswer(t, r.Do(http.MethodPost, w[1].URL()+"/fault", rig.Body{"fault": name}), http.StatusOK, "")
	}
	isEjected := func() bool { return worker.HasProblem(r.State("b").Problems, worker.Ejected) }
	setFault("fail")
	stop := keepAsking(t, r)
	rig.Eventually(t, "b is ejected", isEjected)

	t.Log("a source that fails or is empty changes nothing")
	_ = os.Remove(path)
	awaitReadiness(t, r, "no such file")
	saveText(t, path)
	awaitReadiness(t, r, "lists no worker")
	if !isEjected() {
		t.Errorf("b is %+v", r.State("b"))
	}

	t.Log("one that leaves and returns is judged anew")
	saveText(t, path, w[0].Spec())
	awaitIDs(t, "a", r)
	saveText(t, path, w[0].Spec(), w[1].Spec())
	rig.Eventually(t, "b is ejected again", isEjected)

	t.Log("at another address, it starts in service")
	saveText(t, path, w[0].Spec(), rig.Worker(t, sim.Config{Name: "b"}).Spec())
	rig.Eventually(t, "b has moved", func() bool { b := r.State("b"); return b.Healthy && b.URL != w[1].URL() })
	saveText(t, path, w[0].Spec(), w[1].Spec())
	rig.Eventually(t, "b is ejected a third time", isEjected)
	stop()

	t.Log("when the last healthy one leaves, it serves")
	saveText(t, path, w[1].Spec())
	awaitIDs(t, "b", r)
	setFault("none")
	keepAsking(t, r)
	rig.Eventually(t, "b is back in service", func() bool { return r.State("b").Healthy })
}

func TestAWorkerWhoseKeysChangeStaysInService(t *testing.T) {
	t.Parallel()
	w, path := rig.Worker(t, sim.Config{Name: "a"}), filepath.Join(t.TempDir(), "workers")
	saveText(t, path, w.URL()+",name=a")
	r := rig.Start(t, "--discover", "file://"+path)
	r.AwaitReady()
	stop := keepAsking(t, r)
	saveText(t, path, w.Spec()+",peer=gpu-1:7000")
	rig.Eventually(t, "its new agent speaks for it", func() bool { return r.State("a").PeerAddress == "gpu-1:7000" })
	r.AwaitMode("a", worker.Exact)
	stop()
	if left := r.Logs.FilterMessage("worker left"); left.Len() > 0 {
		t.Error(rig.Text(left.All()))
	}

	saveText(t, path, stoppedWorker(t, "a"))
	awaitIDs(t, "a(absent)", r)
}

func TestNewcomersThatKeepComingDoNotKeepAWorkerFromLeaving(t *testing.T) {
	t.Parallel()
	w := rig.Workers(t, 2, sim.Config{})
	r := rig.Serve(t, w)
	newcomers, address := 0, stoppedWorker(t, "new")
	rig.Eventually(t, "b has left", func() bool {
		newcomers++
		r.Discovery.SetWorkers([]worker.Spec{parsedSpec(t, w[0]), orPanic(worker.ParseSpec(fmt.Sprint(address, newcomers)))})
		return r.State("b").ID == ""
	})
}

func awaitDrained(t *testing.T, id string, want bool, routers ...*rig.Router) {
	t.Helper()
	for _, r := range routers {
		rig.Eventually(t, fmt.Sprint(id, " is listed with draining ", want), func() bool {
			var list pb.ListWorkersResponse
			r.Call(http.MethodGet, "/v1/router/workers", nil, &list)
			return slices.ContainsFunc(list.Workers, func(w *pb.Worker) bool { return w.Id == id && w.Draining == want })
		})
	}
}

func TestAnAbsentWorkerCanBeDrained(t *testing.T) {
	t.Parallel()
	s, own, other := newSite(t, 1, sim.Config{}), stoppedWorker(t, "own"), stoppedWorker(t, "other")
	sidecar := rig.Agent(t, "--nats", s.nats.URL, "--worker", other)
	first, second := rig.Start(t, "--nats", s.nats.URL, "--worker", own), s.replica()
	awaitIDs(t, "a other(absent) own(absent)", first, second)
	for _, id := range []string{"own", "other"} {
		var reply pb.DrainWorkerResponse
		if second.Call(http.MethodPost, "/v1/router/workers/"+id+"/drain", nil, &reply); !reply.Worker.Draining || !reply.Worker.Absent {
			t.Errorf("the answer is %v", &reply)
		}
		awaitDrained(t, id, true, first, second)
	}

	t.Log("a sidecar's goodbye ends the drain, and a router's does not")
	first.Close()
	sidecar.Close()
	awaitIDs(t, "a", second)
	for _, id := range []string{"own", "other"} {
		s.sidecar(rig.Worker(t, sim.Config{Name: id}))
	}
	awaitIDs(t, "a other own", second)
	awaitDrained(t, "own", true, second)
	awaitDrained(t, "other", false, second)
}

func TestAWorkerWhoseGoodbyeWasLostCanBeRemoved(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, sim.Config{})
	cable := newCable(t, s.nats)
	sidecar, r := s.sidecar(rig.Worker(t, sim.Config{Name: "b"}), "--nats", cable.URL), s.replica()
	r.AwaitWorkers(2)
	cable.Cut()
	sidecar.Close()
	rig.Eventually(t, "b can be removed", func() bool { return removeWorker(r, "b").Status == http.StatusOK })
	awaitIDs(t, "a", r)
	r.Served(openai.Completions, completion(blocksOf(1, 1)))
}
