package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func requireRefusal(t *testing.T, reply rig.Reply, status int, cause string) {
	t.Helper()
	var body struct {
		Error struct{ Message, Type string }
	}
	if json.Unmarshal(reply.Body, &body) != nil || reply.Status != status || body.Error.Type == "" ||
		!strings.Contains(body.Error.Message, cause) || reply.Header.Get("X-Request-Id") == "" {
		t.Errorf("got %v, want a %d that says %q", reply, status, cause)
	}
}

func TestBadInputIsRefusedWithItsCause(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, workers, "--max-body-bytes", "64KiB")
	good, huge := rig.Chat("demo", "hi"), rig.Chat("demo", strings.Repeat("x", 65<<10))
	requireRefusal(t, router.Post(openai.Chat, `{"model":`), 400, "not valid JSON")
	requireRefusal(t, router.Post(openai.Chat, good.With("lora_path", "x")), 400, "lora_path is not accepted")
	requireRefusal(t, router.Post(openai.Chat, good, "X-Kvrouter-Priority", "high"), 400, "x-kvrouter-priority")
	requireRefusal(t, router.Post(openai.Chat, good.With("model", "other")), 404, `"other" does not exist`)
	requireRefusal(t, router.Post(openai.Chat, good, "X-Kvrouter-Worker", "z"), 404, `no worker "z"`)
	requireRefusal(t, router.Do(http.MethodGet, router.URL+string(openai.Chat), nil), 405, "takes POST")
	requireRefusal(t, router.Post(openai.Chat, huge), 413, "limit of 65536 bytes")
	requireRefusal(t, router.Post(openai.Chat, good, "Content-Encoding", "br"), 415, "compressed")
	for _, path := range []string{"/v1/load_lora_adapter", "/reset_prefix_cache", "/metrics", "/v1/chat/completions/render", "/v1/responses/../../metrics"} {
		requireRefusal(t, router.Do(http.MethodPost, router.URL+path, "{}"), 404, "there is no route")
	}
	// A body of unknown length is measured as it comes.
	for size, want := range map[int]int{40 << 10: 200, 65 << 10: 413} {
		body, _ := json.Marshal(rig.Chat("demo", strings.Repeat("word ", size/5)))
		response, err := router.HTTP.Post(router.URL+string(openai.Chat), "application/json", io.MultiReader(strings.NewReader(string(body))))
		if err != nil || response.StatusCode != want {
			t.Fatalf("a chunked body of %d bytes is answered %v: %v", size, response, err)
		}
		response.Body.Close()
	}
	if received := workers[0].Stats().Received; received != 1 || !router.IsIdle() {
		t.Errorf("the worker got %d requests, or something is booked", received)
	}

	for body, want := range map[string]string{
		`{"model":"demo"}`:                       "exactly one of token_ids, prompt and request_json",
		`{"prompt":"x","cache_slat":"s"}`:        "cache_slat",
		`{"request_json":"{\"model\":\"demo\""}`: "request_json: the request body is not valid JSON",
		`{"token_ids":[-1]}`:                     "-1",
	} {
		if reply := router.Do(http.MethodPost, router.AdminURL+"/v1/router/query", body); reply.Status != 400 || !strings.Contains(string(reply.Body), want) {
			t.Errorf("%s is answered %v, want a 400 that says %q", body, reply, want)
		}
	}

	workers[0].Kill()
	requireRefusal(t, router.Post(openai.Chat, good), 503, "")
	requireRefusal(t, router.Post(openai.Chat, good), 503, "1 down")
	if err := workers[0].Restart(); err != nil {
		t.Fatal(err)
	}
	rig.Eventually(t, "the worker serves again", func() bool { return router.Post(openai.Chat, good).Status == http.StatusOK })
}

func TestARouterWithNoWorkersSaysSo(t *testing.T) {
	t.Parallel()
	router := rig.Start(t)
	router.AwaitReady()
	requireRefusal(t, router.Post(openai.Chat, hello), 503, "no worker has joined")
}

func TestAnUnreadRegistryIsNotTakenForAnEmptyOne(t *testing.T) {
	t.Parallel()
	bus := rig.StartNATS(t, server.Options{})
	bus.Stop()
	router := rig.Start(t, "--nats", bus.URL, "--ready-timeout", "1ms", "--worker", rig.Worker(t, sim.Config{}).Spec())
	router.AwaitWorkers(1)
	requireRefusal(t, router.Post(openai.Chat, rig.Chat("an-adapter", "hi")), 503, "registry cannot be read")
}

func TestUnknownModelNamesAddNoSeries(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	// Sockets would take most of this test's time, and have no part in it.
	ask := func(i int) {
		recorder := httptest.NewRecorder()
		router.Frontend.ServeHTTP(recorder, httptest.NewRequest(http.MethodPost, string(openai.Completions), strings.NewReader(fmt.Sprintf(`{"model":"name-%d"}`, i))))
		if recorder.Code != http.StatusNotFound {
			t.Fatalf("name %d is answered %d", i, recorder.Code)
		}
	}
	ask(0)
	before := strings.Count(router.Metrics(), "\nkvrouter_")
	for i := range 50_000 {
		ask(1 + i)
	}
	metrics := router.Metrics()
	if after := strings.Count(metrics, "\nkvrouter_"); after != before || !strings.Contains(metrics, `kvrouter_errors_total{code="model_not_found"} 50001`) {
		t.Errorf("%d series became %d:\n%s", before, after, metrics)
	}
}
