package e2e

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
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

func TestAnAdapterAvoidsAnEngineThatTakesNoneOnTheRoute(t *testing.T) {
	t.Parallel()
	workers := []*sim.Server{
		rig.Worker(t, sim.Config{Name: "a", Engine: sim.SGLang}), rig.Worker(t, sim.Config{Name: "b"}), rig.Worker(t, sim.Config{Name: "c", Engine: sim.TRTLLM}),
	}
	r := rig.Serve(t, workers, "--tokenizer", "builtin", "--policy", "round-robin")
	addAdapter(r, "sql", adapterFolder(t, "1"))
	for i := range workers {
		if reply := r.Post(openai.Responses, rig.Body{"model": "sql", "input": rig.Prose(i, 5)}); reply.Status != 200 || reply.Worker() != "b" {
			t.Errorf("%q answered %v", reply.Worker(), reply)
		}
	}
}

func TestAQueryReadsTheLimitOfTheRouteThatItInfers(t *testing.T) {
	t.Parallel()
	short, long := rig.Worker(t, sim.Config{Name: "short", ContextLength: 1000}), rig.Worker(t, sim.Config{Name: "long"})
	r := rig.Serve(t, []*sim.Server{short, long})
	for _, body := range []rig.Body{{"input": "hi", "max_output_tokens": 2000}, {"prompt": "hi", "max_tokens": 2000, "max_completion_tokens": 1}} {
		if candidates := r.Query(body.AsQuery()).Candidates; len(candidates) != 1 || candidates[0].Worker.Id != "long" {
			t.Errorf("%v could go to %v", body, candidates)
		}
	}
}
