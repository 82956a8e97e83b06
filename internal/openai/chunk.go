package openai

import (
	"bytes"
	"math"
	"strconv"
	"strings"
)

// Span is a stretch of a JSON text. The zero value is none.
type Span struct{ Start, End int }

// In returns the stretch of data.
func (s Span) In(data []byte) []byte { return data[s.Start:s.End] }

// Chunk is what one event of a chat or completions stream says of its first choice.
// A span is empty if its member is absent or null.
type Chunk struct {
	HasChoice, HasRole, HasToolCall, HasLogprobs, Finished bool
	// Aborted says that the engine gave the answer up, as it does when it shuts down.
	Aborted bool
	// MayBeError is false if ReportsError need not be asked.
	MayBeError bool

	Text, Reasoning          Span // inside the quotes, so still escaped
	TokenIDs, PromptTokenIDs Span // vLLM's lists, with their brackets
	ID, Created, Usage       Span
}

// HasOutput reports whether the chunk shows a client anything but a role.
func (c *Chunk) HasOutput() bool {
	return c.Text != Span{} || c.Reasoning != Span{} || c.HasToolCall || c.HasLogprobs || c.Finished
}

var abortReason = []byte(`"abort"`)

// IsAborted reports whether an engine gave up a choice of an unstreamed answer.
func IsAborted(reply []byte) bool {
	for at := valueAfter(reply, finishKey, 0); at >= 0; at = valueAfter(reply, finishKey, at) {
		if bytes.HasPrefix(reply[at:], abortReason) {
			return true
		}
	}
	return false
}

// isText reports whether JSON starts with a string that is not empty.
func isText(data []byte) bool { return len(data) > 1 && data[0] == '"' && data[1] != '"' }

// ReadChunk takes an event's data apart, as far as it is valid. It allocates nothing.
func ReadChunk(data []byte) (c Chunk) {
	s := scanner{data: data}
	s.walk(0, func(name []byte, at int) int {
		switch string(name) {
		case "choices":
			return s.readChoices(&c, at)
		case "id":
			return s.note(&c.ID, at)
		case "created":
			return s.note(&c.Created, at)
		case "usage":
			return s.note(&c.Usage, at)
		case "prompt_token_ids":
			return s.note(&c.PromptTokenIDs, at)
		case "error", "type":
			c.MayBeError = true
		case "object":
			c.MayBeError = c.MayBeError || bytes.HasPrefix(data[at:], errorKey)
		}
		return s.value(at, 1)
	})
	return c
}

func (s *scanner) readChoices(c *Chunk, at int) int {
	first := s.space(at + 1)
	if s.at(at) != '[' || s.at(first) != '{' {
		return s.value(at, 1)
	}
	c.HasChoice = true
	end := s.walk(first, func(name []byte, at int) int {
		switch string(name) {
		case "delta":
			return s.walk(at, func(name []byte, at int) int { return s.readDelta(c, name, at) })
		case "text":
			return s.noteText(&c.Text, at)
		case "token_ids":
			return s.note(&c.TokenIDs, at)
		case "prompt_token_ids":
			return s.note(&c.PromptTokenIDs, at)
		case "logprobs":
			c.HasLogprobs = s.at(at) == '{'
		case "finish_reason":
			c.Finished, c.Aborted = isText(s.data[at:]), bytes.HasPrefix(s.data[at:], abortReason)
		}
		return s.value(at, 1)
	})
	if end >= 0 && s.at(s.space(end)) == ']' {
		return s.space(end) + 1
	}
	return s.value(at, 1) // there are further choices to skip
}

func (s *scanner) readDelta(c *Chunk, name []byte, at int) int {
	switch string(name) {
	case "content":
		return s.noteText(&c.Text, at)
	case "reasoning", "reasoning_content":
		return s.noteText(&c.Reasoning, at)
	case "role":
		c.HasRole = s.at(at) == '"'
	default: // tool_calls, or anything else that is neither null nor empty and so must not be lost
		c.HasToolCall = c.HasToolCall || (s.at(at) != 'n' && !bytes.HasPrefix(s.data[at:], []byte("[]")) && !bytes.HasPrefix(s.data[at:], []byte(`""`)))
	}
	return s.value(at, 1)
}

// walk is object for a visitor that skips each value itself, so that nested ones are read in one pass.
func (s *scanner) walk(i int, visit func(name []byte, at int) (end int)) int {
	if s.at(i) != '{' {
		return s.value(i, 1)
	}
	for i = s.space(i + 1); s.at(i) == '"'; i = s.space(i + 1) {
		keyEnd := s.text(i)
		if keyEnd < 0 || s.at(s.space(keyEnd)) != ':' {
			return -1
		}
		end := visit(s.data[i+1:keyEnd-1], s.space(s.space(keyEnd)+1))
		if end < 0 {
			return -1
		}
		if i = s.space(end); s.at(i) != ',' {
			break
		}
	}
	if s.at(i) != '}' {
		return -1
	}
	return i + 1
}

func (s *scanner) note(span *Span, at int) int {
	end := s.value(at, 1)
	if end >= 0 && s.at(at) != 'n' {
		*span = Span{at, end}
	}
	return end
}

func (s *scanner) noteText(span *Span, at int) int {
	end := s.value(at, 1)
	if s.at(at) == '"' && end-at > len(`""`) {
		*span = Span{at + 1, end - 1}
	}
	return end
}

// EditObject returns a JSON object with edits made to its members, or the object as it is if it is not valid.
func EditObject(object []byte, edits *Edits) []byte {
	view := Request{Body: object}
	if view.locateFields() != nil {
		return object
	}
	return bytes.Join(view.Splice(edits), nil)
}

// Count reads a raw JSON value as an integer from 0 to 999,999,999. Like pydantic, which the engines
// validate with, it takes 64.0, "64" and "6_4" for 64, and true for 1.
func Count(raw []byte) (int, bool) {
	if n, ok := count(raw); ok || isNull(raw) {
		return n, ok
	}
	text, isText := String(raw)
	switch {
	case string(raw) == "true":
		return 1, true
	case string(raw) == "false":
		return 0, true
	case !isText:
		text = string(raw)
	}
	n, err := strconv.ParseFloat(strings.ReplaceAll(strings.TrimSpace(text), "_", ""), 64)
	if err != nil || n < 0 || n >= 1e9 || n != math.Trunc(n) {
		return 0, false
	}
	return int(n), true
}

// IsSet reports whether a raw JSON value is there, and is not null or false.
func IsSet(raw []byte) bool { return !isNull(raw) && string(raw) != "false" }
