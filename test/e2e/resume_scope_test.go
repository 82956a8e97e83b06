package e2e

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

var adapterStream = longStream(resumable[openai.Chat]).With("model", "sql")

// wantScope checks the adapter version and the salt of a worker's latest chat.
func wantScope(t *testing.T, w *sim.Server, version *pb.Lora, salt []byte) {
	t.Helper()
	body := lastRequestTo(t, w, openai.Chat).Body
	if got := openai.Member(body, "cache_salt"); !strings.Contains(string(body), version.EngineName) || got == nil || string(got) != string(salt) {
		t.Errorf("a worker that should have had %s and the salt %s got %s", version.EngineName, salt, body)
	}
}

func TestAResumedStreamKeepsItsScopeAndIsChargedOnce(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		const limit = 600
		workers := rig.Workers(t, 2, sim.Config{Engine: engine})
		r := rig.Serve(t, workers, "--tokenizer", "builtin", "--tenants", keyFile(t, fmt.Sprintf(`tenants:
- {name: free, keys: [<free>]}
- {name: small, keys: [<small>], models: [chat], requests_per_minute: 1, max_concurrency: 1, tokens_per_minute: %d}`, limit)))
		addAdapter(r, "sql", adapterFolder(t, "1"))
		canary := startCanary(r, "sql", adapterFolder(t, "2"), 100)
		setAlias(r, "chat", map[string]float64{"sql": 1})
		body := adapterStream.With("model", "chat").With("cache_salt", "s")
		want, start := readStream(t, r.Served(openai.Chat, body, bearer("free")...).Body), time.Now()

		got, id := interrupt(t, r, workers[0], openai.Chat, body, func() {
			r.Call(http.MethodPost, "/v1/loras/sql/abort", nil, nil)
			r.Call(http.MethodDelete, "/v1/aliases/chat", nil, nil)
			workers[0].Kill()
		}, bearer("small")...)
		if tries := outcomes(r, id); got != want || !strings.HasSuffix(tries, "[b served true]") {
			t.Errorf("after %s the client has\n%+v, and an unbroken stream gives\n%+v", tries, got, want)
		}
		wantScope(t, workers[1], canary, openai.Member(lastRequestTo(t, workers[0], openai.Chat).Body, "cache_salt"))
		for direction, tokens := range map[string]int{"input": want.prompt, "output": want.sent} {
			counted := fmt.Sprintf(`kvrouter_%s_tokens_total{adapter="chat",estimated="false",model="demo",tenant="small"} %d`+"\n", direction, tokens)
			if !strings.Contains(r.Metrics(), counted) {
				t.Errorf("the metrics lack %s", counted)
			}
		}
		left, _ := strconv.Atoi(r.Do(http.MethodGet, r.URL+"/v1/models", nil, bearer("small")...).Header.Get("X-Ratelimit-Remaining-Tokens"))
		if least := limit - want.prompt - want.sent; left < least || left > least+int(limit*time.Since(start).Minutes()) {
			t.Errorf("the tenant has %d tokens left, and should have had %d", left, least)
		}
	})
}

func TestBothLegsOfAResumedSplitStayOnTheCanary(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine, BlockSize: 4}, "p a b")
		addAdapter(f.Router, "sql", adapterFolder(t, "1"))
		canary := startCanary(f.Router, "sql", adapterFolder(t, "2"), 100)
		body := adapterStream.With("cache_salt", "s")
		want := readStream(t, f.Served(openai.Chat, body).Body)
		// The second time, the prefill worker has cached some of the answer too.
		for _, percent := range []int{100, 0} {
			got, id := interrupt(t, f.Router, f.workers["a"], openai.Chat, body, func() {
				f.Call(http.MethodPost, "/v1/loras/sql/canary", rig.Body{"canary_percent": percent}, nil)
				f.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
			})
			explained := &pb.ExplainRequestResponse{}
			f.Call(http.MethodGet, "/v1/router/requests/"+id, nil, explained)
			if got != want || explained.PrefillWorkerId != "p" || explained.WorkerId != "b" || explained.GetDeliveredTokens() > explained.PromptTokens {
				t.Errorf("the client has\n%+v, and an unbroken stream gives\n%+v; %d of %d tokens were cached, after %s",
					got, want, explained.GetDeliveredTokens(), explained.PromptTokens, outcomes(f.Router, id))
			}
			for _, w := range f.workers {
				wantScope(t, w, canary, []byte(`"s"`))
			}
			f.Call(http.MethodPost, "/v1/router/workers/a/undrain", nil, nil)
		}
	})
}

func TestADecodeWorkerServesAloneAnAdapterThatPrefillWorkersCannotLoad(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{}, "p1 p2 d")
	undo := f.only("d")
	addAdapter(f.Router, "sql", adapterFolder(t, "1"))
	undo()
	setFaults(t, f.workers["p1"], sim.Faults{FailLoads: true})
	setFaults(t, f.workers["p2"], sim.Faults{FailLoads: true})
	f.wantWhole(f.Post(openai.Chat, adapterStream))
}

// startAdapterOnA returns workers of which only the first has the adapter. The others are drained.
func startAdapterOnA(t *testing.T, count int) (*rig.Router, []*sim.Server, *pb.Lora) {
	workers := rig.Workers(t, count, sim.Config{})
	r := rig.Serve(t, workers)
	for i := 1; i < count; i++ {
		r.Call(http.MethodPost, "/v1/router/workers/"+rig.Name(i)+"/drain", nil, nil)
	}
	return r, workers, addAdapter(r, "sql", adapterFolder(t, "1"))
}

func TestADrainMovesAStreamOnlyOnceItsAdapterHasLoaded(t *testing.T) {
	t.Parallel()
	for state, wantTries := range map[worker.AdapterState]string{worker.AdapterReady: "[a moved false][b served true]", worker.AdapterFailed: "[a served false]"} {
		r, workers, version := startAdapterOnA(t, 2)
		want := readStream(t, r.Served(openai.Chat, adapterStream).Body)
		setFaults(t, workers[1], sim.Faults{FailLoads: state == worker.AdapterFailed})
		got, id := interruptAndRelease(t, r, workers[0], openai.Chat, adapterStream, func(release func()) {
			r.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
			if awaitAdapter(t, r, "b", version, state); state == worker.AdapterFailed {
				release()
			}
		})
		if tries := outcomes(r, id); got != want || tries != wantTries {
			t.Errorf("with the adapter %s, after %s the client has\n%+v, and an unbroken stream gives\n%+v", state, tries, got, want)
		}
	}
}

func TestABrokenStreamLooksForAWorkerThatCanLoadItsAdapter(t *testing.T) {
	t.Parallel()
	r, workers, _ := startAdapterOnA(t, 4)
	want := readStream(t, r.Served(openai.Chat, adapterStream).Body)
	setFaults(t, workers[1], sim.Faults{FailLoads: true})
	setFaults(t, workers[2], sim.Faults{FailLoads: true})
	got, _ := interrupt(t, r, workers[0], openai.Chat, adapterStream, func() {
		r.Call(http.MethodPost, "/v1/router/workers/c/undrain", nil, nil)
		r.Call(http.MethodPost, "/v1/router/workers/d/undrain", nil, nil)
		t.Cleanup(closeWorkers(r, "d")) // so that it comes last
		workers[0].Kill()
	})
	if got != want {
		t.Errorf("the client has\n%+v, and an unbroken stream gives\n%+v", got, want)
	}
}
