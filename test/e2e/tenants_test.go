package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/frontend"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestAnEnginesOwnPriorityIsDroppedWithoutThePermission(t *testing.T) {
	t.Parallel()
	engine := startMock(t, "a", answerOK)
	r := serveMocks(t, []*mock{engine}, "--tenants", keyFile(t, `tenants:
- {name: plain, keys: [<plain>]}
- {name: trusted, keys: [<trusted>], permissions: [set-priority]}`))
	for _, priority := range []any{-1, 0, 1, "-1", 0.5} {
		r.Served(openai.Chat, hello.With("priority", priority), bearer("plain")...)
	}
	r.Served(openai.Completions, `{"model":"m","priority":-9,"prompt":"hi","priority":0}`,
		bearer("plain", "x-vllm-priority", "-1", "x-override-priority", "1")...)
	if got := fmt.Sprint(engine.received(), engine.lastHeader()); strings.Contains(strings.ToLower(got), "priority") {
		t.Errorf("without the permission the engine got %s", got)
	}
	r.Served(openai.Chat, hello.With("priority", -1), bearer("trusted", "x-vllm-priority", "-1")...)
	if got := engine.received(); !strings.Contains(got[len(got)-1], `"priority":-1`) || engine.lastHeader().Get("x-vllm-priority") != "-1" {
		t.Errorf("with the permission the engine got %q and %v", got, engine.lastHeader())
	}
}

func TestAnAdaptersParentIsShownOnlyToTenantsThatMayUseIt(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{Adapters: []string{"sql"}}), "--tenants", keyFile(t, `tenants:
- {name: narrow, keys: [<narrow>], models: [sql]}
- {name: wide, keys: [<wide>]}`))
	for key, want := range map[string]string{"narrow": `"parent":null`, "wide": `"parent":"demo"`} {
		for _, path := range []string{"/v1/models", "/v1/models/sql"} {
			got := string(r.Do(http.MethodGet, r.URL+path, nil, bearer(key)...).Body)
			if !strings.Contains(got, want) || strings.Contains(got, "demo") != (key == "wide") {
				t.Errorf("%s shows %s %s", path, key, got)
			}
		}
	}
}

func TestClientsNeverSeeAnEngineSideName(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--tenants", keyFile(t, `tenants: [{name: a, keys: [<a>], models: [team/*]}]`))
	own := addAdapter(r, "team/sql", adapterFolder(t, "w")).EngineName
	foreign := addAdapter(r, "secret", adapterFolder(t, "x")).EngineName
	complaint := `{"error":{"message":"no ` + own + `.\n` + foreign + ` is loaded"}}`
	const publicComplaint = `{"error":{"message":"no team/sql.\n(another adapter) is loaded"}}`
	// What a model writes is left alone, even if it is such a name.
	stored := func(model string) string {
		return `{"id":"resp_1","model":"` + model + `","error":null,"output":"` + own + `"}`
	}
	event := func(data string) string { return "data: " + data + "\n\n" }
	completed := func(model string) string {
		return event(`{"type":"response.completed","response":` + stored(model) + "}")
	}

	for _, c := range []struct {
		method, path string
		status       int
		said, want   string
	}{
		{"POST", "/v1/completions", 400, complaint, publicComplaint},
		{"POST", "/v1/completions", 404, complaint, publicComplaint},
		{"POST", "/v1/completions", 500, own + " failed", "team/sql failed"},
		{"POST", "/v1/completions", 200, event(complaint) + done, event(publicComplaint) + done},
		{"POST", "/v1/responses", 200, stored(own), stored("team/sql")},
		{"GET", "/v1/responses/resp_1", 200, stored(own), stored("team/sql")},
		{"GET", "/v1/responses/resp_1?stream=true", 200, completed(own), completed("team/sql")},
		{"POST", "/v1/responses/resp_1/cancel", 400, complaint, publicComplaint},
	} {
		config := r.Frontend.Config
		config.Workers = transportFunc(func(*http.Request) (*http.Response, error) {
			header := http.Header{}
			if strings.HasPrefix(c.said, "data:") {
				header.Set("Content-Type", "text/event-stream")
			}
			return &http.Response{StatusCode: c.status, Header: header, Body: io.NopCloser(strings.NewReader(c.said))}, nil
		})
		config.Fresh = config.Workers
		request := httptest.NewRequest(c.method, c.path, strings.NewReader(`{"model":"team/sql","prompt":"hi","input":"hi"}`))
		request.Header.Set("Authorization", "Bearer a")
		got := httptest.NewRecorder()
		if frontend.New(config).ServeHTTP(got, request); got.Code != c.status || got.Body.String() != c.want {
			t.Errorf("%s %s: got %d %q, want %d %q", c.method, c.path, got.Code, got.Body, c.status, c.want)
		}
	}
}

func TestAFailedLoadIsReportedUnderThePublicName(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	mux := http.NewServeMux()
	mux.Handle("/", httputil.NewSingleHostReverseProxy(orPanic(url.Parse(workers[1].URL()))))
	mux.HandleFunc("/v1/load_lora_adapter", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		name, _ := openai.String(openai.Member(body, "lora_name"))
		w.WriteHeader(http.StatusInternalServerError)
		fmt.Fprintf(w, `{"error":{"message":"no room for %s"}}`, name)
	})
	failing := httptest.NewServer(mux)
	t.Cleanup(failing.Close)
	r := rig.Start(t, "--worker", workers[0].Spec(), "--worker", failing.URL+",name=b")
	r.AwaitReady()
	r.AwaitWorkers(2)
	r.Call(http.MethodPost, "/v1/router/workers/b/drain", nil, nil)
	addAdapter(r, "team/sql", adapterFolder(t, "w"))
	wantAdapterRefusal(t, r.Post(openai.Completions, adapterPrompt("team/sql"), "x-kvrouter-worker", "b"), http.StatusBadGateway, `no room for team/sql"`)
}

func TestATenantsLimitIsNoErrorOfASide(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--tenants", keyFile(t, "tenants: [{name: a, keys: [<a>], tokens_per_minute: 100}]"))
	setAlias(r, "chat", map[string]float64{"demo": 1})
	refused := r.Post(openai.Chat, rig.Chat("chat", rig.Prose(1, 200)), bearer("a")...)
	requireRefusal(t, refused, http.StatusTooManyRequests, "waiting will not help")
	if sides := explanationOf(r, refused).Sides; len(sides) > 0 {
		t.Errorf("it counts against %v", sides)
	}
}

func TestAStoredResponseNamesNoTargetThatItsTenantMayNotUse(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{Adapters: []string{"preloaded"}}), "--tenants", keyFile(t, "tenants: [{name: a, keys: [<a>], models: [chat]}]"))
	addAdapter(r, "secret", adapterFolder(t, "1"))
	for target, want := range map[string]string{"demo": `"(another model)"`, "preloaded": `"(another model)"`, "secret": `"(another adapter)"`} {
		setAlias(r, "chat", map[string]float64{target: 1})
		made := r.Served(openai.Responses, rig.Body{"model": "chat", "input": "hi", "store": true}, bearer("a")...)
		read := r.Do(http.MethodGet, r.URL+"/v1/responses/"+responseID(made), nil, bearer("a")...)
		if got := string(openai.Member(read.Body, "model")); got != want || strings.Contains(string(read.Body), target) {
			t.Errorf("a response of %s is read as %v", target, read)
		}
	}
}
