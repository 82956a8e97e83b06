package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestThreeReplicasHoldATenantToItsLimits(t *testing.T) {
	t.Parallel()
	tenants := keyFile(t, `tenants:
- {name: requests, keys: [<requests>], requests_per_minute: 100}
- {name: tokens, keys: [<tokens>], tokens_per_minute: 10000}`)
	s := newSite(t, 2, sim.Config{})
	routers := []*rig.Router{s.replica("--tenants", tenants), s.replica("--tenants", tenants), s.replica("--tenants", tenants)}
	awaitPeers(t, routers...)
	for key, limit := range map[string]float64{"requests": 100, "tokens": 10000} {
		var spent atomic.Int64
		var clients sync.WaitGroup
		start := time.Now()
		for client := range 12 {
			clients.Go(func() {
				r := routers[client%3]
				for i := range 25 {
					body := completion(rig.Tokens(client*100+i, 80)).With("max_tokens", 20)
					switch reply, err := r.Try(t.Context(), http.MethodPost, r.URL+string(openai.Completions), body, bearer(key)...); {
					case reply.Status == http.StatusOK && key == "tokens":
						spent.Add(int64(reply.Usage.Prompt + reply.Usage.Output))
					case reply.Status == http.StatusOK:
						spent.Add(1)
					case reply.Status != http.StatusTooManyRequests:
						t.Errorf("%v %v", reply, err)
					}
				}
			})
		}
		clients.Wait()
		got, allowed := float64(spent.Load()), limit*(1+time.Since(start).Minutes())
		if t.Logf("%.0f %s of %.0f allowed", got, key, allowed); got < 0.9*limit || got > 1.1*allowed {
			t.Error("that is not within a tenth")
		}
	}
}

func TestALimitedTenantIsToldWhatIsLeftAndWhenToReturn(t *testing.T) {
	t.Parallel()
	const form = `tenants: [{name: a, keys: [<a>], requests_per_minute: %d, tokens_per_minute: 60}, {name: b, keys: [<b>]}]`
	path := keyFile(t, fmt.Sprintf(form, 1))
	r := serveMocks(t, []*mock{startMock(t, "a", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"choices":[],"usage":{"prompt_tokens":20,"completion_tokens":10}}`)
	})}, "--tenants", path)
	header := func(reply rig.Reply, name string) float64 {
		return orPanic(strconv.ParseFloat(reply.Header.Get(name), 64))
	}
	ask := func(tokens int) rig.Reply {
		return r.Post(openai.Completions, rig.Body{"model": "m", "prompt": rig.Tokens(1, tokens), "max_tokens": 1000}, bearer("a")...)
	}
	if got := ask(61); got.Status != http.StatusTooManyRequests || got.Header.Get("x-should-retry") != "false" {
		t.Errorf("a prompt above the limit gets %v %v", got, got.Header)
	}
	start, first, second := time.Now(), ask(20), ask(20)
	slack := time.Since(start).Seconds()
	if left := header(first, "x-ratelimit-remaining-tokens"); first.Status != http.StatusOK || left < 30 || left > 30+slack ||
		header(first, "x-ratelimit-limit-tokens") != 60 || header(first, "x-ratelimit-remaining-requests") != 0 {
		t.Errorf("the first answer is %v %v", first, first.Header)
	}
	requireOverloaded(t, second, "1 requests a minute")
	reset := orPanic(time.ParseDuration(second.Header.Get("x-ratelimit-reset-requests"))).Seconds()
	if wait := header(second, "retry-after"); wait < 60-slack || wait > 60 || reset < 59.9-slack {
		t.Errorf("the refusal has %v", second.Header)
	}
	if got := r.Served(openai.Chat, hello, bearer("b")...); got.Header.Get("x-ratelimit-limit-requests") != "" {
		t.Errorf("a tenant with no limit gets %v", got.Header)
	}
	replaceKeyFile(t, path, fmt.Sprintf(form, 500))
	rig.Eventually(t, "the new limit is in force", func() bool {
		return header(r.Do(http.MethodGet, r.URL+"/v1/models", nil, bearer("a")...), "x-ratelimit-limit-requests") == 500
	})
}

func TestOpenAIsClientWaitsOutALimit(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--tenants", keyFile(t, `tenants: [{name: a, keys: [<a>], requests_per_minute: 40}]`))
	for status := http.StatusOK; status == http.StatusOK; {
		status = r.Post(openai.Chat, rig.Chat("demo", "hi"), bearer("a")...).Status
	}
	client := sdk.NewClient(option.WithBaseURL(r.URL+"/v1"), option.WithAPIKey("a"), option.WithMaxRetries(1), option.WithUnsafeAllowHTTP())
	params := sdk.ChatCompletionNewParams{Model: "demo", Messages: []sdk.ChatCompletionMessageParamUnion{sdk.UserMessage("hi")}}
	if _, err := client.Chat.Completions.New(t.Context(), params); err != nil {
		t.Error(err)
	}
}

type loggedUsage struct {
	ID         string
	Status     int
	Prompt     int `json:"prompt_tokens"`
	Output     int `json:"completion_tokens"`
	Estimated  bool
	ClientLeft bool `json:"client_left"`
}

// meteredRouter serves a mock to the tenants a and b, and returns a function that waits for a request's line in the log.
func meteredRouter(t *testing.T, engine *mock, flags ...string) (*rig.Router, func(id string) loggedUsage) {
	path := filepath.Join(t.TempDir(), "log")
	r := serveMocks(t, []*mock{engine}, append(flags, "--request-log", path, "--tenants", keyFile(t, twoTenants))...)
	return r, func(id string) (found loggedUsage) {
		rig.Eventually(t, id+" is logged", func() bool {
			for line := range strings.Lines(string(orPanic(os.ReadFile(path)))) {
				found = loggedUsage{} // or a field that a line leaves out would be the last line's
				if json.Unmarshal([]byte(line), &found) == nil && found.ID == id {
					return true
				}
			}
			return false
		})
		return found
	}
}

func TestAClientThatHangsUpIsBilledAnEstimate(t *testing.T) {
	t.Parallel()
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("X-Request-Id") {
		case "whole":
			fmt.Fprint(w, `{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":1000000}}`) // so a token takes no time
			return
		case "streamed":
			send(w, strings.Repeat(chunk("word"), 331))
		}
		<-r.Context().Done()
	})
	r, logged := meteredRouter(t, engine)
	r.Served(openai.Chat, hello, bearer("a", "x-request-id", "whole")...)
	if got := logged("whole"); got != (loggedUsage{"whole", 200, 7, 1000000, false, false}) {
		t.Errorf("a whole answer is logged as %+v", got)
	}
	prompt := int(r.Query(hello.AsQuery()).PromptTokens)

	url := r.URL + string(openai.Chat)
	response, err := r.Open(t.Context(), http.MethodPost, url, hello.With("stream", true), bearer("b", "x-request-id", "streamed")...)
	if err != nil {
		t.Fatal(err)
	}
	orPanic(io.ReadFull(bufio.NewReader(response.Body), make([]byte, 331*len(chunk("word")))))
	response.Body.Close()
	if got := logged("streamed"); got != (loggedUsage{"streamed", 200, prompt, 331, true, true}) {
		t.Errorf("a stream that was left is logged as %+v", got)
	}

	ctx, hangUp := context.WithCancel(t.Context())
	go func() {
		_, _ = r.Try(ctx, http.MethodPost, url, hello.With("n", 2), bearer("b", "x-request-id", "unstreamed")...)
	}()
	rig.Eventually(t, "the engine has the request", func() bool { return len(engine.received()) == 3 })
	hangUp()
	if got := logged("unstreamed"); got != (loggedUsage{"unstreamed", 499, prompt, 2 * 4, true, true}) {
		t.Errorf("an answer that was not waited for is logged as %+v", got)
	}

	for path, want := range map[string]string{
		"/metrics":           `kvrouter_output_tokens_total{adapter="",estimated="true",model="m",tenant="b"} 339`,
		"/status/state.json": fmt.Sprintf(`"output_tokens":339,"estimated_tokens":%d`, 339+2*prompt),
	} {
		if got := string(r.Do(http.MethodGet, r.AdminURL+path, nil).Body); !strings.Contains(got, want) {
			t.Errorf("%s lacks %s", path, want)
		}
	}
}

func TestAnAnswerTooLargeToHoldIsStillBilledExactly(t *testing.T) {
	t.Parallel()
	r, logged := meteredRouter(t, startMock(t, "a", func(w http.ResponseWriter, _ *http.Request) {
		padding := strings.Repeat("x", 200<<10)
		fmt.Fprintf(w, `{"a":"%s","usage":{"prompt_tokens":7,"completion_tokens":9},"b":"%s"}`, padding, padding)
	}), "--max-body-bytes", "64KiB", "--max-bytes-in-flight", "64KiB")
	r.Served(openai.Chat, hello, bearer("a", "x-request-id", "large")...)
	if got := logged("large"); got != (loggedUsage{"large", 200, 7, 9, false, false}) {
		t.Errorf("it is logged as %+v", got)
	}
}

func TestABackgroundResponseIsBilledWhenItEnds(t *testing.T) {
	t.Parallel()
	var polls atomic.Int64
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"id":%q,"status":"queued","usage":null}`, r.Header.Get("X-Request-Id"))
	}, func(server *http.Server) {
		server.Handler.(*http.ServeMux).HandleFunc("GET /v1/responses/{id}", func(w http.ResponseWriter, r *http.Request) {
			switch id := r.PathValue("id"); {
			case id == "endless" || polls.Add(1) < 3:
				fmt.Fprint(w, `{"status":"in_progress"}`)
			case id == "cancelled":
				fmt.Fprint(w, `{"status":"cancelled","usage":null}`)
			default:
				fmt.Fprint(w, `{"status":"completed","usage":{"input_tokens":7,"output_tokens":9}}`)
			}
		})
	})
	r, logged := meteredRouter(t, engine)
	for _, id := range []string{"endless", "completed", "cancelled"} {
		r.Served(openai.Responses, `{"model":"m","input":"hi","background":true,"max_output_tokens":2}`, bearer("a", "x-request-id", id)...)
	}
	if got := logged("completed"); got != (loggedUsage{"completed", 200, 7, 9, false, false}) {
		t.Errorf("a completed response is logged as %+v", got)
	}
	cancelled := logged("cancelled")
	r.Close()
	for _, got := range []loggedUsage{cancelled, logged("endless")} {
		if !got.Estimated || got.Prompt == 0 || got.Output != 2 || got.ClientLeft {
			t.Errorf("a response with no usage is logged as %+v", got)
		}
	}
}

func TestAStreamThatFailsBeforeAnyOutputUsesNoTokens(t *testing.T) {
	t.Parallel()
	r, logged := meteredRouter(t, startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		send(w, "event: message_start\ndata: "+`{"type":"message_start","message":{"usage":{"input_tokens":70,"output_tokens":0}}}`+"\n\n")
		die(w, r)
	}))
	r.Post(openai.Messages, hello.With("stream", true), bearer("a", "x-request-id", "failed")...)
	if got := logged("failed"); got != (loggedUsage{ID: "failed", Status: http.StatusBadGateway}) {
		t.Errorf("it is logged as %+v", got)
	}
}
