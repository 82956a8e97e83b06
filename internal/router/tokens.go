package router

import (
	"context"
	"runtime"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/prompt"
)

// TokenSource says where a request's tokens came from.
type TokenSource string

// The sources, best first.
const (
	FromCaller    TokenSource = "caller"
	FromTokenizer TokenSource = "tokenizer"
	FromEngine    TokenSource = "engine"
	FromBytes     TokenSource = "bytes" // pseudo-tokens, which match predictions and never events
)

const (
	// Bodies this large take turns at the tokenizer, which bounds its memory and leaves cores for streams.
	largeBodyBytes = 256 << 10
	tokenizerWait  = 2 * time.Second
)

func tokenizerSlots() int { return runtime.GOMAXPROCS(0) }

// tokenized is a request's prompts, as well as they could be had.
type tokenized struct {
	prompts []prompt.Prompt
	source  TokenSource
	guessed bool // they are probably not the engine's tokens
	// ownCount is what our tokenizer says the engine's prompt_tokens will be; 0 if it cannot say.
	ownCount int
}

// tokenize never fails: it falls back on the engine, and then on the request's bytes.
func (r *Router) tokenize(ctx context.Context, m *model, body *openai.Request, scope block.Scope) tokenized {
	if !body.Endpoint.RunsModel() {
		return tokenized{prompts: []prompt.Prompt{{Length: 1}}, source: FromBytes}
	}
	own := tokenized{prompts: r.encode(ctx, m, body, scope), source: FromTokenizer}
	if len(own.prompts) > 0 && !slices.ContainsFunc(own.prompts, func(p prompt.Prompt) bool { return !p.Exact }) {
		for _, p := range own.prompts {
			own.ownCount += p.Length
		}
	}
	if len(own.prompts) > 0 && !m.tokensDiffer.Load() {
		return own
	}
	if ids, ok := openai.TokenPrompts(body); ok {
		return tokenized{prompts: exactPrompts(ids), source: FromCaller}
	}
	if ids := r.render(ctx, m, body); len(ids) > 0 {
		return tokenized{prompts: exactPrompts(ids), source: FromEngine, ownCount: own.ownCount}
	}
	if own.guessed = true; len(own.prompts) > 0 {
		return own
	}
	estimate := prompt.Estimate(body)
	if len(estimate) == 0 {
		estimate = []prompt.Prompt{{Length: len(body.Body) / 4}}
	}
	return tokenized{prompts: estimate, source: FromBytes, guessed: true}
}

func exactPrompts(ids [][]uint32) []prompt.Prompt {
	prompts := make([]prompt.Prompt, len(ids))
	for i, tokens := range ids {
		prompts[i] = prompt.Prompt{Tokens: tokens, Length: len(tokens), Exact: true}
	}
	return prompts
}

func (r *Router) encode(ctx context.Context, m *model, body *openai.Request, scope block.Scope) []prompt.Prompt {
	encoder := m.encoder.Load()
	if encoder == nil {
		return nil
	}
	if len(body.Body) >= largeBodyBytes {
		select {
		case r.tokenizing <- struct{}{}:
			defer func() { <-r.tokenizing }()
		case <-time.After(tokenizerWait):
			return nil
		case <-ctx.Done():
			return nil
		}
	}
	prompts, err := encoder.Encode(body, scope)
	if err != nil {
		m.complaints.Do(func() {
			r.log.Info("a request cannot be tokenized here, so the engine or its bytes stand in", zap.String("model", m.name), zap.Error(err))
		})
		return nil
	}
	return prompts
}
