package prompt

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// Engines load a tokenizer through transformers, which since version 5 does not always follow
// tokenizer.json. For some classes it takes only the vocabulary, the merges and the post-processor
// from the file, and builds the rest in code. SmolLM2 loses its splitting of digits that way.
// SGLang then undoes some of that. This file makes the same changes to the JSON.

// followsFile lists the model types whose tokenizer.json is used whatever class they declare.
var followsFile = strings.Fields(`
	arctic aria ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe got_ocr2
	gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm
	internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear llava llava_next mimo_v2_flash minicpm3 minicpm_ocr
	minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3 mistral_large4 mixtral
	modernbert molmo molmo2 nemotron olmo2 olmo3 olmo_hybrid opencua paddleocr_vl persimmon phi3 phi3_v phimoe
	pixtral smolvlm stablelm step3_vl step3p7 step5 step5_vl vipllava voxtral`)

const (
	qwen2Split  = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	qwen35Split = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
)

// tokenizerClass returns the class that transformers picks, or "" if the file alone decides.
func tokenizerClass(tokenizerConfig, modelConfig *jinja.Dict) string {
	switch modelType := asString(modelConfig.At("model_type")); {
	case modelType == "qwen2":
		return "Qwen2Tokenizer"
	case strings.HasPrefix(modelType, "qwen3_5"), modelType == "qwen4_exp":
		return "Qwen3_5Tokenizer"
	case slices.Contains(followsFile, modelType), tokenizerConfig.At("auto_map") != nil:
		return ""
	}
	return declaredClass(tokenizerConfig, modelConfig)
}

func declaredClass(tokenizerConfig, modelConfig *jinja.Dict) string {
	declared := cmp.Or(asString(tokenizerConfig.At("tokenizer_class")), asString(modelConfig.At("tokenizer_class")))
	return strings.TrimSuffix(declared, "Fast")
}

// members is a JSON object whose values stay as text, because a vocabulary is megabytes.
type members map[string]jsontext.Value

func (m members) set(key, format string, args ...any) { m[key] = fmt.Appendf(nil, format, args...) }

var lenientJSON = jsontext.AllowDuplicateNames(true)

// readMembers returns the members of an object, which share its memory, or nil if it is not one.
func readMembers(object []byte) members {
	d, m := jsontext.NewDecoder(bytes.NewBuffer(object), lenientJSON), members{}
	if open, _ := d.ReadToken(); open.Kind() != '{' {
		return nil
	}
	for d.PeekKind() == '"' {
		token, _ := d.ReadToken() // after an error the end of the object is not found
		name := token.String()
		value, _ := d.ReadValue()
		m[name] = object[int(d.InputOffset())-len(value) : d.InputOffset()]
	}
	if end, _ := d.ReadToken(); end.Kind() != '}' || len(bytes.TrimSpace(object[d.InputOffset():])) > 0 {
		return nil
	}
	return m
}

// marshal gives equal objects the same text. Its buffer never grows, which would leave several times its size in garbage.
func (m members) marshal() ([]byte, error) {
	size := 0
	for name, value := range m {
		size += len(name) + len(value) + len(`"":,`)
	}
	out := bytes.NewBuffer(make([]byte, 0, size+size/4)) // the library grows a buffer that is nearly full
	err := json.MarshalWrite(out, m, lenientJSON, json.Deterministic(true))
	return out.Bytes(), err
}

// asLoaded returns the tokenizer.json that behaves as the loaded tokenizer does.
func (m *model) asLoaded(data []byte) ([]byte, error) {
	file := readMembers(data)
	if file == nil {
		return data, nil // the tokenizer reports what is wrong with its file
	}
	if err := file.addTokens(asDict(m.tokenizerConfig.At("added_tokens_decoder")), m.specialTokens); err != nil {
		return nil, fmt.Errorf("added_tokens: %w", err)
	}
	class, original := tokenizerClass(m.tokenizerConfig, m.config), maps.Clone(file)
	if m.sglang && class == "" && m.tokenizerConfig.At("auto_map") == nil { // it insists on a class where transformers does not
		class = declaredClass(m.tokenizerConfig, nil)
	}
	if file.rebuild(class, m.tokenizerConfig) {
		model := readMembers(file["model"])
		if model == nil {
			return data, nil // as above
		}
		delete(model, "ignore_merges")
		var err error
		if file["model"], err = model.marshal(); err != nil {
			return nil, err
		}
	}
	// A multimodal model's tokenizer comes from its processor, and is loaded again only if it has no class.
	if m.sglang && (class == "" || !m.multimodalInSGLang()) {
		file.restoreSteps(original)
	}
	if m.sglang {
		file.restoreBOS(m.tokenizerConfig, asString(m.specialTokens.At("bos_token")))
	}
	return file.marshal() // equal tokenizers are told by their text
}

// restoreSteps puts the file's own steps back where a class has built another type of pre-tokenizer, as SGLang does.
func (m members) restoreSteps(original members) {
	typeOf := func(file members) string {
		var step struct {
			Type string `json:"type"`
		}
		_ = json.Unmarshal(file["pre_tokenizer"], &step, lenientJSON) // one that is absent has no type
		return step.Type
	}
	if before := typeOf(original); before == "" || before == typeOf(m) {
		return
	}
	m["pre_tokenizer"] = original["pre_tokenizer"]
	delete(m, "normalizer")
	if normalizer, ok := original["normalizer"]; ok {
		m["normalizer"] = normalizer
	}
}

// bosClasses are those whose add_bos_token SGLang obeys, though transformers no longer does.
var bosClasses = strings.Fields(`
	LlamaTokenizer LlamaTokenizerFast CodeLlamaTokenizer CodeLlamaTokenizerFast GemmaTokenizer GemmaTokenizerFast CohereTokenizerFast`)

// restoreBOS makes the post-processor add the BOS token and nothing else, where SGLang does.
func (m members) restoreBOS(config *jinja.Dict, bos string) {
	if !slices.Contains(bosClasses, asString(config.At("tokenizer_class"))) || config.At("add_bos_token") == false {
		return
	}
	var added []addedToken
	_ = json.Unmarshal(m["added_tokens"], &added) // addTokens wrote them
	i := slices.IndexFunc(added, func(token addedToken) bool { return token.Content == bos })
	if i < 0 {
		return
	}
	m.set("post_processor", `{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"bos"}},{"Sequence":{"id":"A"}}],
		"special_tokens":{"bos":{"ids":[%d]}}}`, added[i].ID)
}

// rebuild replaces the steps that a class builds in code, and reports whether it is such a class.
// Gemma's class builds what its files say anyway.
func (m members) rebuild(class string, config *jinja.Dict) bool {
	prefixSpace := config.At("add_prefix_space")
	switch class {
	case "XLMRobertaTokenizer":
		m.set("pre_tokenizer", `{"type":"Sequence","pretokenizers":[{"type":"WhitespaceSplit"},
			{"type":"Metaspace","replacement":"▁","add_prefix_space":%t}]}`, prefixSpace != false)
	case "GPT2Tokenizer", "RobertaTokenizer":
		delete(m, "normalizer")
		m.set("pre_tokenizer", `{"type":"ByteLevel","add_prefix_space":%t,"use_regex":true}`, prefixSpace == true)
	case "Qwen2Tokenizer", "Qwen3_5Tokenizer":
		split := map[string]string{"Qwen2Tokenizer": qwen2Split, "Qwen3_5Tokenizer": qwen35Split}[class]
		m.set("normalizer", `{"type":"NFC"}`)
		m.set("pre_tokenizer", `{"type":"Sequence","pretokenizers":[
			{"type":"Split","pattern":{"Regex":%q},"behavior":"Isolated"},
			{"type":"ByteLevel","add_prefix_space":%t,"use_regex":false}]}`, split, prefixSpace == true)
	case "LlamaTokenizer":
		if bytes.Contains(m["pre_tokenizer"], []byte(`"ByteLevel"`)) {
			return false // DeepSeek and others declare this class wrongly, and transformers notices
		}
		scheme := "first"
		if prefixSpace == false {
			scheme = "never"
		} else if config.At("legacy") == true {
			scheme = "always"
		}
		delete(m, "normalizer")
		m.set("pre_tokenizer", `{"type":"Metaspace","replacement":"▁","prepend_scheme":%q,"split":false}`, scheme)
	default:
		return false
	}
	return true
}

type addedToken struct {
	ID         int    `json:"id"`
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	LStrip     bool   `json:"lstrip"`
	RStrip     bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"`
	Special    bool   `json:"special"`
}

// addTokens applies tokenizer_config.json's added tokens, which may be more than the file's or have
// other flags, and then the named special tokens that are still missing.
func (m members) addTokens(configured, named *jinja.Dict) (err error) {
	var tokens, extra []addedToken
	if raw, ok := m["added_tokens"]; ok {
		if err := json.Unmarshal(raw, &tokens, lenientJSON); err != nil {
			return err
		}
	}
	for key, v := range configured.All() {
		d := asDict(v)
		id, _ := strconv.Atoi(key)
		special := d.At("special") == true
		extra = append(extra, addedToken{
			ID: id, Content: asString(d.At("content")), Special: special,
			SingleWord: d.At("single_word") == true, LStrip: d.At("lstrip") == true, RStrip: d.At("rstrip") == true,
			Normalized: d.At("normalized") == true || d.At("normalized") == nil && !special,
		})
	}
	slices.SortStableFunc(extra, func(a, b addedToken) int { return cmp.Compare(a.ID, b.ID) })
	places := map[string]int{}
	for i, token := range tokens {
		places[token.Content] = i
	}
	add := func(token addedToken, replace bool) {
		if i, ok := places[token.Content]; !ok && token.Content != "" {
			places[token.Content], tokens = len(tokens), append(tokens, token)
		} else if ok && replace {
			tokens[i] = token
		}
	}
	for _, token := range extra {
		add(token, true)
	}
	for _, content := range named.All() {
		add(addedToken{Content: asString(content), Special: true}, false)
	}
	m["added_tokens"], err = json.Marshal(tokens)
	return err
}
