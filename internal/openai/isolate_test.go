package openai

import (
	"strings"
	"testing"
)

func scopeAll(endpoint Endpoint, body string) (*Request, error) {
	r, err := Parse(endpoint, []byte(body))
	if err != nil {
		return nil, err
	}
	return r, r.ScopeNames(func(name string) string { return "<" + name + ">" })
}

func TestEveryNameIsScopedAndNoTextIs(t *testing.T) {
	// Each "@x" is sent as "x" and must arrive as "<x>".
	for _, c := range []struct {
		endpoint Endpoint
		form     string
	}{
		{Chat, `{"messages":[{"content":[{"type":"text","text":"uuid"}, {"image_url":null, "uuid" : "@x"}]}],"model":"m"}`},
		{Chat, `{"messages":[{"c\u006fntent":[{"\u0075uid":"@x"}]}],"messages":[{"content":[{"uuid":"@x","uuid":"@x"},{"uuid":null}]}]}`},
		{Chat, `{"messages":[{"uuid":"x","tool_calls":[{"function":{"arguments":{"uuid":"x"}}}]}],"documents":[{"content":{"uuid":"x"}}]}`},
		{Chat, `{"tools":[{"content":[{"uuid":"x"}]}],"messages":[],"session_id":"@x","prompt_cache_key":"@x","rid":""}`},
		{Chat, `{"vllm_xargs":{"a":"x","session_id":"@x"},"conversation_params":{"conversation_id":"@x"}}`},
		{Completions, `{"rid":[ "@x" , "@x" ],"prompt":["a","b"]}`},
		{Responses, `{"input":[{"content":[{"type":"input_image","uuid":"@x"}]},{"output":[{"uuid":"@x"}]}]}`},
		{Messages, `{"messages":[{"content":[{"input":{"uuid":"x"}},{"type":"tool_result","content":[{"uuid":"@x"}]}]}]}`},
		{Embeddings, `{"messages":[[{"content":[{"uuid":"@x"}]}],[]],"input":[[{"content":[{"uuid":"@x"}]}]]}`},
		{Rerank, `{"query":{"content":[{"uuid":"@x"}]},"documents":["a",{"content":[{"uuid":"@x"}]}]}`},
		{Tokenize, `{"messages":[{"content":[{"uuid":"@x"}]}]}`},
	} {
		r, err := scopeAll(c.endpoint, strings.ReplaceAll(c.form, "@x", "x"))
		want := strings.ReplaceAll(c.form, "@x", "<x>")
		if err != nil || string(r.Body) != want {
			t.Fatalf("got %s (%v), want %s", r.Body, err, want)
		}
		if got := r.Field("model"); got != nil && string(got) != `"m"` {
			t.Errorf("model is found as %s", got)
		}
	}
}

func TestOddNamesAreScopedOrDropped(t *testing.T) {
	for sent, want := range map[string]string{
		`{"uuid":7}`: `{"uuid":"<7>"}`, `{"uuid":""}`: `{"uuid":"<>"}`, `{"uuid":"\u0078"}`: `{"uuid":"<x>"}`,
		`{"image_url":{"url":"u","content_hash":"sha256:0"}}`: `{"image_url":{"url":"u","content_hash":null}}`,
	} {
		r, err := scopeAll(Chat, `{"messages":[{"content":[`+sent+`]}]}`)
		if err != nil || !strings.Contains(string(r.Body), want) {
			t.Errorf("%s became %s (%v)", sent, r.Body, err)
		}
	}
	if _, err := scopeAll(Completions, `{"rid":[`+strings.Repeat("1,", maxScopedNames)+`1]}`); err == nil {
		t.Error("a body may grow without bound")
	}
}

func TestSGLangsOwnRouteIsIsolatedLikeTheOthers(t *testing.T) {
	for sent, want := range map[string]string{
		`{"routing_key":"x","mm_hashes":["1"],"mm_content_hashes":["sha256:0"]}`: `{"routing_key":"<x>","mm_hashes":null,"mm_content_hashes":null}`,
		`{"image_data":["u",[{"url":"u","content_hash":"sha256:0"}]]}`:           `{"image_data":["u",[{"url":"u","content_hash":null}]]}`,
	} {
		if r, err := scopeAll("/generate", sent); err != nil || string(r.Body) != want {
			t.Errorf("%s became %s (%v)", sent, r.Body, err)
		}
	}
	for body, refused := range map[string]bool{
		`{"sampling_params":{"custom_params":{"supernode_peer":"p"}}}`:       true,
		`{"sampling_params":[{}, {"custom_params":{"supernode_peer":"p"}}]}`: true,
		`{"encoder_urls":["u"]}`: true, `{"encoder_handoff":{}}`: true, `{"http_worker_ipc":"p"}`: true, `{"kv_hints":{}}`: true, `{"lora_id":"1"}`: true,
		`{"sampling_params":[{"custom_params":{"a":1}}],"lora_id":null}`: false,
		`{"sampling_params":[]}`: false,
	} {
		r, _ := scopeAll("/generate", body)
		if err := r.RefusePeers(); (err != nil) != refused {
			t.Errorf("%s gets %v", body, err)
		}
	}
}
