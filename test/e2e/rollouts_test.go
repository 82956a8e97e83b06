package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// lastModelAsked is the model of the latest request that reached an engine on a route.
func lastModelAsked(w *sim.Server, endpoint openai.Endpoint) string {
	for _, request := range slices.Backward(w.Requests()) {
		if request.Path == string(endpoint) {
			model, _ := openai.String(openai.Member(request.Body, "model"))
			return model
		}
	}
	return ""
}

func startCanary(r *rig.Router, name, uri string, percent float64) *pb.Lora {
	var reply pb.AddLoraResponse
	r.Call(http.MethodPost, "/v1/loras", adapterOrder(name, uri).With("canary_percent", percent), &reply)
	return reply.Lora.Canary.Version
}

// listedAdapter is nil for a name that is not registered.
func listedAdapter(r *rig.Router, name string) *pb.Lora {
	var list pb.ListLorasResponse
	r.Call(http.MethodGet, "/v1/loras", nil, &list)
	for _, adapter := range list.Loras {
		if adapter.LoraName == name {
			return adapter
		}
	}
	return nil
}

func responseID(reply rig.Reply) string {
	id, _ := openai.String(openai.Member(reply.Body, "id"))
	return id
}

// A talk makes the request for one turn of one conversation. All share a long system prompt.
type talk func(conversation, turn int, previousID string) (openai.Endpoint, rig.Body)

func talks(model string) map[string]talk {
	system := rig.Prose(0, 100)
	said := func(conversation, turn int) []string {
		texts := []string{fmt.Sprint("Question ", conversation)}
		for i := range turn {
			texts = append(texts, "An answer.", fmt.Sprint("More, ", i))
		}
		return texts
	}
	return map[string]talk{
		"each turn on another route": func(conversation, turn int, _ string) (openai.Endpoint, rig.Body) {
			body := rig.Chat(model, said(conversation, turn)...)
			messages := body["messages"].([]rig.Body)
			switch turn {
			case 0:
				return openai.Chat, body.With("messages", append([]rig.Body{{"role": "system", "content": system}}, messages...))
			case 1:
				messages[0]["content"] = []rig.Body{{"type": "text", "text": messages[0]["content"], "cache_control": rig.Body{"type": "ephemeral"}}}
				return openai.Messages, body.With("system", system)
			}
			return openai.Responses, rig.Body{"model": model, "instructions": system, "input": messages, "max_output_tokens": 2}
		},
		"one question": func(conversation, turn int, _ string) (openai.Endpoint, rig.Body) {
			return openai.Messages, rig.Chat(model, said(-1, turn)...).With("system", rig.Prose(conversation, 5))
		},
		"a system prompt that changes": func(conversation, turn int, _ string) (openai.Endpoint, rig.Body) {
			return openai.Messages, rig.Chat(model, said(1000+conversation, turn)...).With("system", fmt.Sprint(system, turn))
		},
		"text": func(conversation, turn int, _ string) (openai.Endpoint, rig.Body) {
			return openai.Completions, rig.Body{"model": model, "prompt": system + strings.Join(said(conversation, turn), "\n"), "max_tokens": 2}
		},
		"tokens": func(conversation, turn int, _ string) (openai.Endpoint, rig.Body) {
			prompt := append(rig.Tokens(0, 100), rig.Tokens(1+conversation, 5+20*turn)...)
			return openai.Completions, rig.Body{"model": model, "prompt": prompt, "max_tokens": 2}
		},
		"prompt_cache_key": func(conversation, turn int, _ string) (openai.Endpoint, rig.Body) {
			return openai.Chat, rig.Chat(model, fmt.Sprint("Turn ", turn)).With("prompt_cache_key", fmt.Sprint("key-", conversation))
		},
		"previous_response_id": func(conversation, turn int, previousID string) (openai.Endpoint, rig.Body) {
			body := rig.Body{"model": model, "instructions": fmt.Sprint(system, turn), "input": "Go on.", "max_output_tokens": 2}
			if turn == 0 {
				return openai.Responses, body.With("input", fmt.Sprint("Stored ", conversation))
			}
			return openai.Responses, body.With("previous_response_id", previousID)
		},
	}
}

func TestAConversationStaysOnItsSideOnEveryReplicaAndRouteWhileTheShareMoves(t *testing.T) {
	t.Parallel()
	const conversations = 40
	bus, w := rig.StartNATS(t, server.Options{}), rig.Workers(t, 1, sim.Config{})[0]
	rig.Agent(t, "--worker", w.Spec(), "--nats", bus.URL)
	replicas := []*rig.Router{rig.Start(t, "--nats", bus.URL), rig.Start(t, "--nats", bus.URL)}
	for _, r := range replicas {
		r.AwaitReady()
		r.AwaitWorkers(1)
		rig.Eventually(t, "the replicas have met", func() bool { return len(r.Core.Peers()) == 1 })
	}
	addAdapter(replicas[0], "a", adapterFolder(t, "one"))
	canary := startCanary(replicas[0], "a", adapterFolder(t, "two"), 50)
	setShare := func(percent float64) {
		replicas[0].Call(http.MethodPost, "/v1/loras/a/canary", rig.Body{"canary_percent": percent}, nil)
		rig.Eventually(t, "the other replica knows", func() bool { return listedAdapter(replicas[1], "a").GetCanary().GetPercent() == percent })
	}
	for kind, next := range talks("a") {
		var sides, previous [conversations]string
		for turn, percent := range []float64{50, 99, 1} {
			setShare(percent)
			r := replicas[turn%2]
			for i := range conversations {
				endpoint, body := next(i, turn, previous[i])
				query := body.AsQuery().With("endpoint", endpoint)
				if turn > 0 { // a client takes longer over its next turn than the replicas' messages do
					rig.Eventually(t, fmt.Sprint(kind, ": the query keeps the side on turn ", turn), func() bool { return r.Query(query).EngineModel == sides[i] })
				} else {
					sides[i] = r.Query(query).EngineModel
				}
				previous[i] = responseID(r.Served(endpoint, body))
				if got := lastModelAsked(w, endpoint); got != sides[i] {
					t.Fatalf("%s: turn %d of conversation %d went to %s, and not %s", kind, turn, i, got, sides[i])
				}
			}
		}
		if share := strings.Count(strings.Join(sides[:], " "), canary.EngineName); share < 10 || share > 30 {
			t.Errorf("%s: %d of %d conversations are on the canary", kind, share, conversations)
		}
	}

	setShare(50)
	for i := range 10 {
		session := fmt.Sprint("session-", i)
		side := replicas[0].Query(rig.Body{"model": "a", "prompt": "Anything", "session_id": session}).EngineModel
		for turn, r := range replicas {
			r.Served(openai.Chat, rig.Chat("a", rig.Prose(turn, 5)), "X-Session-Id", session)
			if got := lastModelAsked(w, openai.Chat); got != side {
				t.Errorf("%s went to %s, and its query to %s", session, got, side)
			}
		}
	}
	rig.Eventually(t, "one list has both replicas' requests", func() bool {
		canary := listedAdapter(replicas[1], "a").Canary
		return canary.CurrentTotals.Requests+canary.CanaryTotals.Requests == float64(3*conversations*len(talks("a"))+20)
	})
}

func TestACanarysErrorsAreItsOwnAndAbortAndPromoteMoveEveryConversation(t *testing.T) {
	t.Parallel()
	workers, log := rig.Workers(t, 1, sim.Config{}), filepath.Join(t.TempDir(), "requests.jsonl")
	r, w := rig.Serve(t, workers, "--request-log", log), workers[0]
	current := addAdapter(r, "a", adapterFolder(t, "one"))
	canary := startCanary(r, "a", adapterFolder(t, "two"), 50)
	served := func() map[string][]string {
		sessions := map[string][]string{}
		for i := range 20 {
			r.Served(openai.Chat, rig.Chat("a", "Hello"), "X-Session-Id", fmt.Sprint(i))
			model := lastModelAsked(w, openai.Chat)
			sessions[model] = append(sessions[model], fmt.Sprint(i))
		}
		return sessions
	}
	onCanary := served()[canary.EngineName]
	refused := r.Post(openai.Chat, rig.Chat("a", "Hello").With("max_tokens", 10_000_000), "X-Session-Id", onCanary[0])
	rig.Eventually(t, "the error is the canary's", func() bool {
		sides := listedAdapter(r, "a").Canary
		return sides.CanaryTotals.Errors == 1 && sides.CanaryTotals.Requests == float64(len(onCanary)+1) && sides.CurrentTotals.Errors == 0
	})
	for _, series := range []string{
		`kvrouter_side_requests_total{name="a",outcome="error",side="canary"} 1`,
		fmt.Sprint(`kvrouter_side_duration_seconds_count{name="a",side="current"} `, 20-len(onCanary)),
	} {
		rig.Eventually(t, series, func() bool { return strings.Contains(r.Metrics(), series+"\n") })
	}
	rig.Eventually(t, "the log and the explanation name the side", func() bool {
		lines, _ := os.ReadFile(log)
		var explained struct{ Sides map[string]string }
		_ = json.Unmarshal(r.Do(http.MethodGet, r.AdminURL+"/v1/router/requests/"+refused.Header.Get("X-Request-Id"), nil).Body, &explained)
		return strings.Count(string(lines), `"sides":{"a":"canary"}`) == len(onCanary)+1 && explained.Sides["a"] == "canary"
	})

	r.Call(http.MethodPost, "/v1/loras/a/abort", nil, nil)
	if got := served(); len(got[current.EngineName]) != 20 {
		t.Errorf("after the abort: %v", got)
	}
	canary = startCanary(r, "a", adapterFolder(t, "three"), 50)
	if totals := listedAdapter(r, "a").Canary.CurrentTotals; totals.Requests != 0 {
		t.Errorf("a new canary starts with %v", totals)
	}
	served()
	r.Call(http.MethodPost, "/v1/loras/a/promote", nil, nil)
	if got := served(); len(got[canary.EngineName]) != 20 {
		t.Errorf("after the promotion: %v", got)
	}
}

func setAlias(r *rig.Router, name string, weights map[string]float64) {
	var targets []rig.Body
	for model, weight := range weights {
		targets = append(targets, rig.Body{"model": model, "weight": weight})
	}
	r.Call(http.MethodPost, "/v1/aliases", rig.Body{"name": name, "targets": targets}, nil)
}

// firstTurns sends new conversations, and returns the worker of each as one letter.
func firstTurns(t *testing.T, r *rig.Router, model string) (workers string) {
	t.Helper()
	for i := range 60 {
		reply := r.Served(openai.Chat, rig.Chat(model, rig.Prose(i, 5)))
		if !strings.Contains(string(reply.Body), `"model":"`+model+`"`) {
			t.Fatalf("the answer is %v", reply)
		}
		workers += reply.Worker()
	}
	return workers
}

func TestAnAliasSplitsBetweenModelsIsChangedLiveAndOutlivesARestart(t *testing.T) {
	t.Parallel()
	workers := []*sim.Server{rig.Worker(t, sim.Config{Name: "a", Model: "old"}), rig.Worker(t, sim.Config{Name: "b", Model: "new"})}
	state := t.TempDir()
	r := rig.Serve(t, workers, "--state-dir", state)
	r.Call(http.MethodPost, "/v1/loras", adapterOrder("tuned", adapterFolder(t, "one")).With("base_model", "old"), nil)
	r.Call(http.MethodPost, "/v1/loras", adapterOrder("tuned", adapterFolder(t, "two")).With("base_model", "old").With("canary_percent", 12.5), nil)
	r.Core.Members.SetModels([]router.ModelConfig{{Name: "new", Aliases: []string{"chat"}}}) // which a live alias overrules
	setAlias(r, "chat", map[string]float64{"old": 1})
	stored := responseID(r.Served(openai.Responses, rig.Body{"model": "chat", "input": "Hello"}))
	setAlias(r, "chat", map[string]float64{"old": 0, "new": 1})
	if got := firstTurns(t, r, "chat"); strings.Contains(got, "a") {
		t.Errorf("a target with no weight served: %s", got)
	}
	if reply := r.Served(openai.Responses, rig.Body{"model": "chat", "input": "More", "previous_response_id": stored}); reply.Worker() != "a" {
		t.Errorf("a stored response was continued on %s", reply.Worker())
	}
	setAlias(r, "chat", map[string]float64{"old": 3, "new": 1})
	before := firstTurns(t, r, "chat")
	if share := strings.Count(before, "b"); share < 7 || share > 23 {
		t.Errorf("a quarter of the weight got %d of %d", share, len(before))
	}
	setAlias(r, "gone", map[string]float64{"old": 1})
	r.Call(http.MethodDelete, "/v1/aliases/gone", nil, nil)
	r.Close()

	r = rig.Serve(t, workers, "--state-dir", state)
	if after := firstTurns(t, r, "chat"); after != before {
		t.Errorf("the sides were %s, and are %s", before, after)
	}
	models := string(r.Do(http.MethodGet, r.URL+"/v1/models", nil).Body)
	if !strings.Contains(models, `"chat"`) || strings.Contains(models, `"gone"`) || listedAdapter(r, "tuned").GetCanary().GetPercent() != 12.5 {
		t.Errorf("the models are %s, and the adapter is %v", models, listedAdapter(r, "tuned"))
	}
	r.Call(http.MethodPost, "/v1/router/workers/a/drain", nil, nil)
	if got := firstTurns(t, r, "chat"); strings.Contains(got, "a") {
		t.Errorf("a target with no worker served: %s", got)
	}
}
