package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

type nvextReply struct {
	TokenIDs []uint32           `json:"token_ids"`
	WorkerID map[string]uint64  `json:"worker_id"`
	Timing   map[string]float64 `json:"timing"`
}

// nvextsOf returns the nvext of an answer, or of each chunk of a stream.
func nvextsOf(t *testing.T, reply rig.Reply) (all []nvextReply) {
	t.Helper()
	for line := range bytes.Lines(reply.Body) {
		var object struct{ Nvext nvextReply }
		if line = bytes.TrimPrefix(line, []byte("data: ")); line[0] != '{' {
			continue
		}
		if err := json.Unmarshal(line, &object); err != nil {
			t.Fatalf("%v in %s", err, line)
		}
		all = append(all, object.Nvext)
	}
	return all
}

var asQuery = rig.Body{"annotations": []string{"query_instance_id"}}

func TestEachOfDynamosPinsReachesItsWorkerAndRank(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 2, sim.Config{Ranks: 2}))
	a, b := router.State("a").InstanceID, router.State("b").InstanceID
	body := completion(rig.Tokens(1, 200))
	router.Served(openai.Completions, body.With("nvext", rig.Body{"decode_worker_id": a, "dp_rank": 0}))
	for i, way := range []struct {
		nvext   rig.Body
		headers []string
	}{
		{nvext: rig.Body{"decode_worker_id": b, "dp_rank": 1}},
		{nvext: rig.Body{"backend_instance_id": b, "dp_rank": 1, "prefill_dp_rank": 1<<32 - 1}},
		{nvext: rig.Body{"backend_instance_id": a, "decode_worker_id": b, "decode_dp_rank": 1}},
		{rig.Body{"decode_worker_id": a, "dp_rank": 0}, []string{"x-dynamo-worker-instance-id", fmt.Sprint(b), "x-dynamo-dp-rank", "1"}},
		{rig.Body{}, []string{"x-worker-instance-id", fmt.Sprint(b), "x-dp-rank", "1"}},
	} {
		way.nvext["extra_fields"] = []string{"worker_id"}
		reply := router.Served(openai.Completions, body.With("nvext", way.nvext), way.headers...)
		ids := nvextsOf(t, reply)[0].WorkerID
		// The engine's own count shows that only this rank, and not the one that was warm, has seen the prompt since.
		if reply.Worker() != "b" || ids["decode_worker_id"] != b || ids["decode_dp_rank"] != 1 || reply.Usage.Cached != 192*min(i, 1) {
			t.Errorf("%v went to %s as %v, with %+v", way, reply.Worker(), ids, reply.Usage)
		}
	}
	if reply := router.Served(openai.Completions, body, "x-kvrouter-worker", "b", "x-dp-rank", "0"); reply.Usage.Cached != 0 {
		t.Errorf("the other rank had %d tokens", reply.Usage.Cached)
	}

	requireRefusal(t, router.Post(openai.Completions, body, "x-kvrouter-worker", "b", "x-dp-rank", "2"), 404, "no rank 2")
	requireRefusal(t, router.Post(openai.Completions, body, "x-dp-rank", "2"), 503, "without the rank")
	requireRefusal(t, router.Post(openai.Completions, body, "x-dynamo-dp-rank", "-1"), 400, "x-dynamo-dp-rank")
	for _, name := range []string{"decode_worker_id", "prefill_worker_id", "dp_rank", "prefill_dp_rank", "token_data", "extra_fields"} {
		requireRefusal(t, router.Post(openai.Completions, body.With("nvext", rig.Body{name: -1})), 400, "nvext."+name)
	}
}

func TestAQuerysAnswerCanBeSentBackAsAPinWithItsTokens(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 3, sim.Config{}), "--policy", "round-robin")
	for seed := range 12 {
		chat := rig.Chat("demo", rig.Prose(seed, 30))
		query := router.Served(openai.Chat, chat.With("nvext", asQuery))
		answer := nvextsOf(t, query)[0]
		router.Served(openai.Chat, rig.Chat("demo", "takes the turn"))
		nvext := rig.Body{"token_data": answer.TokenIDs}
		for name, value := range answer.WorkerID {
			nvext[name] = value
		}
		if reply := router.Served(openai.Chat, chat.With("nvext", nvext)); reply.Worker() != query.Worker() {
			t.Errorf("the query named %s, and the request went to %s", query.Worker(), reply.Worker())
		}
		for _, other := range [][]uint32{answer.TokenIDs[1:], answer.TokenIDs[:5], append(answer.TokenIDs, 1)} {
			requireRefusal(t, router.Post(openai.Chat, chat.With("nvext", rig.Body{"token_data": other})), 400, "gives other ids")
		}
	}

	tokens := rig.Tokens(1, 200)
	router.Served(openai.Completions, completion(tokens), onWorkerA...)
	body := rig.Body{"model": "demo", "prompt": "unused", "nvext": rig.Body{"token_data": tokens}}
	if reply := router.Served(openai.Completions, body, onWorkerA...); reply.Usage.Prompt != 200 || reply.Usage.Cached != 192 {
		t.Errorf("the engine did not run the ids: %+v", reply.Usage)
	}
}

func TestExtraFieldsAreAddedToAStream(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	body := rig.Chat("demo", "hi").With("stream", true).With("max_tokens", 4)
	chunks := nvextsOf(t, router.Served(openai.Chat, body.With("nvext", rig.Body{"extra_fields": []string{"worker_id", "timing"}})))
	for i, chunk := range chunks {
		if chunk.WorkerID["decode_worker_id"] != router.State("a").InstanceID || (chunk.Timing != nil) != (i == len(chunks)-1) {
			t.Errorf("chunk %d of %d has %+v", i, len(chunks), chunk)
		}
	}
	if timing := chunks[len(chunks)-1].Timing; timing["ttft_ms"] <= 0 || timing["ttft_ms"] > timing["total_time_ms"] {
		t.Errorf("the timing is %v", timing)
	}
	unknown := body.With("nvext", rig.Body{"extra_fields": []string{"routed_experts"}})
	if reply := router.Served(openai.Chat, unknown); strings.Contains(string(reply.Body), "nvext") {
		t.Errorf("a field that the router cannot give brought %v", reply)
	}
}

func TestAdapterRepliesHaveDynamosFields(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	var added, listed, removed struct {
		Status string
		Count  int
		ID     int            `json:"lora_id"`
		IDs    map[string]int `json:"lora_ids"`
	}
	loras := router.AdminURL + "/v1/loras"
	err := errors.Join(
		json.Unmarshal(router.Do(http.MethodPost, loras, adapterOrder("sql", adapterFolder(t, "w"))).Body, &added),
		json.Unmarshal(router.Do(http.MethodGet, loras, nil).Body, &listed),
		json.Unmarshal(router.Do(http.MethodDelete, loras+"/sql", nil).Body, &removed),
	)
	if err != nil || added.ID <= 0 || removed.ID != added.ID || listed.IDs["sql"] != added.ID || listed.Count != 1 || listed.Status != "success" {
		t.Errorf("added %+v, listed %+v, removed %+v: %v", added, listed, removed, err)
	}
}
