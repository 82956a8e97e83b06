package openai

import (
	"bytes"
	"encoding/json"
	"maps"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

func mustParse(t testing.TB, body string) *Request {
	t.Helper()
	request, err := Parse(Chat, []byte(body))
	if err != nil {
		t.Fatalf("%s: %v", body, err)
	}
	return request
}

func TestTheViewReadsFieldsAsAnEngineDoes(t *testing.T) {
	r := mustParse(t, "\ufeff"+` {"Model":"no","mo\u0064el":"caf\u00e9","stream":false,"stream":"true","n":3,"max_tokens":7,"temperature":NaN,
		"messages":[{"model":"inner","cache_salt":"inner"}],"cache_salt":"outer","stream_options":{"include_usage":true},
		"nvext":{"cache_salt":"wins","annotations":["x","query_instance_id:"],"backend_instance_id":9007199254740991,"agent_hints":{"priority":-2}}}`)
	if r.Model != "café" || r.Salt != "wins" || !r.Stream || !r.WantsUsage || r.Choices != 3 || r.MaxTokens != 7 ||
		!r.QueryOnly || r.Pin.Worker != "9007199254740991" || r.Priority != -2 {
		r.Body, r.fields = nil, nil
		t.Errorf("read %+v", r)
	}
	if r := mustParse(t, `{"cache_salt":"outer","nvext":{"cache_salt":null,"annotations":["query_instance_ids"]},"lora_path":null}`); r.Salt != "outer" || r.QueryOnly {
		t.Errorf("salt %q, query only %v", r.Salt, r.QueryOnly)
	}
}

func TestBadBodiesAreRefusedWithTheirCause(t *testing.T) {
	for body, want := range map[string]string{
		``:                                    "must be a JSON object",
		`[]`:                                  "must be a JSON object",
		`{"a":1,}`:                            "expected a quoted key at byte 7",
		`{"a":"unfinished`:                    "ends too early",
		"{\"a\":\"line\nbreak\"}":             "unescaped control character at byte 10",
		`{"a":1} x`:                           "text follows the object at byte 8",
		`{"model":5}`:                         "model must be a string",
		`{"model":"a","mod\u0065l":"b"}`:      "model is given more than once",
		`{"cache_salt":"a","cache_salt":"b"}`: "cache_salt is given more than once",
		`{"cache_salt":"\ud800"}`:             "cache_salt is not valid Unicode",
		`{"nvext":{"cache_salt":"a","cache_salt":"b"}}`:              "nvext.cache_salt is given more than once",
		`{"nvext":{"backend_instance_id":-1}}`:                       "backend_instance_id",
		`{"nvext":{"annotations":"query_instance_id"}}`:              "must be a list of strings",
		`{"lora_path":"x"}`:                                          "lora_path is not accepted",
		`{"lora_request":{}}`:                                        "lora_request is not accepted",
		`{"extra_key":"x"}`:                                          "extra_key is not accepted",
		`{"kv_transfer_params":{}}`:                                  "kv_transfer_params is not accepted",
		`{"vllm_xargs":{"kv_cache_report_mode":"full"}}`:             "kv_cache_report_mode is not accepted",
		`{"cache_salt":"` + strings.Repeat("s", 1025) + `"}`:         "longer than 1024 bytes",
		`{"a":` + strings.Repeat("[", 200):                           "deeper than 128 levels",
		`{` + strings.Repeat(`"a":1,`, 2000) + `"model":"the last"}`: "more than 1024 top-level fields",
	} {
		if _, err := Parse(Chat, []byte(body)); err == nil || !strings.Contains(err.Error(), want) || apierror.From(err).Kind != apierror.BadInput {
			t.Errorf("%.60q gives %v, want a 400 with %q", body, err, want)
		}
	}
}

func TestSpliceChangesOnlyWhatItIsAskedTo(t *testing.T) {
	for body, want := range map[string]string{
		`{}`:           `{"model":"m","stream_options":{"include_usage":true}}`,
		`{"nvext":{}}`: `{"model":"m","stream_options":{"include_usage":true}}`,
		`{ "nvext":{}, "seed":9007199254740993 , "model" : "x","stream_options":null }`: `{ "seed":9007199254740993 , "model" : "m","stream_options":{"include_usage":true} }`,
		`{"stream_options":{"z":1.0,"include_usage":false},"model":"m" ,"nvext":null}`:  `{"stream_options":{"z":1.0,"include_usage":true},"model":"m"}`,
		`{"model":"m","stream_options":{"continuous_usage_stats":true}}`:                `{"model":"m","stream_options":{"include_usage":true}}`,
		`{"model":"m","stream_options":7}`:                                              `{"model":"m","stream_options":7}`,
	} {
		request := mustParse(t, body)
		var edits Edits
		edits.SetString("model", "m")
		edits.Delete("nvext")
		edits.RequestUsage(request)
		if got := string(bytes.Join(request.Splice(&edits), nil)); got != want {
			t.Errorf("%s\n became %s\n   want %s", body, got, want)
		}
	}
}

// The view must accept what encoding/json does, find the same members, and splice to the same object.
func FuzzRequestView(f *testing.F) {
	for _, seed := range []string{
		`{}`, `{"a":1,"b":[1.5e-3,{"c":"\u00e9\n"}],"a":null}`, `{"b":"a long enough string with \"quotes\" in it", "x":-0}`,
		`{"a":1,"a":2,"model":"m"}`, `{"a":01}`, `{"a":"\x"}`, `{"nvext":{"agent_hints":{"priority":1}}}`, `{"a":-Infinity}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		request, err := Parse(Chat, body)
		if bytes.Contains(body, []byte("NaN")) || bytes.Contains(body, []byte("Infinity")) || bytes.HasPrefix(body, []byte("\ufeff")) || !utf8.Valid(body) {
			return // encoding/json is no judge of these
		}
		var want map[string]json.RawMessage
		valid := json.Unmarshal(body, &want) == nil && want != nil
		if err != nil {
			if valid && strings.Contains(err.Error(), "JSON") && !strings.Contains(err.Error(), "deeper") {
				t.Fatalf("valid JSON is refused: %v", err)
			}
			return
		}
		if !valid {
			t.Fatal("invalid JSON is accepted")
		}
		var edits Edits
		edits.Delete("a")
		edits.SetString("b", "new")
		delete(want, "a")
		want["b"] = []byte(`"new"`)
		spliced := bytes.Join(request.Splice(&edits), nil)
		var got map[string]json.RawMessage
		if err := json.Unmarshal(spliced, &got); err != nil || !maps.EqualFunc(got, want, func(a, b json.RawMessage) bool { return bytes.Equal(a, b) }) {
			t.Fatalf("spliced to %s: %v", spliced, err)
		}
	})
}

func BenchmarkParseChatOf35KB(b *testing.B) {
	turn := `{"role":"user","content":"` + strings.Repeat(`A line of prose that is about as long as most, \"quoted\" now and then.\n`, 12) + `"},`
	body := []byte(`{"model":"m","stream":true,"messages":[` + strings.Repeat(turn, 39) + `{}]}`)
	b.SetBytes(int64(len(body)))
	for b.Loop() {
		if _, err := Parse(Chat, body); err != nil {
			b.Fatal(err)
		}
	}
}

func TestABatchOfTokenPromptsIsReadOnlyUpToALimit(t *testing.T) {
	full := strings.Repeat("[],", maxTokenPrompts-1) + "[1]"
	for list, want := range map[string]int{" ": 1, " 1,2": 1, " [1] , [2] ": 2, full: maxTokenPrompts, "[]," + full: 0, "[1],2": 0, "1,[2]": 0, `"a"`: 0} {
		r, err := Parse(Completions, []byte(`{"prompt":[`+list+`]}`))
		if err != nil {
			t.Fatal(err)
		}
		if prompts, ok := TokenPrompts(r); ok != (want > 0) || (ok && len(prompts) != want) {
			t.Errorf("%.20q gives %d prompts and %v, want %d", list, len(prompts), ok, want)
		}
	}
}

func TestListBytesCountsIDsAndPromptsWithoutDecodingThem(t *testing.T) {
	for prompt, want := range map[string]int64{
		`"a,b"`: 0, `[1, 2,3]`: 3 * bytesPerTokenID, `[ ]`: bytesPerTokenID,
		`[ [1,2] , [] ]`: 3*bytesPerTokenID + 2*bytesPerPrompt, `["[[\"", "]"]`: 2*bytesPerTokenID + 2*bytesPerPrompt,
	} {
		r, err := Parse(Completions, []byte(`{"prompt":`+prompt+`}`))
		if err != nil {
			t.Fatal(err)
		}
		if got := r.ListBytes(); got != want {
			t.Errorf("%s is charged %d bytes, want %d", prompt, got, want)
		}
	}
}

func TestOnlyAnEndpointsOwnFieldsSizeItsOutput(t *testing.T) {
	const all = `{"n":2,"max_tokens":10,"max_completion_tokens":20,"max_output_tokens":30}`
	for _, c := range []struct {
		endpoint           Endpoint
		body               string
		choices, maxTokens int
	}{
		{Chat, all, 2, 20}, {Completions, all, 2, 10}, {Messages, all, 1, 10}, {Responses, all, 1, 30}, {Embeddings, all, 1, 0},
		{Chat, `{"max_tokens":30000,"max_output_tokens":1,"max_completion_tokens":null}`, 1, 30000},
		{Chat, `{"max_tokens":9,"max_completion_tokens":0}`, 1, 9},
		{Chat, `{"max_tokens":1,"max_completion_tokens":1e12}`, 1, 0},
		{Chat, `{"n":"64","max_tokens":1,"max_completion_tokens":" +3_000.0 "}`, 64, 3000},
		{Chat, `{"n":64.0,"max_tokens":3e3}`, 64, 3000},
		{Chat, `{"n":"0000000000064","max_tokens":true}`, 64, 1},
		{Chat, `{"n":2.5,"max_tokens":NaN}`, 1, 0},
	} {
		r, err := Parse(c.endpoint, []byte(c.body))
		if err != nil {
			t.Fatal(err)
		}
		if r.Choices != c.choices || r.MaxTokens != c.maxTokens {
			t.Errorf("%s with %s has %d choices of %d tokens", c.endpoint, c.body, r.Choices, r.MaxTokens)
		}
	}
}
