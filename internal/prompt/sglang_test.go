package prompt

import (
	"encoding/json"
	"runtime"
	"strings"
	"testing"
	"weak"

	"github.com/kvrouter/kvrouter/internal/openai"
)

func TestPromptsEqualThoseOfRealSGLang(t *testing.T) {
	dir, encoders := folder(t, files{}), map[string]*Encoder{}
	for _, name := range []string{"strings", "parts"} {
		encoders[name] = load(t, Source{Tokenizer: dir, ChatTemplate: "testdata/" + name + ".jinja", Engine: "sglang"})
	}
	for _, c := range captures("sglang") {
		e := encoders[c.Template]
		p := encode(t, e, c.Endpoint, string(c.Request))[0]
		if got := e.Tokenizer().Decode(p.Tokens); got != c.Prompt || !p.Exact {
			t.Errorf("%s %s: exact %t\n got %q\nwant %q", c.Endpoint, c.Request, p.Exact, got, c.Prompt)
		}
	}
}

// splitsCharacters is the small tokenizer with a first step that transformers drops, as it does that of SmolLM2.
func splitsCharacters() string {
	var file map[string]json.RawMessage
	_ = json.Unmarshal([]byte(smallTokenizer("", "")), &file)
	file["pre_tokenizer"] = []byte(`{"type":"Sequence","pretokenizers":[
		{"type":"Split","pattern":{"Regex":"."},"behavior":"Isolated"},{"type":"ByteLevel","add_prefix_space":false}]}`)
	return string(must(json.Marshal(file)))
}

func TestSGLangPutsBackTheStepsAndTheBOSThatTransformersDrops(t *testing.T) {
	count := func(engine string, content files) int {
		e := load(t, Source{Tokenizer: folder(t, content), Engine: engine})
		return encode(t, e, openai.Completions, `{"prompt":"the the"}`)[0].Length
	}
	split := files{"tokenizer.json": splitsCharacters(), "tokenizer_config.json": `{"tokenizer_class":"GPT2Tokenizer"}`}
	plain := count("vllm", split)
	if got := count("sglang", split); got != len("the the") || plain >= got {
		t.Errorf("SGLang has %d tokens, and vLLM %d", got, plain)
	}
	for architecture, want := range map[string]int{"Qwen2VL": plain, "Gemma3": len("the the")} { // it serves the second as a text model
		split["config.json"] = `{"architectures":["` + architecture + `ForConditionalGeneration"],"vision_config":{}}`
		if got := count("sglang", split); got != want {
			t.Errorf("as %s, SGLang has %d tokens, want %d", architecture, got, want)
		}
	}
	for setting, added := range map[string]int{``: 1, `"add_bos_token":true,`: 1, `"add_bos_token":false,`: 0} {
		llama := files{"tokenizer_config.json": `{` + setting + `"tokenizer_class":"LlamaTokenizerFast","bos_token":"<|endoftext|>"}`}
		if got := count("sglang", llama) - count("vllm", llama); got != added {
			t.Errorf("with %q, SGLang adds %d tokens, want %d", setting, got, added)
		}
	}
}

func TestSGLangAddsABOSToTheChatsOfAMultimodalModel(t *testing.T) {
	count := func(config string) int {
		content := files{
			"config.json": config, "chat_template.jinja": "{{ messages[0].content }}",
			"tokenizer_config.json": `{"tokenizer_class":"LlamaTokenizerFast","bos_token":"<|endoftext|>"}`,
		}
		e := load(t, Source{Tokenizer: folder(t, content), Engine: "sglang"})
		return encode(t, e, openai.Chat, `{"messages":[{"role":"user","content":"the"}]}`)[0].Length
	}
	if text, vision := count(`{}`), count(`{"vision_config":{}}`); vision != text+1 {
		t.Errorf("a text model has %d tokens, and a vision model %d", text, vision)
	}
}

func TestModelsWithOneTokenizerShareItWhileItIsInUse(t *testing.T) {
	// No other test has this tokenizer.
	file := strings.Replace(smallTokenizer("", ""), "{", `{"note":"shared",`, 1)
	open := func(engine, template string) *Encoder {
		config := toJSON(t, fields{"chat_template": template})
		return load(t, Source{Tokenizer: folder(t, files{"tokenizer.json": file, "tokenizer_config.json": config}), Engine: engine})
	}
	first, same, retemplated, sglang := open("vllm", "a"), open("trtllm", "a"), open("vllm", "b"), open("sglang", "a")
	if first.sharedTokenizer != retemplated.sharedTokenizer || first.sharedTokenizer != sglang.sharedTokenizer {
		t.Error("the tokenizer was parsed twice")
	}
	if !first.Equal(same) || first.Equal(retemplated) || first.Equal(sglang) {
		t.Error("Equal must go by the engine and the template, and not by the folder")
	}
	shared := weak.Make(first.sharedTokenizer)
	runtime.GC()
	if shared.Value() != nil {
		t.Error("the tokenizer outlives its encoders")
	}
}

func TestTheEnginesOwnTemplateYieldsOnlyToTheOperators(t *testing.T) {
	dir := folder(t, files{"chat_template.jinja": "model", "operator.jinja": "operator"})
	for want, source := range map[string]Source{
		"model":    {Tokenizer: dir},
		"engine":   {Tokenizer: dir, TemplateText: "engine"},
		"operator": {Tokenizer: dir, TemplateText: "engine", ChatTemplate: dir + "/operator.jinja"},
	} {
		if got := decoded(t, load(t, source), openai.Chat, `{"messages":[{"role":"user","content":"Hi"}]}`); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
