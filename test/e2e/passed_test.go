package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestAPassedRouteIsRelayedUnderTheTenantsRules(t *testing.T) {
	t.Parallel()
	next := make(chan struct{})
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/lines":
			w.Header().Set("Content-Type", "application/x-ndjson")
			fmt.Fprintln(w, `{"a":1, "b":2}`)
			_ = http.NewResponseController(w).Flush()
			<-next
			fmt.Fprintln(w, `{"last":true}`)
		case "/events":
			send(w, "data: {\"text\":\"no end marker\"}\n\n")
		default:
			fmt.Fprintf(w, `{"url":%q,"usage":{"prompt_tokens":500}}`, r.URL)
		}
	}, func(s *http.Server) {
		s.Handler.(*http.ServeMux).HandleFunc("GET /v1/voices", func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, r.ContentLength, r.TransferEncoding)
		})
	})
	r := serveMocks(t, []*mock{engine}, "--pass-route", "/v2/embed,/lines,/events,/v1/voices", "--tenants", keyFile(t, `tenants:
- {name: plain, keys: [<plain>]}
- {name: other, keys: [<other>], models: [x]}
- {name: small, keys: [<small>], tokens_per_minute: 100}`))
	body := rig.Body{"model": "m", "texts": []string{"one"}}
	if reply := r.Served("/v2/embed?v=1", body, bearer("small")...); !strings.Contains(string(reply.Body), `"/v2/embed?v=1"`) {
		t.Errorf("got %v", reply)
	}
	if sent := []byte(engine.received()[0]); openai.Member(sent, "cache_salt") == nil || string(openai.Member(sent, "texts")) != `["one"]` {
		t.Errorf("the engine got %s", sent)
	}
	rig.Eventually(t, "the engine's count is charged", func() bool { return r.Post("/v2/embed", body, bearer("small")...).Status == 429 })
	requireRefusal(t, r.Post("/v2/embed", body), 401, "key")
	requireRefusal(t, r.Post("/v2/embed", body, bearer("other")...), 404, "does not exist")
	requireRefusal(t, r.Do(http.MethodDelete, r.URL+"/v2/embed", nil, bearer("plain")...), 405, "GET or POST")
	if reply := postForm(r, "/v2/embed", []string{"model", "m"}, bearer("plain")...); reply.Status != 200 {
		t.Errorf("a form got %v", reply)
	}
	if reply := r.Do(http.MethodGet, r.URL+"/v1/voices?model=m", nil, bearer("plain")...); string(reply.Body) != "0 []" {
		t.Errorf("a GET got %v", reply)
	}
	if reply := r.Served("/events", body.With("stream", true), bearer("plain")...); strings.Count(string(reply.Body), "data:") != 1 {
		t.Errorf("the events are %v", reply)
	}
	response := orPanic(r.Open(t.Context(), http.MethodPost, r.URL+"/lines", body.With("stream", true), bearer("plain")...)) //nolint:bodyclose // below
	defer response.Body.Close()
	lines := bufio.NewReader(response.Body)
	first, _ := lines.ReadString('\n')
	close(next)
	if rest, err := io.ReadAll(lines); first+string(rest) != "{\"a\":1, \"b\":2}\n{\"last\":true}\n" || err != nil {
		t.Errorf("the lines are %q and %q, %v", first, rest, err)
	}
}

func TestNoSpellingOfAPathReachesAnAdminRoute(t *testing.T) {
	t.Parallel()
	engine := startMock(t, "a", answerOK)
	r := serveMocks(t, []*mock{engine}, "--pass-route", "/v2/embed")
	for _, path := range []string{
		"/sleep", "/SLEEP", "//sleep", "/%73leep", "/v2/embed/../../sleep", "/v2/embed/%2e%2e/%2e%2e/sleep", "/v2/embed%2F..%2F..%2Fsleep",
		"/v2/embed/", "/v2/embed;/sleep", "/v2/embed%3F/../sleep", "/v2/embed%00", "/score/../sleep", "/v1/responses/../load_lora_adapter",
	} {
		if reply := r.Post(openai.Endpoint(path), hello); reply.Status != http.StatusNotFound {
			t.Errorf("%s got %v", path, reply)
		}
	}
	if reached := engine.received(); len(reached) > 0 {
		t.Errorf("the engine got %v", reached)
	}
}

func TestARouteThatFewWorkersHaveIsFoundAndRemembered(t *testing.T) {
	t.Parallel()
	var mocks []*mock
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		mocks = append(mocks, startMock(t, name, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/speech":
				http.Error(w, `{"detail":"no such voice"}`, http.StatusNotFound)
			case name != "e" || r.URL.Path == "/nowhere":
				http.Error(w, `{"detail":"Not Found"}`, http.StatusNotFound)
			default:
				answerOK(w, r)
			}
		}))
	}
	r := serveMocks(t, mocks, "--pass-route", "/v2/embed,/speech,/nowhere", "--policy", "round-robin")
	send := func(endpoint openai.Endpoint, wantStatus int) (attempts int) {
		t.Helper()
		reply := r.Post(endpoint, hello)
		if reply.Status != wantStatus {
			t.Errorf("%s got %v", endpoint, reply)
		}
		return int(explanationOf(r, reply).Attempts)
	}
	for _, endpoint := range []openai.Endpoint{"/v2/embed", openai.Messages} {
		attempts := 0
		for range 10 {
			attempts += send(endpoint, http.StatusOK)
		}
		if attempts > 10+4 {
			t.Errorf("10 requests to %s took %d attempts", endpoint, attempts)
		}
	}
	send("/nowhere", http.StatusNotFound)
	for _, endpoint := range []openai.Endpoint{"/nowhere", "/speech"} {
		if attempts := send(endpoint, http.StatusNotFound); attempts > 2 {
			t.Errorf("%s, which no worker serves, took %d attempts", endpoint, attempts)
		}
	}
}

func TestAPassedStreamIsLoadUntilItEnds(t *testing.T) {
	t.Parallel()
	endings := map[string]chan http.HandlerFunc{"served": make(chan http.HandlerFunc), "broken": make(chan http.HandlerFunc)}
	r, logged := meteredRouter(t, startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/x-ndjson")
		fmt.Fprintln(w, `{"text":"one"}`)
		_ = http.NewResponseController(w).Flush()
		select {
		case end := <-endings[r.Header.Get("X-Request-Id")]:
			end(w, r)
		case <-r.Context().Done():
		}
	}), "--pass-route", "/lines")
	for outcome, end := range map[string]http.HandlerFunc{
		"served": func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintln(w, `{"usage":{"prompt_tokens":7,"completion_tokens":2}}`)
		},
		"broken":    die,
		"abandoned": nil,
	} {
		response := orPanic(r.Open(t.Context(), http.MethodPost, r.URL+"/lines", hello, bearer("a", "x-request-id", outcome)...)) //nolint:bodyclose // below
		if load := r.State("a").OwnRequests; load != 1 {
			t.Errorf("an open stream counts as %d requests", load)
		}
		if end != nil {
			endings[outcome] <- end
			if _, err := io.ReadAll(response.Body); (err == nil) != (outcome == "served") {
				t.Errorf("a stream that was %s ends with %v", outcome, err)
			}
		}
		response.Body.Close()
		used := logged(outcome)
		if used.Prompt == 0 || used.Estimated != (outcome != "served") || used.ClientLeft != (end == nil) || outcomes(r, outcome) != "[a "+outcome+" false]" {
			t.Errorf("a stream that was %s is logged as %+v, after %s", outcome, used, outcomes(r, outcome))
		}
	}
}

func TestAnAnswerOfUnknownLengthIsNotTakenForAStall(t *testing.T) {
	t.Parallel()
	answer := func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != string(openai.Chat) {
			time.Sleep(3 * time.Second) // twice what a stall takes
		}
		answerOK(w, r)
	}
	for name, post := range map[string]func(*rig.Router) rig.Reply{
		"passed": func(r *rig.Router) rig.Reply { return r.Post("/speech", hello) },
		"audio": func(r *rig.Router) rig.Reply {
			return postForm(r, openai.Transcriptions, []string{"model", "m"})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := serveMocks(t, []*mock{startMock(t, "a", answer), startMock(t, "b", answer)}, "--pass-route", "/speech")
			for _, id := range []string{"a", "b"} {
				r.Served(openai.Chat, hello, "X-Kvrouter-Worker", id)
			}
			if reply := post(r); reply.Status != http.StatusOK || explanationOf(r, reply).Attempts != 1 {
				t.Errorf("after %s it got %v", outcomes(r, reply.Header.Get("X-Request-Id")), reply)
			}
		})
	}
}
