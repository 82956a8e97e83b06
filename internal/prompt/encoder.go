// Package prompt turns a request into the token ids that the engine will make of it, following vLLM or SGLang:
// the engine's rewriting of messages and tools, the model's chat template, special tokens and truncation.
//
// An Encoder is safe for concurrent use. No error holds text from a request.
package prompt

import (
	"errors"
	"math"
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
	// Media says what follows Tokens, if they stop at media.
	Media *Media
	// Detached says that the engine puts a stored conversation in front. Length then counts only what is added to it.
	Detached bool
}

// maxPooledBytes keeps a huge request from pinning its buffers.
const maxPooledBytes = 16 << 20

// Encoder tokenizes the requests of one model, as one kind of engine does.
type Encoder struct {
	*sharedTokenizer
	sglang bool
	// specialInChats is set where SGLang tokenizes a rendered chat again as plain text, which can add a second BOS.
	specialInChats bool

	template, toolTemplate *chatTemplate // nil if absent
	chatErr                error         // why no chat can be rendered, if so
	variables              *jinja.Dict   // special tokens, then the server's defaults
	// mergeInlineSystem is set if a template refuses a system message after the first message.
	mergeInlineSystem bool
	parsesReasoning   bool
	harmony           bool // the model is gpt-oss
}

// Tokenizer returns the model's tokenizer.
func (e *Encoder) Tokenizer() *tokenizer.Tokenizer { return e.tokenizer }

// input is one prompt before tokenizing.
type input struct {
	text string
	ids  []uint32 // instead of text
	// answerStart follows text, but is tokenized apart from it.
	answerStart string

	media  []*jinja.Dict
	marked string // text again, with a mark for each of media
	// lacksPlaceholders says that text has nothing in the places of media.
	lacksPlaceholders bool

	// approximate marks text that may differ from the engine's, and detached, text that does not start the prompt.
	approximate, detached bool
	special               bool // whether the tokenizer adds its special tokens
}

// inputs reads the prompts of a request. They last until the job finishes.
func (e *Encoder) inputs(j *job) ([]input, error) {
	if !holdsChat(j.req) {
		return j.plainInputs(e.sglang || j.flag("add_special_tokens", true))
	}
	if e.sglang && j.req.Endpoint == openai.Chat {
		if ids, given := parseIDs(j.req.Field("input_ids")); given {
			return []input{{ids: ids}}, nil
		}
	}
	if e.chatErr != nil {
		return nil, e.chatErr
	}
	c, err := e.readChat(j)
	if err != nil || j.err != nil {
		return nil, errors.Join(j.err, err)
	}
	if len(c.messages) == 0 {
		return nil, errors.New("messages must be a list that is not empty")
	}
	render := e.renderVLLMChat
	if e.sglang {
		render = e.renderSGLangChat
	}
	in, err := render(j, c)
	return []input{in}, err
}

// Encode returns the prompts of a request: one, or one for each item of a batch. Text is reused only
// within a scope. An error means that we cannot tell the tokens, not that the engine will refuse.
func (e *Encoder) Encode(req *openai.Request, scope block.Scope) ([]Prompt, error) {
	return e.EncodeWithin(req, scope, Limits{Context: math.MaxInt32, TextBytes: math.MaxInt32})
}

// EncodeWithin is Encode for a request that may be of any size.
func (e *Encoder) EncodeWithin(req *openai.Request, scope block.Scope, limits Limits) ([]Prompt, error) {
	j := startJob(req)
	defer j.finish()
	j.limits = limits
	if req.Endpoint.TakesPairs() {
		return j.pairs(func(query string) []uint32 {
			tokens, _, _ := e.encodeWithin(j, uint64(scope.Seed()), query, false)
			return tokens
		})
	}
	inputs, err := e.inputs(j)
	if err != nil {
		return nil, err
	}
	var limit truncation
	if !e.sglang {
		limit = j.truncation()
	}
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
	tokens, length, whole := e.encodeWithin(j, scope, in.text, in.special)
	if whole && in.answerStart != "" {
		var answer []uint32
		answer, length, whole = e.encodeWithin(j, scope, in.answerStart, true)
		tokens, length = append(tokens, e.withoutBOS(answer)...), len(tokens)+length
	}
	if !whole {
		if in.detached || len(in.media) > 0 {
			tokens = nil
		}
		return Prompt{Tokens: tokens, Length: length + len(in.media)*TokensPerMediaItem, Detached: in.detached}
	}
	p := Prompt{Length: len(tokens) + len(in.media)*TokensPerMediaItem, Detached: in.detached}
	switch {
	case in.detached:
	case len(in.media) > 0:
		e.encodeMedia(j, &p, in, tokens, scope)
	default:
		p.Tokens, p.Exact = tokens, !in.approximate
	}
	return p
}

func (e *Encoder) withoutBOS(tokens []uint32) []uint32 {
	bos := e.tokenizer.Encode(nil, asString(e.variables.At("bos_token")), false)
	if len(tokens) > 0 && slices.Equal(tokens[:1], bos) {
		return tokens[1:]
	}
	return tokens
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
	return strings.Clone(inputs[0].text) + strings.Clone(inputs[0].answerStart), nil
}
