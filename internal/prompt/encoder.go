// Package prompt turns a request into the token ids that the engine will make of it, following vLLM:
// its rewriting of messages and tools, the model's chat template, special tokens and truncation.
//
// An Encoder is safe for concurrent use. No error holds text from a request.
package prompt

import (
	"errors"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

var (
	// errRenderedByCode means that the engine builds this model's chat prompts without a template.
	errRenderedByCode = errors.New("the engine renders this model's chats by code, not by a template")
	// errNoTemplate means that the model has no chat template.
	errNoTemplate = errors.New("the model has no chat template")
)

// Prompt is one sequence that the engine will prefill.
type Prompt struct {
	// Tokens are the leading tokens that we can vouch for. They stop at the first image or other media.
	// Prompts of one request may share them, so they must not be changed.
	Tokens []uint32
	// Length is the whole prompt's, estimated past Tokens.
	Length int
	// Exact says that Length should equal the engine's prompt_tokens.
	Exact bool
}

const (
	prefixCacheBytes = 64 << 20
	// tokensPerMedium is a guess at what an image, a sound or a video adds to a prompt.
	tokensPerMedium = 1024
	// maxPooledBytes keeps a huge request from pinning its buffers.
	maxPooledBytes = 16 << 20
)

// Encoder tokenizes the requests of one model.
type Encoder struct {
	tokenizer *tokenizer.Tokenizer
	cache     *tokenizer.PrefixCache
	// leading and trailing count the special tokens that the tokenizer adds around a text.
	leading, trailing int

	template, toolTemplate *chatTemplate // nil if absent
	chatErr                error         // why no chat can be rendered, if so
	variables              *jinja.Dict   // special tokens, then the server's defaults
	// mergeInlineSystem is set if a template refuses a system message after the first message.
	mergeInlineSystem bool
}

func newEncoder(t *tokenizer.Tokenizer) *Encoder {
	bare, wrapped := t.Encode(nil, "a", false), t.Encode(nil, "a", true)
	e := &Encoder{tokenizer: t, cache: tokenizer.NewPrefixCache(t, prefixCacheBytes)}
	if len(bare) > 0 {
		e.leading = max(0, slices.Index(wrapped, bare[0]))
	}
	e.trailing = len(wrapped) - len(bare) - e.leading
	return e
}

// Tokenizer returns the model's tokenizer.
func (e *Encoder) Tokenizer() *tokenizer.Tokenizer { return e.tokenizer }

// input is one prompt before tokenizing.
type input struct {
	text string
	ids  []uint32 // instead of text
	// If media is not zero, only the first known bytes of text precede them.
	media, known int
	// approximate marks text that may differ from the engine's, and detached, text that does not start the prompt.
	approximate, detached bool
	special               bool // whether the tokenizer adds its special tokens
}

// inputs reads the prompts of a request. They last until the job finishes.
func (e *Encoder) inputs(j *job) ([]input, error) {
	read := chatReader(j.req)
	if read == nil {
		return j.plainInputs()
	}
	if e.chatErr != nil {
		return nil, e.chatErr
	}
	c, err := read(e, j)
	if err = errors.Join(j.err, err); err != nil {
		return nil, err
	}
	in, err := e.renderChat(j, c)
	return []input{in}, err
}

// Encode returns the prompts of a request: one, or one for each item of a batch. Text is reused only
// within a scope. An error means that we cannot tell the tokens, not that the engine will refuse.
func (e *Encoder) Encode(req *openai.Request, scope block.Scope) ([]Prompt, error) {
	j := startJob(req)
	defer j.finish()
	if req.Endpoint == openai.Rerank {
		return j.rerank(func(query string) []uint32 { return e.cache.Encode(uint64(scope.Seed()), query, false) })
	}
	inputs, err := e.inputs(j)
	if err != nil {
		return nil, err
	}
	limit := j.truncation()
	if j.err != nil {
		return nil, j.err
	}
	prompts := make([]Prompt, len(inputs))
	for i, in := range inputs {
		prompts[i] = e.truncate(e.encode(in, uint64(scope.Seed())), in, limit)
	}
	return prompts, nil
}

func (e *Encoder) encode(in input, scope uint64) Prompt {
	if in.ids != nil {
		return Prompt{Tokens: in.ids, Length: len(in.ids), Exact: true}
	}
	tokens := e.cache.Encode(scope, in.text, in.special)
	p := Prompt{Length: len(tokens) + in.media*tokensPerMedium, Exact: in.media == 0 && !in.approximate && !in.detached}
	switch {
	case in.detached:
	case in.media > 0:
		// The last token before a medium may merge with what the engine puts in its place.
		before := e.cache.Encode(scope, in.text[:in.known], in.special)
		p.Tokens = before[:max(0, min(commonPrefix(before, tokens), len(before)-1))]
	default:
		p.Tokens = tokens
	}
	return p
}

func commonPrefix[T comparable](a, b []T) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

// Render returns the text that is tokenized for a request with one prompt. Token ids are decoded.
func (e *Encoder) Render(req *openai.Request) (string, error) {
	j := startJob(req)
	defer j.finish()
	inputs, err := e.inputs(j)
	switch {
	case err != nil:
		return "", err
	case len(inputs) != 1:
		return "", errors.New("the request has several prompts")
	case inputs[0].ids != nil:
		return e.tokenizer.Decode(inputs[0].ids), nil
	}
	return strings.Clone(inputs[0].text), nil
}
