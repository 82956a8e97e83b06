package e2e

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// recording is two seconds long, and has what a careless parser would take for the end of a part.
var recording = strings.Repeat("RIFF\x00\xff\r\n--x\r\n\r\n", 4000)

// postForm sends the recording, and then text fields given as names and values in turn.
func postForm(r *rig.Router, endpoint openai.Endpoint, fields []string, headers ...string) rig.Reply {
	var body strings.Builder
	form := multipart.NewWriter(&body)
	_, _ = io.WriteString(orPanic(form.CreateFormFile("file", `Grüße "1".wav`)), recording)
	for field := range slices.Chunk(fields, 2) {
		_ = form.WriteField(field[0], field[1])
	}
	_ = form.Close()
	return r.Post(endpoint, body.String(), append(headers, "Content-Type", form.FormDataContentType())...)
}

func receivedForm(t *testing.T, w *sim.Server, endpoint openai.Endpoint) *multipart.Form {
	request := lastRequestTo(t, w, endpoint)
	_, parameters, _ := mime.ParseMediaType(request.Header.Get("Content-Type"))
	return orPanic(multipart.NewReader(bytes.NewReader(request.Body), parameters["boundary"]).ReadForm(1 << 20))
}

func TestEachEngineGetsARouteUnderItsOwnPath(t *testing.T) {
	t.Parallel()
	input, tokens := rig.Body{"input": []string{"one", "two"}}, rig.Body{"tokens": []int{72, 105}}
	vllmScore, sglangScore := rig.Body{"text_1": "a", "text_2": []string{"b", "c"}}, rig.Body{"query": "a", "items": []string{"b"}}
	type route struct {
		asked, sent  openai.Endpoint
		body         rig.Body
		answer       string
		takesAdapter bool
	}
	for engine, routes := range map[string][]route{
		sim.VLLM: {
			{"/detokenize", "", tokens, "prompt", true}, {"/v1/detokenize", "/detokenize", tokens, "prompt", true},
			{"/score", "", vllmScore, "data", true}, {"/v1/score", "", vllmScore, "data", true},
			{"/classify", "", input, "data", true}, {"/v1/classify", "/classify", input, "data", true},
			{"/pooling", "", input, "data", true}, {"/pooling", "", rig.Chat("", "hi"), "data", true},
		},
		sim.SGLang: {
			{"/detokenize", "", tokens, "text", true}, {"/v1/detokenize", "", tokens, "text", true},
			{"/score", "/v1/score", sglangScore, "scores", true}, {"/v1/score", "", sglangScore, "scores", true},
			{"/classify", "/v1/classify", input, "data", false}, {"/v1/classify", "", input, "data", false},
			{"/classify", "", rig.Body{"text": "one"}, "embedding", false},
		},
	} {
		w := rig.Worker(t, sim.Config{Name: "a", Engine: engine})
		r := rig.Serve(t, []*sim.Server{w, rig.Worker(t, sim.Config{Name: "b", Engine: engine, Model: "other"})})
		adapter := addAdapter(r, "team/sql", adapterFolder(t, "1")).EngineName
		for _, c := range routes {
			if reply := r.Served(c.asked, c.body.With("model", "demo")); reply.Worker() != "a" || openai.Member(reply.Body, c.answer) == nil {
				t.Errorf("%s on %s got %v from %s", c.asked, engine, reply, reply.Worker())
			}
			reply := r.Post(c.asked, c.body.With("model", "team/sql"))
			sent := lastRequestTo(t, w, cmp.Or(c.sent, c.asked)).Body
			if !c.takesAdapter {
				requireRefusal(t, reply, 400, "cannot use an adapter")
			} else if reply.Status != 200 || !bytes.Contains(sent, []byte(adapter)) || bytes.Contains(reply.Body, []byte(adapter)) {
				t.Errorf("%s on %s, with an adapter, was sent as %s and got %v", c.asked, engine, sent, reply)
			}
			if engine == sim.SGLang && c.answer != "text" {
				requireRefusal(t, r.Post(c.asked, c.body.With("model", "demo").With("cache_salt", "s")), 400, "takes no cache salt")
			}
		}
	}
}

func TestEveryFormOfAScoreFollowsItsQuery(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 3, sim.Config{}))
	for i, names := range [][2]string{{"queries", "documents"}, {"queries", "items"}, {"data_1", "data_2"}, {"text_1", "text_2"}} {
		query := rig.Prose(i, 200)
		r.Served(openai.Score, rig.Body{names[0]: query, names[1]: "one"}, "X-Kvrouter-Worker", "c")
		again := r.Served(openai.Score, rig.Body{names[0]: []string{query, query}, names[1]: []string{"two", "three"}})
		if again.Worker() != "c" || again.Predicted() == 0 {
			t.Errorf("%v went on to %s, with %d tokens predicted", names, again.Worker(), again.Predicted())
		}
	}
}

func TestARecordingIsRoutedByTheModelInItsForm(t *testing.T) {
	t.Parallel()
	w := rig.Worker(t, sim.Config{Name: "a"})
	r := rig.Serve(t, []*sim.Server{w, rig.Worker(t, sim.Config{Name: "b", Model: "whisper", Engine: sim.SGLang})})
	adapter := addAdapter(r, "team/accent", adapterFolder(t, "1")).EngineName
	for _, endpoint := range []openai.Endpoint{openai.Transcriptions, openai.Translations} {
		fields := []string{"granularities[]", "word", "granularities[]", "segment", "prompt", "Grüße,\r\n\"you\"", "model", "team/accent"}
		if reply := postForm(r, endpoint, fields); reply.Worker() != "a" || openai.Member(reply.Body, "text") == nil {
			t.Fatalf("%s got %v", endpoint, reply)
		}
		form := receivedForm(t, w, endpoint)
		want := map[string][]string{"granularities[]": {"word", "segment"}, "prompt": {fields[5]}, "model": {adapter}}
		file := form.File["file"][0]
		if fmt.Sprint(form.Value) != fmt.Sprint(want) || file.Filename != `Grüße "1".wav` ||
			string(orPanic(io.ReadAll(orPanic(file.Open())))) != recording {
			t.Errorf("the engine got %q and the file %q", form.Value, file.Filename)
		}
		stream := string(postForm(r, endpoint, append(fields, "stream", "True")).Body)
		if !strings.HasSuffix(stream, done) || !strings.Contains(stream, `"model":"team/accent"`) || strings.Contains(stream, adapter) {
			t.Errorf("the stream is %s", stream)
		}
	}
	if reply := postForm(r, openai.Transcriptions, []string{"model", "whisper"}); reply.Status != 200 || reply.Worker() != "b" {
		t.Errorf("the other model got %v from %s", reply, reply.Worker())
	}
	for cause, fields := range map[string][]string{
		"more than once":          {"model", "demo", "model", "whisper"},
		"no engine takes a cache": {"model", "demo", "cache_salt", "s"},
		"kv_transfer_params":      {"model", "demo", "vllm_xargs", `{"kv_transfer_params":"x"}`},
		"needs a name":            {"model", "demo", `x"; name="model`, "whisper"},
		"not UTF-8":               {"model", "demo", "prompt", "\xff"},
		"larger than 1 MiB":       {"model", "demo", "prompt", strings.Repeat("x", 1<<20)},
		"more than 1,000 parts":   slices.Repeat([]string{"a", "b"}, 1000),
	} {
		requireRefusal(t, postForm(r, openai.Transcriptions, fields), 400, cause)
	}
	requireRefusal(t, r.Post(openai.Transcriptions, rig.Body{"model": "demo"}), 400, "takes a form")
	for _, body := range []string{"", "--y\r\n\r\n--y--", "--x\r\nContent-Disposition: form-data; name=model\r\n\r\ndemo"} {
		requireRefusal(t, r.Post(openai.Transcriptions, body, "Content-Type", "multipart/form-data; boundary=x"), 400, "not a valid form")
	}
}

func TestARecordingIsRetriedAndHeldToItsTenantsRules(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{Adapters: []string{"secret"}})
	r := rig.Serve(t, workers, "--policy", "round-robin", "--tenants", keyFile(t, `tenants:
- {name: plain, keys: [<plain>], models: [demo]}
- {name: small, keys: [<small>], tokens_per_minute: 70}`))
	setFaults(t, workers[0], sim.Faults{Status: 500})
	for range 2 {
		if reply := postForm(r, openai.Transcriptions, []string{"model", "demo", "priority", "1"}, bearer("plain")...); reply.Status != 200 {
			t.Fatalf("got %v", reply)
		}
	}
	if got := receivedForm(t, workers[1], openai.Transcriptions).Value; len(got) != 1 || got["model"][0] != "demo" {
		t.Errorf("the engine got %v", got)
	}
	demo := []string{"model", "demo"}
	requireRefusal(t, postForm(r, openai.Transcriptions, demo), 401, "key")
	requireRefusal(t, postForm(r, openai.Transcriptions, nil, bearer("plain")...), 400, "model is required")
	requireRefusal(t, postForm(r, openai.Transcriptions, []string{"model", "secret"}, bearer("plain")...), 404, "does not exist")
	requireRefusal(t, postForm(r, openai.Transcriptions, demo, bearer("plain", "x-kvrouter-worker", "a")...), 403, "pin")
	if reply := postForm(r, openai.Transcriptions, demo, bearer("small")...); reply.Status != 200 {
		t.Fatalf("got %v", reply)
	}
	requireRefusal(t, postForm(r, openai.Transcriptions, demo, bearer("small")...), 429, "tokens")
}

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
