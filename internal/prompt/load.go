package prompt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
)

// Source says where a model's tokenizer and chat template are.
type Source struct {
	// Tokenizer is a model's folder, the path of a tokenizer.json, BuiltinName,
	// or a Hugging Face id with an optional @revision.
	Tokenizer string
	// ChatTemplate is an optional file that replaces the model's templates, like vLLM's --chat-template.
	ChatTemplate string
	// Variables is an optional JSON object, like vLLM's --default-chat-template-kwargs.
	Variables []byte

	// Engine names the engine to follow. Every one but SGLang is taken to do as vLLM does.
	Engine string
	// TemplateText is the chat template that the engine says it uses, if it says. ChatTemplate wins over it.
	TemplateText string
	// TemplateFile is the file that the engine says it took its template from. If that cannot be used, only chats fail.
	TemplateFile string
	// ParsesReasoning says that the engine runs with a reasoning parser, without which SGLang drops earlier thinking.
	ParsesReasoning bool

	preloaded chan *Encoder // holds one until Load takes it
}

// Preload loads the files now, and keeps the result for the next Load of this source, which must not change meanwhile.
func (s *Source) Preload(ctx context.Context) error {
	encoder, err := Load(ctx, *s)
	if err == nil {
		s.preloaded = make(chan *Encoder, 1)
		s.preloaded <- encoder
	}
	return err
}

const sglangName = "sglang"

// Load reads a model's files, from the hub if need be. If the model's own chat template cannot be
// used, the Encoder still serves requests without messages, and fails the others with the reason.
func Load(ctx context.Context, source Source) (*Encoder, error) {
	select {
	case encoder := <-source.preloaded:
		return encoder, nil
	default:
	}
	m, err := openModel(ctx, source.Tokenizer, source.Engine == sglangName)
	if err != nil {
		return nil, fmt.Errorf("tokenizer %q: %w", source.Tokenizer, err)
	}
	e := &Encoder{sharedTokenizer: m.tokenizer, sglang: m.sglang, parsesReasoning: m.sglang && source.ParsesReasoning}
	e.configure(m)
	if m.err != nil {
		return nil, fmt.Errorf("tokenizer %q: %w", source.Tokenizer, m.err)
	}
	// An engine that was given no template reports its tokenizer's, which may be only one of the model's.
	own := []string{"", e.template.source(), e.toolTemplate.source()}
	if !slices.Contains(own, source.TemplateText) && !errors.Is(e.chatErr, errRenderedByCode) {
		e.useTemplates(source.TemplateText, "")
	}
	if source.ChatTemplate != "" {
		if err := e.replaceTemplate(source.ChatTemplate); err != nil {
			return nil, fmt.Errorf("chat template %q: %w", source.ChatTemplate, err)
		}
	} else if source.TemplateFile != "" && e.replaceTemplate(source.TemplateFile) != nil {
		// The cause may quote the file, which the operator did not choose.
		e.template, e.toolTemplate = nil, nil
		e.chatErr = fmt.Errorf("the engine's chat template %q cannot be read or parsed; --chat-template shows why", source.TemplateFile)
	}
	if len(source.Variables) > 0 {
		variables, err := decodeObject(slices.Clone(source.Variables))
		if err != nil {
			return nil, fmt.Errorf("template variables: %w", err)
		}
		for name, v := range variables.All() {
			e.variables.Set(name, v)
		}
	}
	e.mergeInlineSystem = e.refusesInlineSystem(e.template) || e.toolTemplate != nil && e.refusesInlineSystem(e.toolTemplate)
	return e, nil
}

// Equal reports whether two encoders make the same tokens of every request.
func (e *Encoder) Equal(other *Encoder) bool {
	return e.digest == other.digest && e.sglang == other.sglang && e.parsesReasoning == other.parsesReasoning &&
		e.specialInChats == other.specialInChats && e.harmony == other.harmony && (e.chatErr == nil) == (other.chatErr == nil) &&
		e.template.source() == other.template.source() && e.toolTemplate.source() == other.toolTemplate.source() &&
		reflect.DeepEqual(e.variables, other.variables)
}

func (e *Encoder) configure(m *model) {
	e.variables, e.harmony = m.specialTokens, m.config.At("model_type") == "gpt_oss"
	e.specialInChats = m.sglang && m.multimodalInSGLang()
	if m.renderedByCode() {
		e.chatErr = errRenderedByCode
		return
	}
	e.useTemplates(m.templates())
}

func (e *Encoder) useTemplates(plain, withTools string) {
	e.chatErr = nil
	if e.sglang { // it has one template for all requests
		plain, withTools = cmp.Or(plain, withTools), ""
	}
	if plain == "" && withTools == "" {
		e.chatErr = errNoTemplate
	}
	parse := func(source string) *chatTemplate {
		if source == "" {
			return nil
		}
		t, err := e.parseTemplate(source)
		if err != nil {
			e.chatErr = fmt.Errorf("the model's chat template: %w", err)
		}
		return t
	}
	e.template, e.toolTemplate = parse(plain), parse(withTools)
}

// replaceTemplate also overrides errRenderedByCode: whoever names a template knows what the engine uses.
func (e *Encoder) replaceTemplate(path string) error {
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	text := string(source)
	if e.sglang { // it edits a file's text, though not a model's own template
		text = strings.ReplaceAll(strings.Trim(text, "\n"), `\n`, "\n")
	}
	e.template, err = e.parseTemplate(text)
	e.toolTemplate, e.chatErr = nil, nil
	if strings.TrimSpace(text) == "" { // every chat would have the same tokens
		e.chatErr = fmt.Errorf("the chat template %q is empty", path)
	}
	return err
}
