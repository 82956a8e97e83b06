package openai

import (
	"bytes"
	"errors"
	"fmt"
	"io"
)

// MaxEventBytes is the longest server-sent event. One with log probabilities for a long prompt takes megabytes.
const MaxEventBytes = 64 << 20

// EventReader cuts a stream into whole server-sent events, however its bytes arrive.
type EventReader struct {
	source io.Reader
	buffer []byte // read so far; buffer[:start] is handed out
	start  int
	line   int // where the unfinished line starts
	seen   int // how far newlines have been looked for
	err    error
}

// Reset starts on another stream, and reads into buffer until an event outgrows it.
func (r *EventReader) Reset(source io.Reader, buffer []byte) {
	*r = EventReader{source: source, buffer: buffer[:0]}
}

// Next returns the next event that has arrived whole, with its blank line, or nil if
// Fill must be called first. The event is valid until then.
func (r *EventReader) Next() []byte {
	for {
		i := bytes.IndexByte(r.buffer[r.seen:], '\n')
		if i < 0 {
			r.seen = len(r.buffer)
			return nil
		}
		length := r.seen + i - r.line
		blank := length == 0 || (length == 1 && r.buffer[r.line] == '\r')
		r.seen += i + 1
		if r.line = r.seen; blank {
			event := r.buffer[r.start:r.seen]
			r.start = r.seen
			return event
		}
	}
}

// Fill waits for more of the stream. At its end, the error is io.EOF and Rest has what no blank line closed.
func (r *EventReader) Fill() error {
	if r.err != nil {
		return r.err
	}
	if r.start > 0 {
		r.buffer = r.buffer[:copy(r.buffer, r.buffer[r.start:])]
		r.line, r.seen, r.start = r.line-r.start, r.seen-r.start, 0
	}
	if len(r.buffer) == cap(r.buffer) {
		if len(r.buffer) >= MaxEventBytes {
			return fmt.Errorf("an event is longer than %d bytes", MaxEventBytes)
		}
		r.buffer = append(make([]byte, 0, max(2*len(r.buffer), 4096)), r.buffer...)
	}
	n, err := r.source.Read(r.buffer[len(r.buffer):cap(r.buffer)])
	r.buffer, r.err = r.buffer[:len(r.buffer)+n], err
	if errors.Is(err, io.EOF) {
		r.err = io.EOF
	}
	if n > 0 {
		return nil
	}
	return r.err
}

// Rest returns the bytes after the last whole event.
func (r *EventReader) Rest() []byte { return r.buffer[r.start:] }

// EventData returns the bounds of the value of an event's first data line, which are
// equal if it has none. Engines put a whole JSON value on that line.
func EventData(event []byte) (start, end int) {
	const prefix = "data:"
	for start < len(event) {
		end = len(event)
		if i := bytes.IndexByte(event[start:], '\n'); i >= 0 {
			end = start + i
		}
		if !bytes.HasPrefix(event[start:end], []byte(prefix)) {
			start = end + 1
			continue
		}
		if start += len(prefix); start < end && event[start] == ' ' {
			start++
		}
		if start < end && event[end-1] == '\r' {
			end--
		}
		return start, end
	}
	return 0, 0
}

// IsDone reports whether an event's data is the marker that ends a completion stream.
func IsDone(data []byte) bool { return string(data) == "[DONE]" }

var (
	finishKey = []byte(`"finish_reason"`)
	errorKey  = []byte(`"error"`)
)

// EndsChoice reports whether a completion chunk finishes a choice or reports an error.
func EndsChoice(data []byte) bool {
	at := valueAfter(data, finishKey, 0)
	return (at >= 0 && at < len(data) && data[at] == '"') || hasObjectAt(data, errorKey)
}

// ReportsError reports whether an event's data is an error, in any of the relayed APIs.
func ReportsError(data []byte) bool {
	return bytes.Contains(data, errorKey[1:]) && (hasObjectAt(data, errorKey) || bytes.Equal(EventType(data), errorKey))
}

// EventType returns the raw type member of a Responses or Messages event.
func EventType(data []byte) []byte {
	for m := range members(data) {
		if string(m.name(data)) == "type" {
			return data[m.value:m.end]
		}
	}
	return nil
}
