package prompt

import (
	"errors"
	"slices"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// truncation is what a request asks to be cut from long prompts.
type truncation struct {
	tokens   int // to keep; 0 for all, and -1 for as many as the model's context holds
	keepEnd  bool
	explicit bool // the request named the side
}

func (j *job) truncation() truncation {
	switch j.req.Endpoint {
	case openai.Chat, openai.Completions, openai.Embeddings, openai.Classify, openai.Pooling:
	case openai.Responses:
		if j.field("truncation") == "auto" {
			return truncation{tokens: -1}
		}
		return truncation{}
	default:
		return truncation{}
	}
	side := asString(j.field("truncation_side"))
	t := truncation{explicit: side != "", keepEnd: side == "left" || side == "" && j.req.Endpoint.Generates()}
	if v := j.field("truncate_prompt_tokens"); v != nil {
		if t.tokens, _ = v.(int); t.tokens == 0 || t.tokens < -1 {
			j.err = errors.New("truncate_prompt_tokens must be -1 or a positive integer")
		}
	}
	return t
}

func (e *Encoder) truncate(p Prompt, in input, t truncation) Prompt {
	if t.tokens != 0 && p.Media != nil {
		p.Media.Approximate = true // its true length may be over the limit
	}
	switch {
	case t.tokens == 0:
		return p
	case t.tokens < 0: // we do not know the context's length
		p.Exact = false
		return p
	case p.Length <= t.tokens:
		return p
	case len(p.Tokens) < p.Length:
		return Prompt{Length: t.tokens, Detached: p.Detached}
	}
	// Without a side the tokenizer does the cutting, and keeps its special tokens.
	head, tail := 0, 0
	if in.special && !t.explicit && t.tokens >= e.leading+e.trailing {
		head, tail = e.leading, e.trailing
	}
	if t.keepEnd {
		tail = t.tokens - head
	} else {
		head = t.tokens - tail
	}
	p.Tokens, p.Length = slices.Delete(p.Tokens, head, p.Length-tail), t.tokens
	return p
}
