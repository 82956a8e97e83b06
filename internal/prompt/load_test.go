package prompt

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	plainChat = `{"messages":[{"role":"user","content":"Hi"}]}`
	toolChat  = `{"messages":[{"role":"user","content":"Hi"}],"tools":[{"function":{"name":"f"}}]}`
)

func TestWhichTemplateIsChosen(t *testing.T) {
	const config, list = "tokenizer_config.json", `{"chat_template":[{"name":"tool_use","template":"b"},{"name":"default","template":"a"}]}`
	for _, c := range []struct {
		files            files
		plain, withTools string
	}{
		{files{config: `{"chat_template":"a"}`}, "a", "a"},
		{files{config: list}, "a", "b"},
		{files{config: list, "chat_template.jinja": "c\n"}, "c", "c"},
		{files{"chat_template.jinja": "c", "additional_chat_templates/tool_use.jinja": "d"}, "c", "d"},
		{files{config: `{"chat_template":"a"}`, "chat_template.json": `{"chat_template":"e"}`}, "e", "a"},
		{files{"chat_template.json": `{"chat_template":"e"}`}, "e", "e"},
	} {
		e := load(t, Source{Tokenizer: folder(t, c.files)})
		if plain, withTools := decoded(t, e, openai.Chat, plainChat), decoded(t, e, openai.Chat, toolChat); plain != c.plain || withTools != c.withTools {
			t.Errorf("got %q and %q, want %q and %q", plain, withTools, c.plain, c.withTools)
		}
	}
}

func TestVariablesComeFromModelServerAndRequest(t *testing.T) {
	dir := folder(t, files{
		"tokenizer_config.json":   `{"bos_token":{"content":"<a>"},"eos_token":"<old>","pad_token":null,"add_bos_token":true}`,
		"special_tokens_map.json": `{"eos_token":{"content":"<b>"}}`,
		"chat_template.jinja":     "{{ bos_token }} {{ eos_token }} {{ pad_token is defined }} {{ x }} {{ y }}",
	})
	e := load(t, Source{Tokenizer: filepath.Join(dir, "tokenizer.json"), Variables: []byte(`{"x":1,"y":2}`)})
	body := `{"messages":[{"role":"user","content":"Hi"}],"chat_template_kwargs":{"x":null,"y":3}}`
	if got := decoded(t, e, openai.Chat, body); got != "<a> <b> False 1 3" {
		t.Errorf("got %q", got)
	}
}

func TestCompletionsWorkWhereChatsCannot(t *testing.T) {
	for want, cases := range map[string][]files{
		errRenderedByCode.Error(): {
			{"config.json": `{"model_type":"gpt_oss"}`, "chat_template.jinja": "a"},
			{"config.json": `{"architectures":["DeepseekV32ForCausalLM"]}`},
			{"tekken.json": "{}", "consolidated.safetensors": "", "chat_template.jinja": "a"},
		},
		errNoTemplate.Error(): {{}},
		"line 2":              {{"chat_template.jinja": "\n{% if %}"}},
	} {
		for _, content := range cases {
			e := load(t, Source{Tokenizer: folder(t, content)})
			_, err := e.Encode(request(t, openai.Chat, plainChat), testScope)
			if err == nil || !errors.Is(err, e.chatErr) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want %q", err, want)
			}
			if got := decoded(t, e, openai.Completions, `{"prompt":"Hi"}`); got != "Hi" {
				t.Errorf("got %q", got)
			}
		}
	}
}

func TestAnEmptyTemplateFileFailsOnlyChats(t *testing.T) {
	e := load(t, Source{Tokenizer: BuiltinName, ChatTemplate: filepath.Join(folder(t, files{"t.jinja": " \n"}), "t.jinja")})
	if _, err := e.Encode(request(t, openai.Chat, plainChat), testScope); !strings.Contains(fmt.Sprint(err), `t.jinja" is empty`) {
		t.Errorf("got %v", err)
	}
	if got := decoded(t, e, openai.Completions, `{"prompt":"Hi"}`); got != "Hi" {
		t.Errorf("got %q", got)
	}
}

func TestBadSourcesNameTheCause(t *testing.T) {
	dir := folder(t, files{"bad.jinja": "{% endif %}"})
	for want, source := range map[string]Source{
		"no such folder":        {Tokenizer: filepath.Join(dir, "absent")},
		"tokenizer.json is not": {Tokenizer: t.TempDir()},
		"tokenizer.json":        {Tokenizer: folder(t, files{"tokenizer.json": "{", "config.json": "{}"})},
		"tokenizer_config.json": {Tokenizer: folder(t, files{"tokenizer_config.json": "[]"})},
		"bad.jinja":             {Tokenizer: BuiltinName, ChatTemplate: filepath.Join(dir, "bad.jinja")},
		"absent.jinja":          {Tokenizer: BuiltinName, ChatTemplate: "absent.jinja"},
		"template variables":    {Tokenizer: BuiltinName, Variables: []byte("x=1")},
	} {
		if _, err := Load(t.Context(), source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestWrittenBuiltinEncodesTheSame(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "model")
	if err := WriteBuiltin(dir); err != nil {
		t.Fatal(err)
	}
	if got, want := encode(t, load(t, Source{Tokenizer: dir}), openai.Chat, toolChat), encode(t, builtin(), openai.Chat, toolChat); !slices.Equal(got[0].Tokens, want[0].Tokens) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestLoadFromHub(t *testing.T) {
	repository := files{"tokenizer.json": smallTokenizer("", ""), "chat_template.jinja": "from the hub"}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Repo-Commit", strings.Repeat("a", 40))
		data, ok := repository[path.Base(r.URL.Path)]
		if !ok || !strings.HasPrefix(r.URL.Path, "/org/model/resolve/") {
			w.Header().Set("X-Error-Code", "EntryNotFound")
			w.WriteHeader(http.StatusNotFound)
			return
		}
		w.Header().Set("ETag", fmt.Sprintf(`"%x"`, sha256.Sum256([]byte(data))))
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(data))
	}))
	defer server.Close()
	for name, value := range map[string]string{"HF_ENDPOINT": server.URL, "HF_HOME": t.TempDir(), "HF_HUB_CACHE": t.TempDir(), "HF_HUB_OFFLINE": "", "HF_TOKEN": "test"} {
		t.Setenv(name, value)
	}
	if got := decoded(t, load(t, Source{Tokenizer: "org/model@v1"}), openai.Chat, plainChat); got != "from the hub" {
		t.Errorf("got %q", got)
	}
}

// digitsApart is a tokenizer.json that keeps digits apart, although its vocabulary has "12".
const digitsApart = `{"model":{"type":"BPE","vocab":{"1":0,"2":1,"12":2},"merges":["1 2"]},"pre_tokenizer":{"type":"Sequence","pretokenizers":[
	{"type":"Digits","individual_digits":true},{"type":"ByteLevel","add_prefix_space":false,"use_regex":true}]}}`

func TestAChangedFileOrEngineNeverGetsTheOldTokenizer(t *testing.T) {
	for _, c := range []struct {
		before       files
		file, text   string // the change
		engine       string
		old, changed []uint32
	}{
		{files{}, "tokenizer.json", strings.Replace(digitsApart, `"1":0,"2":1`, `"1":1,"2":0`, 1), "", []uint32{0, 1}, []uint32{1, 0}},
		{files{}, "tokenizer_config.json", `{"tokenizer_class":"GPT2Tokenizer"}`, "", []uint32{0, 1}, []uint32{2}},
		{files{"tokenizer_config.json": `{}`}, "special_tokens_map.json", `{"eos_token":"12"}`, "", []uint32{0, 1}, []uint32{2}},
		{files{"tokenizer_config.json": `{"tokenizer_class":"GPT2Tokenizer"}`}, "config.json", `{"model_type":"granite"}`, "", []uint32{2}, []uint32{0, 1}},
		{files{"tokenizer_config.json": `{"tokenizer_class":"GPT2Tokenizer"}`}, "unread", "", sglangName, []uint32{2}, []uint32{0, 1}},
	} {
		c.before["tokenizer.json"] = digitsApart
		dir := folder(t, c.before)
		old := load(t, Source{Tokenizer: dir})
		if err := os.WriteFile(filepath.Join(dir, c.file), []byte(c.text), 0o600); err != nil {
			t.Fatal(err)
		}
		changed := load(t, Source{Tokenizer: dir, Engine: c.engine})
		before, after := old.Tokenizer().Encode(nil, "12", true), changed.Tokenizer().Encode(nil, "12", true)
		if !slices.Equal(before, c.old) || !slices.Equal(after, c.changed) {
			t.Errorf("with a new %s and the engine %q, the ids went from %v to %v", c.file, c.engine, before, after)
		}
	}
}

func TestTokenizerClassReplacesTheFilesSplitting(t *testing.T) {
	for _, c := range []struct {
		config, modelType string
		want              []uint32
	}{
		{`{"tokenizer_class":"PreTrainedTokenizerFast"}`, "llama", []uint32{0, 1}},
		{`{"tokenizer_class":"GPT2Tokenizer"}`, "llama", []uint32{2}},
		{`{"tokenizer_class":"GPT2Tokenizer"}`, "granite", []uint32{0, 1}},
		{`{"tokenizer_class":"LlamaTokenizerFast"}`, "deepseek_v3", []uint32{0, 1}},
		{`{"added_tokens_decoder":{"2":{"content":"12"}}}`, "llama", []uint32{2}},
	} {
		dir := folder(t, files{"tokenizer.json": digitsApart, "tokenizer_config.json": c.config, "config.json": `{"model_type":"` + c.modelType + `"}`})
		if got := load(t, Source{Tokenizer: dir}).Tokenizer().Encode(nil, "12", true); !slices.Equal(got, c.want) {
			t.Errorf("%s, %s: got %v", c.config, c.modelType, got)
		}
	}
}

func TestRealModelsLoadAsInTransformers(t *testing.T) {
	dir, models := parityDir(t), t.TempDir()
	command := exec.CommandContext(t.Context(), dir+"/transformers/bin/python", "testdata/loaded.py", dir+"/tokenizers", models)
	command.Stderr = os.Stderr
	output, err := command.Output()
	if err != nil || len(output) == 0 {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(output)) {
		var want struct {
			Model string
			IDs   map[string][]uint32
		}
		if err := json.Unmarshal([]byte(line), &want); err != nil {
			t.Fatal(err)
		}
		e := load(t, Source{Tokenizer: filepath.Join(models, want.Model)})
		for text, ids := range want.IDs {
			if got := e.Tokenizer().Encode(nil, text, true); !slices.Equal(got, ids) {
				t.Errorf("%s, %q:\n got %v\nwant %v", want.Model, text, got, ids)
				break
			}
		}
	}
}
