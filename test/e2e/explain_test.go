package e2e

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func explanationOf(r *rig.Router, reply rig.Reply) *pb.ExplainRequestResponse {
	e := &pb.ExplainRequestResponse{}
	r.Call(http.MethodGet, "/v1/router/requests/"+reply.Header.Get("X-Request-Id"), nil, e)
	return e
}

// A witness sends prompts of token ids, and checks how they are explained.
type witness struct {
	*rig.Router
	t *testing.T
}

func witnessBody(tokens ...[]uint32) rig.Body {
	return rig.Body{"model": "demo", "prompt": slices.Concat(tokens...), "max_tokens": 1}
}

// expect takes each miss as cause@from+tokens.
func (w witness) expect(misses string, body rig.Body, headers ...string) *pb.ExplainRequestResponse {
	w.t.Helper()
	e := explanationOf(w.Router, w.Served(openai.Completions, body, headers...))
	var got []string
	for _, m := range e.Misses {
		got = append(got, fmt.Sprintf("%s@%d+%d", m.Cause, m.FromToken, m.Tokens))
	}
	if strings.Join(got, " ") != misses {
		w.t.Errorf("got the misses %q, want %q: %v", got, misses, e)
	}
	return e
}

func (w witness) says(e *pb.ExplainRequestResponse, cause, words string) {
	w.t.Helper()
	if e.Cause != cause || !strings.Contains(e.Summary, words) {
		w.t.Errorf("got %s: %q, want %s with %q", e.Cause, e.Summary, cause, words)
	}
}

var onWorkerA, onWorkerB = []string{"X-Kvrouter-Worker", "a"}, []string{"X-Kvrouter-Worker", "b"}

func TestAMissIsExplainedByWhatThePromptHasInCommonWithEarlierOnes(t *testing.T) {
	t.Parallel()
	w := witness{rig.Serve(t, rig.Workers(t, 1, sim.Config{Adapters: []string{"sql"}})), t}
	document := rig.Tokens(1, 200)
	w.says(w.expect("never_seen@0+200", witnessBody(document)), "never_seen", "never seen")
	hit := w.expect("last_block@192+8", witnessBody(document))
	if hit.Cause != "none" || hit.PromptTokens != 200 || hit.PredictedTokens != 192 || hit.GetDeliveredTokens() != 192 || hit.WorkerId != "a" {
		t.Errorf("a full hit is explained as %v", hit)
	}
	w.says(w.expect("diverged@96+104", witnessBody(document[:100], rig.Tokens(2, 100))), "diverged", "at token 96")
	w.says(w.expect("never_seen@192+108", witnessBody(document, rig.Tokens(3, 100))), "never_seen", "from token 192")
	w.expect("diverged@192+108", witnessBody(document, rig.Tokens(4, 100)))

	salted := w.expect("other_salt@0+192 last_block@192+8", witnessBody(document).With("cache_salt", "pepper"))
	if w.says(salted, "other_salt", "another cache salt"); strings.Contains(salted.String(), "pepper") {
		t.Error("the explanation holds the salt")
	}
	w.says(w.expect("other_adapter@0+192 last_block@192+8", witnessBody(document).With("model", "sql")), "other_adapter", "for demo")
	for i, misses := range []string{"never_seen@0+200", "other_adapter_version@0+192 last_block@192+8"} {
		uri := loratest.Write(t, t.TempDir(), loratest.Files("demo", fmt.Sprint("weights ", i)))
		w.Call(http.MethodPost, "/v1/loras", rig.Body{"lora_name": "tuned", "source": rig.Body{"uri": uri}}, nil)
		w.expect(misses, witnessBody(rig.Tokens(5, 200)).With("model", "tuned"))
	}
	w.expect("not_tracked@0+40", rig.Body{"prompt": [][]uint32{rig.Tokens(6, 20), rig.Tokens(7, 20)}, "max_tokens": 1})
	w.expect("cache_skipped@0+200", witnessBody(rig.Tokens(8, 200)).With("prompt_logprobs", 0))

	refused := explanationOf(w.Router, w.Post(openai.Completions, witnessBody(document).With("model", "nobody")))
	if w.says(refused, "not_served", "model_not_found"); refused.Status != http.StatusNotFound {
		t.Errorf("a refusal is explained as %v", refused)
	}
	if reply := w.Do(http.MethodGet, w.AdminURL+"/v1/router/requests/unheard-of", nil); reply.Status != http.StatusNotFound {
		t.Errorf("an unknown id is answered %v", reply)
	}
}

func TestAMissIsExplainedByAnEvictionAndItsTime(t *testing.T) {
	t.Parallel()
	w := witness{rig.Serve(t, rig.Workers(t, 1, sim.Config{CacheTokens: 2048})), t}
	document := rig.Tokens(1, 1000)
	query := rig.Body{"token_ids": document}
	w.Served(openai.Completions, witnessBody(document))
	before := time.Now()
	w.Served(openai.Completions, witnessBody(rig.Tokens(2, 2040)))
	w.AwaitCached(query, "a", 0)
	after := time.Now()
	time.Sleep(200 * time.Millisecond) // to have an age to tell
	least := time.Since(after)
	e := w.expect("evicted@0+992 last_block@992+8", witnessBody(document))
	w.says(e, "evicted", "from worker a")
	if age := e.Misses[0].GetEvictedSecondsAgo(); age < least.Seconds() || age > time.Since(before).Seconds() {
		t.Errorf("evicted %v s ago, want between %v and %v", age, least, time.Since(before))
	}
}

func TestAMissIsExplainedByWhyTheHolderWasNotChosen(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	w := witness{rig.Serve(t, workers), t}
	holdOnA := func(seed int) rig.Body {
		body := witnessBody(rig.Tokens(seed, 200))
		w.Served(openai.Completions, body, onWorkerA...)
		return body
	}
	const missed = "@0+192 last_block@192+8"
	w.says(w.expect("holder_unavailable"+missed, holdOnA(1), onWorkerB...), "holder_unavailable", "pinned")

	body := holdOnA(2)
	w.AwaitCached(rig.Body{"token_ids": body["prompt"]}, "a", 192)
	var load pb.ReserveResponse
	w.Call(http.MethodPost, "/v1/router/reservations", rig.Body{"token_ids": rig.Tokens(3, 20_000), "worker_ids": []string{"a"}}, &load)
	e := w.expect("lost_on_load"+missed, body)
	w.Call(http.MethodDelete, "/v1/router/reservations/"+load.ReservationId+"?unused=true", nil, nil)
	w.says(e, "lost_on_load", "worker a, which lost on load: its queue cost")
	if c := e.Candidates; len(c) != 2 || c[0].WorkerId != "b" || c[1].CachedTokens != 192 || c[1].PrefillCost >= c[0].PrefillCost ||
		c[1].Cost <= c[0].Cost || math.Abs(c[1].Cost-c[1].QueueCost-c[1].PrefillCost-c[1].DecodeCost-c[1].AdapterCost) > 1e-6 {
		t.Errorf("the candidates are %v", c)
	}

	body = holdOnA(4)
	w.Call(http.MethodPost, "/v1/router/workers/a/drain", nil, nil)
	w.says(w.expect("holder_unavailable"+missed, body), "holder_unavailable", "worker a, but it is draining")
}

func TestAMissIsExplainedByAWorkersProblem(t *testing.T) {
	t.Parallel()
	engine := rig.Worker(t, sim.Config{Name: "a", Faults: sim.Faults{EventsOff: true}})
	w := witness{rig.Serve(t, []*sim.Server{engine}), t}
	rig.Eventually(t, "the problem shows", func() bool { return len(w.State("a").Problems) > 0 })
	body := witnessBody(rig.Tokens(1, 200))
	w.expect("never_seen@0+200", body)
	engine.WipeCache()
	e := w.expect("worker_problem@0+192 last_block@192+8", body)
	if w.says(e, "worker_problem", string(worker.EventsSilent)); !strings.Contains(e.Problems[0].Fix, "--kv-events-config") {
		t.Errorf("its problems are %v", e.Problems)
	}
}

func TestAnyReplicaExplainsAnyRequestAndSumsUpAll(t *testing.T) {
	t.Parallel()
	nats, engine := rig.StartNATS(t, server.Options{}), rig.Worker(t, sim.Config{Name: "a", CacheTokens: 2048})
	rig.Agent(t, "--nats", nats.URL, "--worker", engine.Spec())
	first, second := witness{rig.Start(t, "--nats", nats.URL), t}, witness{rig.Start(t, "--nats", nats.URL), t}
	for _, r := range []witness{first, second} {
		r.AwaitMode("a", worker.Exact)
		rig.Eventually(t, "the replicas know each other", func() bool { return len(r.Core.Peers()) == 1 })
	}
	document := witnessBody(rig.Tokens(1, 1000))
	for _, id := range []string{"", "gateway:7"} {
		reply := first.Served(openai.Completions, document, "X-Request-Id", id)
		if e := explanationOf(second.Router, reply); e.RequestId != reply.Header.Get("X-Request-Id") || e.WorkerId != "a" {
			t.Errorf("the other replica explains %q as %v", id, e)
		}
	}
	// The second never routed the document, and knows of it from events alone.
	second.AwaitCached(rig.Body{"token_ids": document["prompt"]}, "a", 992)
	first.Served(openai.Completions, witnessBody(rig.Tokens(2, 2040)))
	second.AwaitCached(rig.Body{"token_ids": document["prompt"]}, "a", 0)
	evicted := second.expect("evicted@0+992 last_block@992+8", document)

	var summary pb.SummarizeMissesResponse
	first.Call(http.MethodGet, "/v1/router/misses", nil, &summary)
	var totals []string
	for _, total := range summary.Totals {
		totals = append(totals, fmt.Sprint(total.Cause, " ", total.Model, " ", total.Tokens, "/", total.Requests))
	}
	want := []string{"never_seen demo 3040/2", "evicted demo 992/1", "last_block demo 16/2"}
	if !slices.Equal(totals, want) || summary.Replicas != 2 || summary.PromptTokens != 5040 || summary.Totals[1].ExampleRequestId != evicted.RequestId {
		t.Errorf("got the totals %q of %v, want %q", totals, &summary, want)
	}
	if line := `kvrouter_missed_tokens_total{cause="evicted",model="demo",tenant=""} 992`; !strings.Contains(second.Metrics(), line) {
		t.Errorf("the metrics lack %s", line)
	}
}
