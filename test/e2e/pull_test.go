package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

const pullTokens = 4000

// peerFleet is two workers with the peer tier, a and b.
type peerFleet struct {
	*rig.Router
	t    *testing.T
	a, b *sim.Server
}

func startPeers(t *testing.T, flags ...string) peerFleet {
	workers := rig.Workers(t, 2, sim.Config{PeerTier: true})
	return peerFleet{rig.Serve(t, workers, flags...), t, workers[0], workers[1]}
}

func pullPrompt(seed int) rig.Body { return completion(rig.Tokens(seed, pullTokens+5)) }

func (f peerFleet) on(id string, body rig.Body) rig.Reply {
	f.t.Helper()
	return f.Served(openai.Completions, body, "X-Kvrouter-Worker", id)
}

// warm has a compute a prompt, and waits until the router has heard all of its events.
func (f peerFleet) warm(body rig.Body) {
	f.t.Helper()
	f.on("a", body)
	f.awaitEvents()
}

func (f peerFleet) awaitEvents() {
	f.t.Helper()
	rig.Eventually(f.t, "a's events have come", func() bool { return f.State("a").CachedBlocks == f.a.Stats().CachedBlocks })
}

func (f peerFleet) wantNoProblems() {
	f.t.Helper()
	for _, id := range []string{"a", "b"} {
		if state := f.State(id); len(state.Problems) > 0 || !state.Healthy {
			f.t.Errorf("%s is blamed: %+v", id, state.Problems)
		}
	}
}

func TestAWorkerPullsAPrefixOnlyWithinItsScope(t *testing.T) {
	t.Parallel()
	f := startPeers(t)
	addAdapter(f.Router, "tuned", adapterFolder(t, "1"))
	// One prompt throughout, so that only its scope keeps each from the others.
	for i, body := range []rig.Body{pullPrompt(1), pullPrompt(1).With("cache_salt", "s"), pullPrompt(1).With("model", "tuned")} {
		f.warm(body)
		if stranger := f.on("b", body.With("cache_salt", fmt.Sprint("other ", i))); stranger.Usage.Cached+stranger.Predicted() != 0 {
			t.Errorf("another salt reused %d tokens", stranger.Usage.Cached)
		}
		reply := f.on("b", body)
		e := explanationOf(f.Router, reply)
		if pull := e.AttemptDetails[0].Pull; reply.Predicted() != pullTokens || reply.Usage.Cached != pullTokens || e.Cause != "none" ||
			e.PredictedTokens != pullTokens || pull.GetWorkerId() != "a" || pull.GetDeliveredTokens() != pullTokens {
			t.Errorf("predicted %d and got %d: %v", reply.Predicted(), reply.Usage.Cached, e)
		}
	}
	rig.Eventually(t, "the pulls are counted", func() bool {
		metrics := f.Metrics()
		return strings.Contains(metrics, `kvrouter_pulls_total{model="demo",outcome="delivered"} 3`) &&
			strings.Contains(metrics, `kvrouter_pulled_tokens_total{model="demo"} 12000`)
	})
	rig.Eventually(t, "the page counts them", func() bool { return stateOfPage(t, f.Router, "").Timeline.Total.Pulled == 3 })
	f.wantNoProblems()
}

func TestALinkIsOpenedOnceAndAgainAfterARestart(t *testing.T) {
	t.Parallel()
	f := startPeers(t)
	naming := func(w *sim.Server) int {
		return len(slices.DeleteFunc(w.Requests(), func(r sim.Request) bool { return !bytes.Contains(r.Body, []byte("remote_kv_source")) }))
	}
	for seed, id := range []string{"a", "b", "a"} {
		f.on(id, pullPrompt(seed))
	}
	if naming(f.a) != 1 || naming(f.b) != 0 {
		t.Errorf("%d and %d requests named a peer, want only the first", naming(f.a), naming(f.b))
	}
	f.awaitEvents()
	if err := f.b.Restart(); err != nil {
		t.Fatal(err)
	}
	rig.Eventually(t, "a short request opens the link again", func() bool {
		f.Post(openai.Completions, completion(rig.Tokens(9, 2)), "X-Kvrouter-Worker", "b")
		return naming(f.b) == 1
	})
	if reply := f.on("b", pullPrompt(0)); reply.Predicted() != pullTokens || reply.Usage.Cached != pullTokens {
		t.Errorf("predicted %d, got %d", reply.Predicted(), reply.Usage.Cached)
	}
}

func TestADrainingWorkerHandsOverItsCache(t *testing.T) {
	t.Parallel()
	for endpoint, body := range map[openai.Endpoint]rig.Body{openai.Chat: rig.Chat("demo", rig.Prose(1, 2000)), openai.Completions: pullPrompt(1)} {
		f := startPeers(t)
		f.warm(pullPrompt(2))
		f.Call(http.MethodPost, "/v1/router/workers/a/drain", nil, nil)
		if next := f.Served(openai.Completions, pullPrompt(2)); next.Worker() != "b" || next.Usage.Cached != pullTokens {
			t.Errorf("the next turn reused %d tokens on %s", next.Usage.Cached, next.Worker())
		}
		f.Call(http.MethodPost, "/v1/router/workers/a/undrain", nil, nil)
		want := readStream(t, f.Served(endpoint, longStream(body), "X-Kvrouter-Worker", "a").Body)
		f.awaitEvents()
		got, id := interrupt(t, f.Router, f.a, endpoint, longStream(body), func() {
			f.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
			rig.Eventually(t, "the stream has left a", func() bool { return f.a.Open() == 0 })
		})
		if tries := outcomes(f.Router, id); got != want || tries != "[a moved false][b served true]" || f.b.Pulled() < pullTokens+want.prompt-16 {
			t.Errorf("%s: after %s, b has pulled %d tokens and the client has\n%+v; want\n%+v", endpoint, tries, f.b.Pulled(), got, want)
		}
	}
}

func TestAMissedPullCostsOnlyTheRecompute(t *testing.T) {
	t.Parallel()
	f := startPeers(t)
	f.warm(pullPrompt(1))
	f.a.WipeCache()
	reply := f.on("b", pullPrompt(1))
	if e := explanationOf(f.Router, reply); reply.Usage.Cached != 0 || e.Attempts != 1 || e.Cause != "pull_missed" || e.Misses[0].WorkerId != "a" {
		t.Errorf("reused %d: %v", reply.Usage.Cached, e)
	}
	f.wantNoProblems()
}

func TestARequestThatWaitsForAHungSourceIsSentAgainAndBlamesNobody(t *testing.T) {
	t.Parallel()
	f := startPeers(t, "--first-byte-timeout", "3s")
	f.warm(pullPrompt(1))
	setFaults(t, f.a, sim.Faults{HangPeers: true})
	f.Call(http.MethodPost, "/v1/router/workers/a/drain", nil, nil)
	e := explanationOf(f.Router, f.Served(openai.Completions, longStream(pullPrompt(1))))
	if tries := e.AttemptDetails; len(tries) != 2 || tries[0].Pull.GetOutcome() != "stalled" || tries[1].Pull != nil || tries[1].WorkerId != "b" {
		t.Errorf("%v", e)
	}
	f.wantNoProblems()
}

func TestPullsThatKeepMissingAreNamedAndPaused(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{PeerTier: true})
	var flags []string
	for _, w := range workers { // the right socket, under a name that is not the engine's own
		flags = append(flags, "--worker", strings.Replace(w.Spec(), "peer=127.0.0.1", "peer=localhost", 1))
	}
	f := peerFleet{rig.Start(t, flags...), t, workers[0], workers[1]}
	f.AwaitMode("a", worker.Exact)
	f.AwaitMode("b", worker.Exact)
	seed := 0
	predicted := func() int {
		seed++
		f.warm(pullPrompt(seed))
		return f.on("b", pullPrompt(seed)).Predicted()
	}
	rig.Eventually(t, "b has the problem", func() bool { return predicted() > 0 && len(f.State("b").Problems) > 0 })
	b := f.State("b")
	if p := b.Problems[0]; p.Kind != worker.PullsFail || !strings.Contains(p.Fix, "VLLM_P2P_SIDE_CHANNEL_HOST") || !b.Healthy || b.Mode != worker.Exact {
		t.Errorf("%+v", b)
	}
	if got := predicted(); got != 0 {
		t.Errorf("a pull of %d tokens was tried during the pause", got)
	}
}

func TestThePeerTierIsLearnedFromTheEngineUnlessItIsOff(t *testing.T) {
	t.Parallel()
	// Each is alone, so nothing is sent to the default port.
	for keys, want := range map[string]string{"": "127.0.0.1:5710", ",peer=off": ""} {
		w := rig.Worker(t, sim.Config{PeerTier: true})
		r := rig.Start(t, "--worker", w.URL()+",name=a"+keys)
		r.AwaitMode("a", worker.Exact)
		r.Served(openai.Completions, pullPrompt(1)) // vLLM shows the tier from its first step on
		rig.Eventually(t, "the agent has seen that request", func() bool { a := r.State("a"); return a.CachedBlocks > 0 && a.PeerAddress == want })
	}
}

func TestWhatCannotPullNamesNoPeer(t *testing.T) {
	t.Parallel()
	f := startPeers(t)
	batch := []any{pullPrompt(3)["prompt"], pullPrompt(4)["prompt"]}
	for _, body := range []rig.Body{pullPrompt(1).With("n", 2), pullPrompt(2).With("prompt_logprobs", 0), pullPrompt(3).With("prompt", batch)} {
		f.warm(body)
		f.on("b", body)
	}
	plain := rig.Workers(t, 2, sim.Config{HostTokens: 1 << 20})
	r := rig.Serve(t, plain)
	for _, id := range []string{"a", "b"} {
		r.Served(openai.Completions, pullPrompt(1), "X-Kvrouter-Worker", id)
	}
	for _, request := range slices.Concat(f.b.Requests(), plain[0].Requests(), plain[1].Requests()) {
		if bytes.Contains(request.Body, []byte("kv_transfer_params")) {
			t.Errorf("a request names a peer: %s", request.Body[len(request.Body)-200:])
		}
	}
}
