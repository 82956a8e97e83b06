package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	reflection "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

// warm sends a request straight to a worker, behind the router's back.
func warm(t *testing.T, router *rig.Router, w *sim.Server, endpoint openai.Endpoint, body rig.Body) rig.Reply {
	t.Helper()
	reply := router.Do(http.MethodPost, w.URL()+string(endpoint), body)
	if reply.Status != http.StatusOK {
		t.Fatalf("the worker answered %v", reply)
	}
	return reply
}

func completion(tokens []uint32) rig.Body {
	return rig.Body{"model": "demo", "prompt": tokens, "max_tokens": 1}
}

func TestEachTurnGoesToTheWorkerThatHoldsItsConversation(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 3, sim.Config{}))
	holders := map[string]bool{}
	for conversation := range 12 {
		var contents []string
		holder := ""
		for turn := range 4 {
			contents = append(contents, rig.Prose(100*conversation+turn, 60))
			body := rig.Chat("demo", contents...).With("stream", turn%2 == 1).With("max_tokens", 1)
			if turn%2 == 1 {
				body["stream_options"] = rig.Body{"include_usage": true}
			}
			if conversation%2 == 1 {
				body["cache_salt"] = "salt" + strconv.Itoa(conversation)
			}
			asked := router.Query(body.AsQuery())
			reply := router.Served(openai.Chat, body)
			if int(asked.PromptTokens) != reply.Usage.Prompt || reply.Predicted() != reply.Usage.Cached {
				t.Fatalf("predicted %d of %d tokens, and the worker says %+v", reply.Predicted(), asked.PromptTokens, reply.Usage)
			}
			if turn > 0 && (reply.Worker() != holder || reply.Usage.Cached == 0) {
				t.Fatalf("turn %d left %s for %s", turn, holder, reply.Worker())
			}
			holder, contents = reply.Worker(), append(contents, "An answer.")
		}
		holders[holder] = true
	}
	if len(holders) < 2 {
		t.Errorf("every conversation went to %v", holders)
	}
}

type scope struct{ model, salt string }

func (s scope) apply(body rig.Body) rig.Body {
	if body = body.With("model", s.model); s.salt != "" {
		body["cache_salt"] = s.salt
	}
	return body
}

type annotated struct {
	Nvext struct {
		TokenIDs []uint32 `json:"token_ids"`
		WorkerID struct {
			Prefill uint64 `json:"prefill_worker_id"`
			Decode  uint64 `json:"decode_worker_id"`
		} `json:"worker_id"`
	}
}

func TestEachScopeMatchesOnlyItsOwnBlocksThroughEveryDoor(t *testing.T) {
	t.Parallel()
	// The salts are the adapters' names, which is the easiest pair to confuse.
	var scopes []scope
	for _, model := range []string{"demo", "l1", "l2"} {
		for _, salt := range []string{"", "l1", "l2"} {
			scopes = append(scopes, scope{model, salt})
		}
	}
	workers := rig.Workers(t, len(scopes), sim.Config{Adapters: []string{"l1", "l2"}})
	router := rig.Serve(t, workers)
	grpc, tokens := pb.NewRouterClient(router.Dial()), rig.Tokens(1, 200)
	for i, s := range scopes {
		warm(t, router, workers[i], openai.Completions, s.apply(completion(tokens)))
		router.AwaitCached(s.apply(rig.Body{"token_ids": tokens}), rig.Name(i), 192)
	}
	for i, s := range scopes {
		holder := rig.Name(i)
		if cached := router.Cached(s.apply(rig.Body{"token_ids": tokens})); !maps.Equal(cached, map[string]int{holder: 192}) {
			t.Errorf("%v over REST: %v", s, cached)
		}

		answer, err := grpc.Query(t.Context(), &pb.QueryRequest{Model: s.model, CacheSalt: s.salt, TokenIds: tokens})
		if err != nil || answer.Worker.Id != holder || answer.CachedTokens != 192 || answer.EngineModel != s.model || answer.CacheSalt != s.salt ||
			len(answer.Candidates) != len(scopes) || slices.ContainsFunc(answer.Candidates[1:], func(c *pb.Candidate) bool { return c.CachedTokens > 0 }) {
			t.Fatalf("%v over gRPC: %v, %v", s, answer, err)
		}

		extension := rig.Body{"annotations": []string{"query_instance_id" + strings.Repeat(":", i%2)}, "cache_salt": s.salt}
		reply := router.Served(openai.Completions, completion(tokens).With("model", s.model).With("nvext", extension).With("stream", i%3 == 0))
		var got annotated
		first, _, _ := bytes.Cut(bytes.TrimPrefix(reply.Body, []byte("data: ")), []byte("\n"))
		if err := json.Unmarshal(first, &got); err != nil || !slices.Equal(got.Nvext.TokenIDs, tokens) || reply.Predicted() != 192 ||
			float64(got.Nvext.WorkerID.Decode) != answer.Worker.InstanceId || got.Nvext.WorkerID.Prefill != got.Nvext.WorkerID.Decode {
			t.Errorf("%v by annotation: %v, %v", s, reply, err)
		}
		if received := workers[i].Stats().Received; received != 1 {
			t.Errorf("%v: queries made the engine see %d requests", s, received-1)
		}

		if reply := router.Served(openai.Completions, s.apply(completion(tokens))); reply.Worker() != holder || reply.Predicted() != 192 || reply.Usage.Cached != 192 {
			t.Errorf("%v over HTTP: %s with %d predicted and %+v", s, reply.Worker(), reply.Predicted(), reply.Usage)
		}
	}
	if cached := router.Cached(rig.Body{"model": "l1", "cache_salt": "unseen", "token_ids": tokens}); len(cached) > 0 {
		t.Errorf("an unseen salt matches %v", cached)
	}
}

func TestTheSaltInNvextWinsAndReachesTheEngineAsCacheSalt(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, workers)
	router.Served(openai.Completions, `{"cache_salt":"loses","model":"demo","nvext":{"cache_salt":"wins"},"prompt":"x"}`)
	if got := string(workers[0].Requests()[0].Body); got != `{"cache_salt":"wins","model":"demo","prompt":"x"}` {
		t.Errorf("the worker got %s", got)
	}
}

func TestAStreamHasUsageOnlyIfTheClientAskedForIt(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, workers)
	body := rig.Chat("demo", "hi").With("stream", true)
	if reply := router.Served(openai.Chat, body); reply.Usage.HasPrompt || !bytes.HasSuffix(reply.Body, []byte(done)) {
		t.Errorf("the client got %s", reply.Body)
	}
	if got := workers[0].Requests()[0].Body; !bytes.Contains(got, []byte(`"include_usage":true`)) {
		t.Errorf("the worker was not asked for usage: %s", got)
	}
	if reply := router.Served(openai.Chat, body.With("stream_options", rig.Body{"include_usage": true})); !reply.Usage.HasCached {
		t.Errorf("the client got %s", reply.Body)
	}
}

// tokenizerWithBOS writes the built-in model with a post-processor that starts every text with a special token.
func tokenizerWithBOS(t *testing.T) string {
	dir := t.TempDir()
	path := filepath.Join(dir, "tokenizer.json")
	if err := prompt.WriteBuiltin(dir); err != nil {
		t.Fatal(err)
	}
	data, _ := os.ReadFile(path)
	var file map[string]json.RawMessage
	if err := json.Unmarshal(data, &file); err != nil {
		t.Fatal(err)
	}
	const bos = "<|endoftext|>"
	file["post_processor"] = fmt.Appendf(nil, `{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":%q,"type_id":0}},{"Sequence":{"id":"A","type_id":0}}],
		"pair":[],"special_tokens":{%[1]q:{"id":%[1]q,"ids":%v,"tokens":[%[1]q]}}}`, bos, prompt.Builtin().Tokenizer().Encode(nil, bos, false))
	if data, _ = json.Marshal(file); os.WriteFile(path, data, 0o600) != nil {
		t.Fatal("cannot write the tokenizer")
	}
	return dir
}

func TestACompletionIsScoredWithTheBOSThatTheEngineAdds(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{Tokenizer: tokenizerWithBOS(t)})
	router := rig.Serve(t, workers)
	tokenizer := prompt.Builtin().Tokenizer()
	text := tokenizer.Decode(tokenizer.Encode(nil, rig.Prose(1, 300), false)[:199])
	if usage := warm(t, router, workers[0], openai.Completions, rig.Body{"model": "demo", "prompt": text, "max_tokens": 1}).Usage; usage.Prompt != 200 {
		t.Fatalf("the engine counts %d tokens, want 199 and a BOS", usage.Prompt)
	}
	router.AwaitCached(rig.Body{"prompt": text}, "a", 12*16)
	if answer := router.Query(rig.Body{"prompt": text}); answer.PromptTokens != 200 || answer.Worker.Id != "a" {
		t.Errorf("the query answers %v", answer)
	}
}

func TestAToolConversationOverlapsAllItsEarlierTurns(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	router := rig.Serve(t, workers)
	conversation := func(city string, more ...rig.Body) rig.Body {
		call := rig.Body{"id": "c1", "type": "function", "function": rig.Body{"name": "weather", "arguments": `{"city":"` + city + `"}`}}
		return rig.Body{"model": "demo", "max_tokens": 1, "messages": append([]rig.Body{
			{"role": "system", "content": rig.Prose(1, 40)}, {"role": "user", "content": "The weather?"},
			{"role": "assistant", "content": nil, "tool_calls": []rig.Body{call}},
			{"role": "tool", "tool_call_id": "c1", "content": rig.Prose(2, 40)}, {"role": "user", "content": rig.Prose(3, 40)},
		}, more...)}
	}
	whole := warm(t, router, workers[1], openai.Chat, conversation("Oslo")).Usage.Prompt / 16 * 16
	more := []rig.Body{{"role": "assistant", "content": "Cold."}, {"role": "user", "content": "And tomorrow?"}}
	router.AwaitCached(conversation("Oslo", more...).AsQuery(), "b", whole)
	if cached := router.Cached(conversation("Lima", more...).AsQuery())["b"]; cached == 0 || cached > whole/2 {
		t.Errorf("another tool call overlaps %d of %d tokens", cached, whole)
	}
}

func TestWorkersWithDifferentBlockSizesShareAPool(t *testing.T) {
	t.Parallel()
	large, small := rig.Worker(t, sim.Config{Name: "large", BlockSize: 64}), rig.Worker(t, sim.Config{Name: "small"})
	// The URL alone is given, so the sizes, the events and the tokenizer are all found by asking.
	router := rig.Start(t, "--worker", large.URL()+",name=large", "--worker", small.URL()+",name=small")
	router.AwaitMode("large", worker.Exact)
	router.AwaitMode("small", worker.Exact)
	tokens := rig.Tokens(1, 250)
	warm(t, router, large, openai.Completions, completion(tokens))
	warm(t, router, small, openai.Completions, completion(tokens))
	router.AwaitCached(rig.Body{"token_ids": tokens}, "large", 192)
	router.AwaitCached(rig.Body{"token_ids": tokens}, "small", 240)
	// A prompt of whole blocks never has its last token cached.
	if cached := router.Cached(rig.Body{"token_ids": tokens[:128]}); !maps.Equal(cached, map[string]int{"large": 64, "small": 112}) {
		t.Errorf("128 tokens have %v cached", cached)
	}
}

func TestSeveralModelsAreServedAndListed(t *testing.T) {
	t.Parallel()
	config := filepath.Join(t.TempDir(), "kvrouter.yaml")
	if err := os.WriteFile(config, []byte("models:\n  - {name: org/big, aliases: [big], tokenizer: builtin}\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	router := rig.Serve(t, []*sim.Server{
		rig.Worker(t, sim.Config{Name: "a", Model: "org/big"}),
		rig.Worker(t, sim.Config{Name: "b", Model: "small"}),
		rig.Worker(t, sim.Config{Name: "c", Model: "small", Adapters: []string{"tuned"}}),
	}, "--config", config)
	for model, workers := range map[string]string{"org/big": "a", "big": "a", "small": "bc", "tuned": "c"} {
		for seed := range 4 {
			reply := router.Served(openai.Chat, rig.Chat(model, rig.Prose(seed, 30)))
			if name, _ := openai.String(openai.Member(reply.Body, "model")); !strings.Contains(workers, reply.Worker()) || name != model {
				t.Errorf("%s was answered by %s as %s", model, reply.Worker(), name)
			}
		}
	}
	var list struct{ Data []struct{ ID, Parent string } }
	if err := json.Unmarshal(router.Do(http.MethodGet, router.URL+"/v1/models", nil).Body, &list); err != nil || fmt.Sprint(list.Data) != "[{org/big } {small } {big } {tuned small}]" {
		t.Errorf("the list is %v: %v", list.Data, err)
	}
	if one := router.Do(http.MethodGet, router.URL+"/v1/models/org/big", nil); !bytes.HasPrefix(one.Body, []byte(`{"id":"org/big"`)) {
		t.Errorf("one model is %v", one)
	}
	if reply := router.Post(openai.Chat, rig.Chat("", "hi")); reply.Status != http.StatusBadRequest {
		t.Errorf("a request with no model is answered %v", reply)
	}
}

func TestAPinOverridesTheCache(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 2, sim.Config{}))
	body := completion(rig.Tokens(1, 500))
	router.Served(openai.Completions, body, "X-Kvrouter-Worker", "a")
	byInstance := router.Served(openai.Completions, body.With("nvext", rig.Body{"backend_instance_id": router.State("b").InstanceID}))
	if byInstance.Worker() != "b" || byInstance.Predicted() != 0 {
		t.Errorf("it went to %s, with %d tokens predicted", byInstance.Worker(), byInstance.Predicted())
	}
	if only := router.Query(rig.Body{"token_ids": rig.Tokens(2, 9), "worker_ids": []string{"b", "gone"}}); len(only.Candidates) != 1 || only.Worker.Id != "b" {
		t.Errorf("a query among b alone answers %v", only)
	}
}

func TestAPromptGoesOnlyWhereItFits(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, []*sim.Server{rig.Worker(t, sim.Config{Name: "short", ContextLength: 300}), rig.Worker(t, sim.Config{Name: "long", ContextLength: 600})})
	router.Served(openai.Completions, completion(rig.Tokens(1, 290)), "X-Kvrouter-Worker", "short")
	if reply := router.Served(openai.Completions, completion(rig.Tokens(1, 400))); reply.Worker() != "long" {
		t.Errorf("it went to %s", reply.Worker())
	}
	if reply := router.Post(openai.Completions, completion(rig.Tokens(1, 700))); reply.Status != http.StatusBadRequest || reply.Worker() == "" {
		t.Errorf("a prompt that fits nowhere must get an engine's own refusal, and got %v", reply)
	}
}

func TestAReservationIsBookedUntilItIsReleased(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	cost := func() float64 { return router.Query(rig.Body{"token_ids": rig.Tokens(2, 100)}).Candidates[0].Cost }
	idle := cost()
	var booked pb.ReserveResponse
	router.Call(http.MethodPost, "/v1/router/reservations", rig.Body{"token_ids": rig.Tokens(1, 4000)}, &booked)
	prefilling, path := cost(), "/v1/router/reservations/"+booked.ReservationId
	router.Call(http.MethodPost, path+"/prefill-done", nil, nil)
	if decoding := cost(); !(idle < decoding && decoding < prefilling) || router.State("a").OwnRequests != 1 {
		t.Errorf("costs are %v idle, %v prefilling and %v decoding", idle, prefilling, decoding)
	}
	var renewed pb.RenewResponse
	if router.Call(http.MethodPost, path+"/renew", nil, &renewed); !renewed.ExpiresAt.AsTime().After(booked.ExpiresAt.AsTime()) {
		t.Errorf("renewing moved the expiry from %v to %v", booked.ExpiresAt, renewed.ExpiresAt)
	}
	router.Call(http.MethodDelete, path, nil, nil)
	router.Call(http.MethodDelete, path, nil, nil)
	if late := router.Do(http.MethodPost, router.AdminURL+path+"/renew", nil); late.Status != http.StatusNotFound || cost() != idle {
		t.Errorf("after its release, a renewal is answered %v and the cost is %v", late, cost())
	}
}

func TestRESTHasSnakeCaseZeroValuesAndNumbers(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	instance := strconv.FormatUint(router.State("a").InstanceID, 10)
	for path, wanted := range map[string][]string{
		"/v1/router/query":   {`"instance_id":` + instance + `,`, `"dp_rank":0`, `"prompt_tokens":3`, `"cached_tokens":0`, `"engine_model":"demo"`, `"cache_salt":""`},
		"/v1/router/workers": {`"instance_id":` + instance + `,`, `"healthy":true`, `"draining":false`, `"mode":"exact"`, `"cached_blocks":0`, `"active_requests":0`, `"problems":[]`},
	} {
		reply := router.Do(http.MethodGet, router.AdminURL+path, nil)
		if strings.HasSuffix(path, "query") {
			reply = router.Do(http.MethodPost, router.AdminURL+path, `{"model":"demo","token_ids":[1,2,3]}`)
		}
		for _, want := range wanted {
			if !strings.Contains(strings.ReplaceAll(string(reply.Body), " ", ""), want) {
				t.Errorf("%s lacks %s: %s", path, want, reply.Body)
			}
		}
	}
}

func TestGRPCHasHealthReflectionAndStatusCodes(t *testing.T) {
	t.Parallel()
	conn := rig.Serve(t, rig.Workers(t, 1, sim.Config{})).Dial()
	rig.Eventually(t, "the health service says serving", func() bool {
		health, _ := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: "kvrouter.v1.Router"})
		return health.GetStatus() == grpc_health_v1.HealthCheckResponse_SERVING
	})
	stream, err := reflection.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_ = stream.Send(&reflection.ServerReflectionRequest{MessageRequest: &reflection.ServerReflectionRequest_ListServices{}})
	if services, err := stream.Recv(); !strings.Contains(services.String(), "kvrouter.v1.Router") {
		t.Errorf("reflection lists %v: %v", services, err)
	}
	for want, query := range map[codes.Code]*pb.QueryRequest{
		codes.NotFound: {Model: "other", Prompt: "x"}, codes.InvalidArgument: {Prompt: "x", TokenIds: []uint32{1}},
	} {
		if _, err := pb.NewRouterClient(conn).Query(t.Context(), query); status.Code(err) != want {
			t.Errorf("%v is answered %v, want %v", query, err, want)
		}
	}
}

func TestASidecarRegistersItsWorkerAndNoPromptOrSaltLeavesTheRouter(t *testing.T) {
	t.Parallel()
	bus := rig.StartNATS(t, server.Options{})
	listener, err := nats.Connect(bus.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	traffic := make(chan *nats.Msg, 1<<14)
	if _, err := listener.ChanSubscribe(">", traffic); err != nil || listener.Flush() != nil {
		t.Fatal(err)
	}
	const id, salt, secret = "a b.*.>", "saltiest", "confidential"
	w := rig.Worker(t, sim.Config{})
	router := rig.Start(t, "--nats", bus.URL, "--log-level", "debug")
	agent := rig.Agent(t, "--nats", bus.URL, "--worker", w.URL()+",name="+id)
	router.AwaitMode(id, worker.Exact)
	router.AwaitReady()

	body := rig.Chat("demo", strings.Repeat(secret+" ", 40)).With("cache_salt", salt).With("max_tokens", 1)
	router.AwaitCached(body.AsQuery(), id, (warm(t, router, w, openai.Chat, body).Usage.Prompt-1)/16*16)
	router.Served(openai.Chat, body)
	router.Post(openai.Chat, body.With("model", secret))
	seen := router.Metrics() + rig.Text(router.Logs.All())
	agent.Close()
	router.AwaitWorkers(0)
	for len(traffic) > 0 {
		message := <-traffic
		seen += message.Subject + string(message.Data)
	}
	if strings.Contains(seen, salt) || strings.Contains(seen, secret) || !strings.Contains(seen, w.URL()) {
		t.Error("the metrics, the log or NATS hold a prompt or a salt, or nothing was heard")
	}
}
