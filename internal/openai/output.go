package openai

import (
	"bytes"
	"slices"
	"strings"
)

const textBytesPerToken = 4

// textKeys name the members in which the engines' routes put what they generate.
var textKeys = []string{"text", "content", "reasoning", "reasoning_content", "thinking", "arguments", "response", "generated_text"}

// EstimateOutput guesses the generated tokens of a whole answer from its text.
func EstimateOutput(contentType string, answer []byte) int {
	if strings.HasPrefix(contentType, "text/") && !bytes.HasPrefix(answer, []byte("{")) && !bytes.HasPrefix(answer, []byte("[{")) {
		return len(answer) / textBytesPerToken // a transcript or subtitles
	}
	var counter TextCounter
	counter.Read(answer)
	return counter.Tokens()
}

// TextCounter is EstimateOutput for JSON, or lines of it, that comes in pieces. The zero value is ready.
type TextCounter struct {
	textBytes int

	inString, escaped bool
	afterKey          bool     // the string that is open, or else the next, is the value of one of textKeys
	start             [20]byte // of the open string; longer than any key
	length            int      // of the open string so far
}

// Tokens is the estimate so far.
func (c *TextCounter) Tokens() int { return c.textBytes / textBytesPerToken }

// Read takes the next piece.
func (c *TextCounter) Read(piece []byte) {
	for found := true; found; {
		var before []byte
		before, piece, found = bytes.Cut(piece, []byte(`"`))
		if c.inString {
			c.readString(before, found)
		} else {
			c.afterKey = c.afterKey && len(bytes.TrimLeft(before, ": \t\r\n")) == 0
			c.inString, c.length = found, 0
		}
	}
}

// readString takes a part of a string, up to a quote or else the end of a piece.
func (c *TextCounter) readString(part []byte, atQuote bool) {
	if c.afterKey {
		c.textBytes += len(part)
	}
	copy(c.start[min(c.length, len(c.start)):], part)
	c.length += len(part)
	backslashes := len(part) - len(bytes.TrimRight(part, `\`))
	escaped := (c.escaped && backslashes == len(part)) != (backslashes%2 == 1)
	c.escaped = escaped && !atQuote
	if atQuote && !escaped {
		name := c.start[:min(c.length, len(c.start))]
		c.inString, c.afterKey = false, slices.ContainsFunc(textKeys, func(key string) bool { return key == string(name) })
	}
}

// HoldsOutputBack reports whether a stream was asked not to send each token in an event of its own.
func (r *Request) HoldsOutputBack() bool {
	batches := func(raw []byte) bool { return !isNull(raw) && string(raw) != "1" }
	isOff := func(raw []byte) bool { return !isNull(raw) && !isTrue(raw) }
	for parameters := range r.samplingParams {
		if batches(Member(parameters, "stream_interval")) {
			return true
		}
	}
	return batches(r.Field("stream_interval")) || isOff(r.Field("include_reasoning")) || isOff(r.Field("stream_reasoning"))
}
