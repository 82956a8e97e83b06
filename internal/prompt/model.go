package prompt

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/hub"
	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

// model reads the files of a folder or a repository, and keeps the first failure.
type model struct {
	sglang                                 bool // whose way of loading to follow
	tokenizer                              *sharedTokenizer
	config, tokenizerConfig, specialTokens *jinja.Dict

	// locate returns a file's path. A missing file matches fs.ErrNotExist, here or when it is read.
	locate func(name string) (string, error)
	// names lists the top-level files, as far as they are known.
	names func() []string
	// embedded replaces locate for the built-in model.
	embedded  map[string][]byte
	filesRead digest // of the names and contents so far
	err       error
}

var hubID = regexp.MustCompile(`^\w[\w.-]*(/\w[\w.-]*)?(@.+)?$`)

func openModel(ctx context.Context, name string, sglang bool) (*model, error) {
	m, file := &model{sglang: sglang}, "tokenizer.json"
	switch info, err := os.Stat(name); {
	case name == BuiltinName:
		m.tokenizer, m.embedded = newSharedTokenizer(tokenizer.Builtin(), digest{}), builtinFiles()
		m.names = func() []string { return nil }
		m.readConfigs()
		return m, nil
	case err == nil && info.IsDir():
		m.useFolder(name)
	case err == nil:
		m.useFolder(filepath.Dir(name))
		file = filepath.Base(name)
	case hubID.MatchString(name) && !strings.HasSuffix(name, ".json"):
		m.useHub(ctx, name)
	default:
		return nil, errors.New("no such folder or file, and not a Hugging Face id such as Qwen/Qwen3-8B")
	}
	return m, m.readTokenizer(file)
}

func (m *model) readTokenizer(file string) error {
	path, err := m.locate(file)
	if err == nil {
		m.readConfigs()
	}
	// Downloads are over. What follows takes several times the file's size, so models take turns.
	inUse.Lock()
	defer inUse.Unlock()
	data := m.readLocated(file, path, err)
	if data == nil && m.err == nil {
		return fmt.Errorf("%s is not there: name a folder or a Hugging Face model that has one", file)
	}
	if m.err != nil {
		return m.err
	}
	// Each worker that joins has the files read again, and rewriting them takes several times their size.
	origin := origin{m.filesRead, m.sglang}
	if m.tokenizer = lastMadeFrom(origin); m.tokenizer != nil {
		return nil
	}
	if m.tokenizerConfig != nil || m.config != nil {
		data, m.err = m.asLoaded(data)
	}
	if m.err == nil {
		const large = 1 << 20
		wasLarge := len(data) > large
		if m.tokenizer, m.err = shareTokenizer(data, origin); wasLarge {
			runtime.GC() // or the heap may grow to a multiple of what parsing held
		}
	}
	return m.err
}

func (m *model) readConfigs() {
	m.config, m.tokenizerConfig = m.readObject("config.json"), m.readObject("tokenizer_config.json")
	m.specialTokens = &jinja.Dict{}
	m.addSpecialTokens(m.tokenizerConfig)
	if m.tokenizerConfig.At("added_tokens_decoder") == nil { // only older models need the other file
		m.addSpecialTokens(m.readObject("special_tokens_map.json"))
	}
}

func (m *model) useFolder(dir string) {
	m.locate = func(name string) (string, error) { return filepath.Join(dir, name), nil }
	m.names = func() (names []string) {
		entries, _ := os.ReadDir(dir) // reading the tokenizer reports a folder that cannot be read
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		return names
	}
}

func (m *model) useHub(ctx context.Context, id string) {
	client := hub.FromEnv()
	repo, revision, _ := strings.Cut(id, "@")
	m.locate = func(name string) (string, error) {
		path, err := client.Download(ctx, repo, revision, name)
		if errors.Is(err, hub.ErrNotFound) {
			return "", fs.ErrNotExist
		}
		return path, err
	}
	m.names = func() (names []string) {
		_, files, _ := client.List(ctx, repo, revision) // a cached model must load without the hub
		for _, file := range files {
			names = append(names, file.Path)
		}
		return names
	}
}

// read returns nil for a file that is not there.
func (m *model) read(name string) (data []byte) {
	if m.embedded != nil || m.err != nil {
		return m.embedded[name]
	}
	path, err := m.locate(name)
	return m.readLocated(name, path, err)
}

// readLocated is read for what locate has returned.
func (m *model) readLocated(name, path string, err error) (data []byte) {
	if err == nil {
		data, err = os.ReadFile(path)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		m.err = err
	}
	m.filesRead = sha256.Sum256(fmt.Appendf(nil, "%x %x %s", m.filesRead, sha256.Sum256(data), name))
	return data
}

func (m *model) readObject(name string) *jinja.Dict {
	data := m.read(name)
	if data == nil {
		return nil
	}
	d, err := decodeObject(data)
	if err != nil {
		m.err = fmt.Errorf("%s: %w", name, err)
	}
	return d
}

func decodeObject(data []byte) (*jinja.Dict, error) {
	v, err := new(jinja.Decoder).Decode(data)
	if err == nil && asDict(v) == nil {
		err = errors.New("not a JSON object")
	}
	return asDict(v), err
}

// addSpecialTokens collects bos_token and its like, which are template variables too.
func (m *model) addSpecialTokens(config *jinja.Dict) {
	for name, v := range config.All() {
		if name == "extra_special_tokens" || name == "model_specific_special_tokens" {
			m.addSpecialTokens(asDict(v))
		}
		if token := asDict(v); token != nil {
			v = token.At("content")
		}
		if _, ok := v.(string); ok && strings.HasSuffix(name, "_token") {
			m.specialTokens.Set(name, v)
		}
	}
}

// templates returns the sources for requests without tools and, if it differs, for those with them.
func (m *model) templates() (plain, withTools string) {
	plain, withTools = string(m.read("chat_template.jinja")), string(m.read("additional_chat_templates/tool_use.jinja"))
	if plain == "" && withTools == "" {
		switch given := m.tokenizerConfig.At("chat_template").(type) {
		case string:
			plain = given
		case *jinja.Dict:
			plain, withTools = asString(given.At("default")), asString(given.At("tool_use"))
		case jinja.List:
			named := map[string]string{}
			for _, item := range given {
				named[asString(asDict(item).At("name"))] = asString(asDict(item).At("template"))
			}
			plain, withTools = named["default"], named["tool_use"]
		}
	}
	// A multimodal model's processor has a template of its own, which vLLM prefers when there are no tools.
	if processor := asString(m.readObject("chat_template.json").At("chat_template")); processor != "" {
		if withTools == "" {
			withTools = plain
		}
		plain = processor
	}
	return plain, withTools
}

// codeRendered matches the architectures for which vLLM has a renderer in code.
var codeRendered = regexp.MustCompile(`^(GptOss|DeepseekV32|DeepseekV41?|KimiK31?|MoonshotKimia|HYV4VL|Inkling\w*)For|^Alpamayo2Super$`)

// codeRenderedInSGLang does the same for SGLang.
var codeRenderedInSGLang = regexp.MustCompile(`DeepseekV4|KimiK3|ErgoForCausalLM|Inkling|Ernie5_5`)

var mistralFamily = regexp.MustCompile(`^(mistral|ministral|mixtral|pixtral|voxtral)`)

func (m *model) architecture() string {
	if architectures := asList(m.config.At("architectures")); len(architectures) > 0 {
		return asString(architectures[0])
	}
	return ""
}

// textOnlyInSGLang matches the multimodal architectures that SGLang serves as text models, unless it has --enable-multimodal.
var textOnlyInSGLang = regexp.MustCompile(`^(Gemma3|Llama4|Step3VL)ForConditionalGeneration$`)

func (m *model) multimodalInSGLang() bool {
	hasPart := slices.ContainsFunc([]string{"text_config", "vision_config", "audio_config"}, func(part string) bool { return m.config.At(part) != nil })
	return hasPart && !textOnlyInSGLang.MatchString(m.architecture())
}

func (m *model) renderedByCode() bool {
	architecture := m.architecture()
	if m.sglang {
		return codeRenderedInSGLang.MatchString(architecture)
	}
	if codeRendered.MatchString(architecture) || m.config.At("model_type") == "gpt_oss" {
		return true
	}
	// vLLM serves a model in Mistral's own format through Mistral's library.
	if kind := asString(m.config.At("model_type")); kind != "" && !mistralFamily.MatchString(kind) {
		return false // and spare the hub a listing
	}
	names := m.names()
	has := func(pattern string) bool {
		return slices.ContainsFunc(names, func(name string) bool {
			ok, _ := filepath.Match(pattern, name)
			return ok
		})
	}
	return has("consolidated*.safetensors") && (has("tekken.json") || has("tokenizer.model.v*"))
}
