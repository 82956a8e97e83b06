package gateway

import (
	"bufio"
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestMain(m *testing.M) {
	os.Setenv("HF_HUB_OFFLINE", "1")
	_ = flag.Set("test.parallel", "8") // these tests mostly wait
	os.Exit(m.Run())
}

func serve(t *testing.T, count int, flags ...string) (*rig.Router, []*sim.Server) {
	workers := rig.Workers(t, count, sim.Config{})
	return rig.Serve(t, workers, append(flags, "--ext-proc", rig.AnyPort)...), workers
}

// completion has 200 tokens, of which a worker that has seen them reuses 192.
func completion(seed int) rig.Body {
	return rig.Body{"model": "demo", "prompt": rig.Tokens(seed, 200), "max_tokens": 8}
}

func endpointOf(w *sim.Server) string { return strings.TrimPrefix(w.URL(), "http://") }

func lastRequest(w *sim.Server) sim.Request {
	requests := w.Requests()
	return requests[len(requests)-1]
}

func wantRefusal(t *testing.T, reply rig.Reply, status int, cause string) {
	t.Helper()
	if reply.Status != status || !strings.Contains(string(reply.Body), cause) || reply.Header.Get("Content-Type") != "application/json" {
		t.Errorf("got %v, want %d with %q", reply, status, cause)
	}
}

func writeFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func explain(r *rig.Router, id string) string {
	return string(r.Do(http.MethodGet, r.AdminURL+"/v1/router/requests/"+id, nil).Body)
}

func TestRequestsFollowTheirCacheThroughEachKindOfGateway(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 2)
	for seed, kind := range []envoy{{}, {trailers: true}, {older: true}} {
		gateway, body, holder := kind.before(t, r), completion(seed), seed%2
		r.Served(openai.Completions, body, "x-kvrouter-worker", rig.Name(holder))
		for _, streamed := range []bool{false, true} {
			// A client cannot name the destination.
			reply := gateway.Served(openai.Completions, body.With("stream", streamed), destinationKey, endpointOf(workers[1-holder]))
			if got := lastRequest(workers[holder]).Header.Get(destinationKey); got != endpointOf(workers[holder]) || reply.Predicted() != 192 {
				t.Errorf("%+v: it was sent to %q, with %d tokens predicted", kind, got, reply.Predicted())
			}
			// The router asks a stream for usage, and takes it out again.
			if reply.Usage.HasPrompt == streamed || strings.HasSuffix(string(reply.Body), "data: [DONE]\n\n") != streamed {
				t.Errorf("%+v: the answer is %s", kind, reply.Body)
			}
			var explained pb.ExplainRequestResponse
			r.Call(http.MethodGet, "/v1/router/requests/"+reply.Header.Get("X-Request-Id"), nil, &explained)
			if explained.WorkerId != rig.Name(holder) || explained.GetDeliveredTokens() != 192 {
				t.Errorf("%+v: explain says %v", kind, &explained)
			}
		}
	}
}

func TestALargeBodyArrivesWholeAndATooLargeOneIsRefused(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 1, "--max-body-bytes", "4MiB")
	gateway, padding := envoy{}.before(t, r), strings.Repeat("0123456789", 300_000)
	gateway.Served(openai.Completions, completion(1).With("user", padding))
	if !strings.Contains(string(lastRequest(workers[0]).Body), padding) {
		t.Error("the worker got another body")
	}
	wantRefusal(t, gateway.Post(openai.Completions, completion(1).With("user", padding+padding)), 413, "body_too_large")
	rig.Eventually(t, "the budget is free", func() bool { return r.Frontend.BytesInFlight() == 0 })
}

func TestTenantsKeysSaltsLimitsAndAdaptersApply(t *testing.T) {
	t.Parallel()
	tenants := "version: 1\ntenants:\n"
	for name, rest := range map[string]string{"one": "", "two": ", requests_per_minute: 1"} {
		tenants += fmt.Sprintf("  - {name: %s, keys: [\"sha256:%x\"]%s}\n", name, sha256.Sum256([]byte("key-"+name)), rest)
	}
	w := rig.Worker(t, sim.Config{APIKey: "the-workers-own-key"})
	r := rig.Serve(t, []*sim.Server{w}, "--ext-proc", rig.AnyPort,
		"--tenants", writeFile(t, tenants), "--worker-key-file", writeFile(t, "the-workers-own-key"))
	gateway, body := envoy{}.before(t, r), completion(1)
	one, two := []string{"x-api-key", "key-one"}, []string{"Authorization", "Bearer key-two"}

	wantRefusal(t, gateway.Post(openai.Completions, body), 401, "key")
	wantRefusal(t, gateway.Post(openai.Completions, body, append(one, "x-worker-instance-id", "1")...), 403, "pin")
	r.Served(openai.Completions, body, one...)
	if reply := gateway.Served(openai.Completions, body, one...); reply.Usage.Cached != 192 || lastRequest(w).Header.Get("X-Api-Key") != "" {
		t.Errorf("a tenant reused %d tokens from the other door, and the worker got %v", reply.Usage.Cached, lastRequest(w).Header)
	}
	reply := gateway.Served(openai.Completions, body, two...)
	if reply.Usage.Cached != 0 || reply.Header.Get("X-Ratelimit-Limit-Requests") != "1" {
		t.Errorf("another tenant reused %d tokens, with the headers %v", reply.Usage.Cached, reply.Header)
	}
	if reply = gateway.Post(openai.Completions, body, two...); reply.Status != 429 || reply.Header.Get("Retry-After") == "" {
		t.Errorf("past its limit it got %v, with %v", reply, reply.Header)
	}

	var added pb.AddLoraResponse
	folder := loratest.Write(t, t.TempDir(), loratest.Files(sim.DefaultModel, "weights"))
	r.Call(http.MethodPost, "/v1/loras", rig.Body{"lora_name": "team/sql", "source": rig.Body{"uri": folder}}, &added)
	for _, streamed := range []bool{false, true} {
		answer := string(gateway.Served(openai.Completions, body.With("model", "team/sql").With("stream", streamed), one...).Body)
		name := added.Lora.EngineName
		if !strings.Contains(string(lastRequest(w).Body), name) || strings.Contains(answer, name) || !strings.Contains(answer, `"team/sql"`) {
			t.Errorf("the worker got %.80s, and the client %s", lastRequest(w).Body, answer)
		}
	}
}

func TestATenantsRulesHoldForTheGatewaysAttemptAndForTheRetry(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{APIKey: "own"})
	tenants := writeFile(t, "version: 1\ntenants: [{name: one, requests_per_minute: 1, max_concurrency: 1}]")
	r := rig.Serve(t, workers, "--ext-proc", rig.AnyPort, "--tenants", tenants, "--tenant-header", "x-tenant", "--worker-key-file", writeFile(t, "own"))
	for _, w := range workers {
		if err := w.SetFaults(sim.Faults{Status: http.StatusInternalServerError}); err != nil {
			t.Fatal(err)
		}
	}
	dropped := []string{"X-Tenant", "Cookie", "X-Data-Parallel-Rank", "X-Vllm-Priority", "X-Override-Rid", "X-Kvrouter-Cached-Tokens"}
	headers := []string{"X-Session-Id", "mine", "Authorization", "Bearer the-clients"}
	for _, name := range dropped {
		headers = append(headers, name, "one")
	}
	reply := envoy{}.before(t, r).Post(openai.Completions, completion(1).With("cache_salt", "mine").With("priority", -1), headers...)
	if reply.Status != http.StatusInternalServerError || reply.Predicted() != -1 {
		t.Errorf("the client got %v, with %v", reply, reply.Header)
	}
	salts := map[string]bool{}
	for _, w := range workers {
		sent := lastRequest(w)
		salts[string(openai.Member(sent.Body, "cache_salt"))] = true
		kept := slices.ContainsFunc(dropped, func(name string) bool { return sent.Header.Get(name) != "" })
		if kept || sent.Header.Get("X-Session-Id") == "mine" || sent.Header.Get("Authorization") != "Bearer own" || openai.Member(sent.Body, "priority") != nil {
			t.Errorf("a worker got %s, with %v", sent.Body, sent.Header)
		}
	}
	if len(salts) != 1 || salts[`"mine"`] || salts[""] {
		t.Errorf("the attempts had the salts %v", salts)
	}
}

func TestTheRoutersOwnAnswersAndClosedRoutesReachNoWorker(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 1)
	gateway, before := envoy{}.before(t, r), len(workers[0].Requests())
	for _, path := range []string{"/v1/load_lora_adapter", "/reset_prefix_cache", "/v1/completions/../load_lora_adapter", "//v1/completions"} {
		wantRefusal(t, gateway.Do(http.MethodPost, gateway.URL+path, completion(1)), 404, "unknown_route")
	}
	wantRefusal(t, gateway.Do(http.MethodGet, gateway.URL+"/metrics", nil), 404, "unknown_route")
	wantRefusal(t, gateway.Post(openai.Completions, "{not js"), 400, "not valid JSON")
	wantRefusal(t, envoy{buffered: true}.before(t, r).Post(openai.Completions, completion(1)), 500, "FULL_DUPLEX_STREAMED")
	if reply := gateway.Do(http.MethodGet, gateway.URL+"/v1/models", nil); !strings.Contains(string(reply.Body), `"owned_by":"kvrouter"`) {
		t.Errorf("the models are %v", reply)
	}
	query := gateway.Served(openai.Completions, completion(1).With("nvext", rig.Body{"annotations": []string{"query_instance_id"}}))
	if query.Worker() != "a" || len(workers[0].Requests()) != before {
		t.Errorf("the query named %q, and the worker has had %v", query.Worker(), workers[0].Requests())
	}

	gateway.Do(http.MethodPost, gateway.URL+"/v1/%63ompletions", completion(1))
	if path := lastRequest(workers[0]).Path; path != "/v1/completions" {
		t.Errorf("the worker was asked for %s", path)
	}
}

func TestAStoredResponseIsReadFromItsWorker(t *testing.T) {
	t.Parallel()
	r, _ := serve(t, 2)
	gateway := envoy{}.before(t, r)
	made := gateway.Served(openai.Responses, rig.Body{"model": "demo", "input": "hi", "store": true}, "x-kvrouter-worker", "b")
	id, _ := openai.String(openai.Member(made.Body, "id"))
	if read := gateway.Do(http.MethodGet, gateway.URL+"/v1/responses/"+id, nil); read.Status != 200 || read.Worker() != "b" {
		t.Errorf("%s answered %v", read.Worker(), read)
	}
}

func TestOnlyTheSubsetIsPicked(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 3)
	a, b := endpointOf(workers[0]), endpointOf(workers[1])
	for seed, c := range []struct {
		subset any
		want   string
	}{{[]any{b, "127.0.0.2:1"}, "b"}, {"127.0.0.2:1, " + a, "a"}, {[]any{"127.0.0.1"}, "c"}} {
		r.Served(openai.Completions, completion(seed), "x-kvrouter-worker", "c")
		if reply := (envoy{subset: c.subset}).before(t, r).Served(openai.Completions, completion(seed)); reply.Worker() != c.want {
			t.Errorf("of %v it picked %s", c.subset, reply.Worker())
		}
	}
	for _, unusable := range []any{[]any{}, "", []any{"127.0.0.2:1", "nonsense"}, 7} {
		wantRefusal(t, envoy{subset: unusable}.before(t, r).Post(openai.Completions, completion(1)), 503, "subset")
	}
	wantRefusal(t, envoy{subset: a}.before(t, r).Post(openai.Completions, completion(1), "x-kvrouter-worker", "b"), 503, "subset")
}

func TestTheGatewayCarriesOnlyTheDecodeLegOfASplit(t *testing.T) {
	t.Parallel()
	for _, engine := range []string{sim.VLLM, sim.SGLang} {
		prefill := rig.Worker(t, sim.Config{Name: "p", Engine: engine, Role: worker.Prefill})
		decode := rig.Worker(t, sim.Config{Name: "d", Engine: engine, Role: worker.Decode})
		r := rig.Serve(t, []*sim.Server{prefill, decode}, "--ext-proc", rig.AnyPort, "--tokenizer", "builtin", "--split", "always")
		reply := envoy{subset: endpointOf(decode)}.before(t, r).Served(openai.Completions, completion(1).With("stream", true))
		if reply.Worker() != "d" || decode.Stats().Transfers != 1 || lastRequest(decode).Header.Get(destinationKey) == "" {
			t.Errorf("%s: %s answered after %d transfers", engine, reply.Worker(), decode.Stats().Transfers)
		}
	}
}

// openStream returns a stream whose first event has come.
func openStream(ctx context.Context, t *testing.T, gateway rig.Client, body rig.Body, headers ...string) (http.Header, io.Reader) {
	t.Helper()
	response, err := gateway.Open(ctx, http.MethodPost, gateway.URL+string(openai.Completions), body.With("stream", true), headers...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { response.Body.Close() })
	events := bufio.NewReader(response.Body)
	if line, err := events.ReadString('\n'); err != nil || !strings.HasPrefix(line, "data: {") {
		t.Fatalf("the stream begins with %q, %v", line, err)
	}
	return response.Header, events
}

func TestASplitThatTheGatewayDivertsLeavesNothingBooked(t *testing.T) {
	t.Parallel()
	prefill := rig.Worker(t, sim.Config{Name: "p", Role: worker.Prefill})
	picked, other := rig.Worker(t, sim.Config{Name: "d1", Role: worker.Decode}), rig.Worker(t, sim.Config{Name: "d2", Role: worker.Decode})
	r := rig.Serve(t, []*sim.Server{prefill, picked, other}, "--ext-proc", rig.AnyPort, "--tokenizer", "builtin", "--split", "always")
	reply := envoy{divertTo: endpointOf(other)}.before(t, r).Served(openai.Completions, completion(1), "x-kvrouter-worker", "d1")
	if reply.Worker() != "d2" || prefill.Stats().Received != 1 {
		t.Errorf("%s answered, after %d prefill legs", reply.Worker(), prefill.Stats().Received)
	}
	rig.Eventually(t, "nothing is booked", r.IsIdle)
}

func TestTheLoadFollowsTheServedEndpoint(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 2)
	r.Served(openai.Completions, completion(1), "x-kvrouter-worker", "a")
	release := workers[1].Hold(2)
	defer release()
	header, rest := openStream(t.Context(), t, envoy{divertTo: endpointOf(workers[1])}.before(t, r), completion(1))
	onA, onB := r.State("a").OwnRequests, r.State("b").OwnRequests
	if header.Get("X-Kvrouter-Worker") != "b" || header.Get("X-Kvrouter-Cached-Tokens") != "0" || onA != 0 || onB != 1 {
		t.Errorf("a has %d requests and b has %d, and the headers are %v", onA, onB, header)
	}
	release()
	if _, err := io.Copy(io.Discard, rest); err != nil {
		t.Error(err)
	}

	stranger := rig.Worker(t, sim.Config{})
	reply := envoy{divertTo: endpointOf(stranger)}.before(t, r).Served(openai.Completions, completion(1))
	if reply.Worker() != endpointOf(stranger) || reply.Predicted() != 0 || !strings.Contains(rig.Text(r.Logs.All()), "did not use the worker") {
		t.Errorf("an unknown server's answer names %s, with %d tokens predicted", reply.Worker(), reply.Predicted())
	}
}

func TestAWorkersErrorIsRetriedOnAnother(t *testing.T) {
	t.Parallel()
	for _, faults := range []sim.Faults{{Status: 500}, {ErrorEvent: true}, {Hang: true}} {
		t.Run(fmt.Sprint(faults.Status, faults.ErrorEvent, faults.Hang), func(t *testing.T) {
			t.Parallel()
			patience := map[bool]string{true: "3s", false: "1m"}[faults.Hang]
			r, workers := serve(t, 2, "--first-byte-timeout", patience)
			r.Served(openai.Completions, completion(1), "x-kvrouter-worker", "a")
			if err := workers[0].SetFaults(faults); err != nil {
				t.Fatal(err)
			}
			reply := envoy{}.before(t, r).Served(openai.Completions, completion(1).With("stream", true))
			whole := strings.HasSuffix(string(reply.Body), "[DONE]\n\n") && !strings.Contains(string(reply.Body), "error")
			if reply.Worker() != "b" || !whole || !strings.HasPrefix(reply.Header.Get("Content-Type"), "text/event-stream") {
				t.Errorf("%s answered %v, with %v", reply.Worker(), reply, reply.Header)
			}
		})
	}
}

func TestALostWorkerIsRetriedAndTheGatewaysOwnRefusalIsNot(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 2)
	for _, status := range []int{403, 429, 503} {
		reply := envoy{refuses: status}.before(t, r).Post(openai.Completions, completion(1))
		if reply.Status != status || string(reply.Body) != "the gateway's policy" || workers[0].Stats().Received+workers[1].Stats().Received > 0 {
			t.Errorf("the gateway's %d became %v", status, reply)
		}
	}

	r.Served(openai.Completions, completion(1), "x-kvrouter-worker", "a")
	defer workers[0].Hold(0)()
	gateway, answered := envoy{}.before(t, r), make(chan rig.Reply, 1)
	go func() {
		reply, _ := gateway.Try(t.Context(), http.MethodPost, gateway.URL+string(openai.Completions), completion(1))
		answered <- reply
	}()
	rig.Eventually(t, "a has the request", func() bool { return workers[0].Open() == 1 })
	workers[0].Kill()
	if reply := <-answered; reply.Status != 200 || reply.Worker() != "b" {
		t.Errorf("%s answered %v", reply.Worker(), reply)
	}
}

func TestAHangUpOrAResetReleasesTheRequestAndIsNoSuccess(t *testing.T) {
	t.Parallel()
	r, workers := serve(t, 1)
	gateway := envoy{}.before(t, r)
	defer workers[0].Hold(2)()
	ctx, hangUp := context.WithCancel(t.Context())
	openStream(ctx, t, gateway, completion(1), "x-request-id", "hung-up")
	hangUp()
	rig.Eventually(t, "the worker has dropped it", func() bool { return workers[0].Open() == 0 && r.IsIdle() })

	_, rest := openStream(t.Context(), t, gateway, completion(2), "x-request-id", "reset")
	workers[0].Kill()
	if _, err := io.Copy(io.Discard, rest); err == nil {
		t.Error("a broken stream ended as a whole one does")
	}
	for _, id := range []string{"hung-up", "reset"} {
		rig.Eventually(t, id+" is recorded as abandoned", func() bool { return strings.Contains(explain(r, id), `"abandoned"`) })
	}
	rig.Eventually(t, "the budget is free", func() bool { return r.Frontend.BytesInFlight() == 0 })
}

func TestARequestWaitsInTheQueueUntilItsClientLeaves(t *testing.T) {
	t.Parallel()
	// This worker takes minutes over a long prompt, so the requests behind one have to wait.
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{Speedup: 0.001}), "--ext-proc", rig.AnyPort, "--queue-length", "1")
	gateway := envoy{}.before(t, r)
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	refused := make(chan rig.Reply, 12)
	for seed := range cap(refused) {
		go func() {
			body := completion(seed).With("prompt", rig.Tokens(seed, 6000)).With("stream", true)
			reply, _ := gateway.Try(ctx, http.MethodPost, gateway.URL+string(openai.Completions), body)
			refused <- reply
		}()
	}
	wantRefusal(t, <-refused, 429, "queue_full")
	hangUp()
	rig.Eventually(t, "nothing is queued or booked", r.IsIdle)
}
