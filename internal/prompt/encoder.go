// Package prompt turns a request into the token ids that the engine will make of it, following vLLM:
// its rewriting of messages and tools, the model's chat template, special tokens and truncation.
//
// An Encoder is safe for concurrent use. No error holds text from a request.
package prompt

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

var (
	// ErrRenderedByCode means that the engine builds this model's chat prompts without a template.
	ErrRenderedByCode = errors.New("the engine renders this model's chats by code, not by a template")
	// ErrNoTemplate means that the model has no chat template.
	ErrNoTemplate = errors.New("the model has no chat template")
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

// job is the reading of one request, with buffers that the next one reuses.
type job struct {
	req     *openai.Request
	decoder jinja.Decoder
	err     error // the first field that could not be decoded
	text    []byte
	tokens  []uint32
}

var jobs = sync.Pool{New: func() any { return new(job) }}

func startJob(req *openai.Request) *job {
	j, _ := jobs.Get().(*job)
	j.req, j.err, j.text = req, nil, j.text[:0]
	return j
}

// finish ends the life of every string that the job decoded or rendered.
func (j *job) finish() {
	if len(j.req.Body) <= maxPooledBytes && cap(j.text) <= maxPooledBytes {
		j.req = nil
		j.decoder.Reset()
		jobs.Put(j)
	}
}

// field returns a top-level member, or nil if it is absent or null. Check j.err afterwards.
func (j *job) field(name string) jinja.Value {
	raw := j.req.Field(name)
	if raw == nil {
		return nil
	}
	v, err := j.decoder.Decode(raw)
	if err != nil && j.err == nil {
		j.err = fmt.Errorf("%s: %w", name, err)
	}
	return v
}

// flag reads a member that the engine takes as a boolean.
func (j *job) flag(name string, fallback bool) bool {
	switch v := j.field(name); v {
	case nil:
		return fallback
	case true, 1, "true", "True", "1":
		return true
	case false, 0, "false", "False", "0":
		return false
	}
	if j.err == nil {
		j.err = fmt.Errorf("%s must be a boolean", name)
	}
	return fallback
}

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
		return j.rerank(func(query string) []uint32 { return e.cache.Encode(nil, uint64(scope.Seed()), query, false) })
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
		prompts[i] = e.truncate(e.encode(j, in, uint64(scope.Seed())), in, limit)
	}
	return prompts, nil
}

func (e *Encoder) encode(j *job, in input, scope uint64) Prompt {
	if in.ids != nil {
		return Prompt{Tokens: in.ids, Length: len(in.ids), Exact: true}
	}
	j.tokens = e.cache.Encode(j.tokens[:0], scope, in.text, in.special)
	p := Prompt{Length: len(j.tokens) + in.media*tokensPerMedium, Exact: in.media == 0 && !in.approximate && !in.detached}
	switch {
	case in.detached:
	case in.media > 0:
		// The last token before a medium may merge with what the engine puts in its place.
		before := e.cache.Encode(nil, scope, in.text[:in.known], in.special)
		p.Tokens = before[:max(0, min(commonPrefix(before, j.tokens), len(before)-1))]
	default:
		p.Tokens = slices.Clone(j.tokens)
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

// stringOf shares memory with b.
func stringOf(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }

func asDict(v jinja.Value) *jinja.Dict {
	d, _ := v.(*jinja.Dict)
	return d
}

func asList(v jinja.Value) jinja.List {
	l, _ := v.(jinja.List)
	return l
}

func asString(v jinja.Value) string {
	s, _ := v.(string)
	return s
}

// object builds a dict from keys and values in turn.
func object(pairs ...jinja.Value) *jinja.Dict {
	d := jinja.NewDict(len(pairs) / 2)
	for i := 0; i+1 < len(pairs); i += 2 {
		d.Set(asString(pairs[i]), pairs[i+1])
	}
	return d
}

// setPresent copies the members of from that are not null.
func setPresent(d, from *jinja.Dict, keys ...string) *jinja.Dict {
	for _, key := range keys {
		if v := from.At(key); v != nil {
			d.Set(key, v)
		}
	}
	return d
}
