package call

import (
	"bytes"
	"errors"
	"net/http"
	"slices"

	"github.com/kvrouter/kvrouter/internal/call/resume"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// maxPreambleBytes bounds the events that are held back. Past it they are sent, and the request is no longer retried.
const maxPreambleBytes = 64 << 10

const doneEvent = "data: [DONE]\n\n"

var (
	errEvent   = errors.New("the worker's stream reported an error")
	errAborted = errors.New("the engine aborted the request")
)

// stream follows the events of one attempt, and undoes the router's edits in them.
// It does no I/O, and allocates nothing once its buffers have grown.
type stream struct {
	endpoint               openai.Endpoint
	addedUsage             bool
	engineName, publicName []byte
	appendError            func(out, event []byte) []byte      // nil unless the request names a registered adapter
	noteResponse           func(data []byte) bool              // nil unless the id of a stored response is still to come
	addExtraFields         func(data []byte, ends bool) []byte // nil unless the client asked for any
	mendsAborts            bool                                // an abort cannot be the client's own doing
	transcript             *resume.Transcript                  // nil unless the stream may be resumed

	events openai.EventSplitter
	// Until the first output, events such as a lone role are held in preamble, so that another worker can start afresh.
	begun    bool
	preamble []byte

	usage  openai.Usage
	tokens int  // of output: exact where the engine gives ids, and else one for each event
	mayEnd bool // a choice has finished, so a server that sends no marker may now just close
	ended  bool // the API's own last event has come
	// These are set with errEvent.
	errorEvent  []byte
	errorStatus int

	chunk, scratch []byte
}

// appendChunk appends what the client should get for the next bytes. last says that the stream ended cleanly after them.
func (s *stream) appendChunk(out, chunk []byte, last bool) (_ []byte, err error) {
	if err := s.events.Push(chunk); err != nil {
		return out, err
	}
	for event := s.events.Next(); event != nil; event = s.events.Next() {
		if out, err = s.appendEvent(out, event); err != nil {
			return out, err
		}
	}
	if last {
		out = s.appendRest(out, s.events.Rest())
	}
	return out, nil
}

func (s *stream) appendEvent(out, event []byte) ([]byte, error) {
	start, end := openai.EventData(event)
	data := event[start:end]
	var chunk openai.Chunk
	needsChunk := s.endpoint.IsCompletion() && (!s.begun || s.transcript != nil)
	if needsChunk {
		chunk = openai.ReadChunk(data)
	}
	switch {
	case len(data) == 0 || s.ended: // a comment keeps the client's connection alive, and is no sign of work
		return append(out, event...), nil
	case openai.IsDone(data):
		s.ended = true
		return append(s.begin(out), event...), nil
	case (!needsChunk || chunk.MayBeError) && openai.ReportsError(data):
		s.errorEvent, s.errorStatus = s.publicError(event), openai.ErrorStatus(data)
		return out, errEvent
	case !s.endpoint.IsCompletion():
		return s.appendTypedEvent(out, event, data), nil
	case !needsChunk:
		s.tokens, s.mayEnd = s.tokens+1, s.mayEnd || openai.EndsChoice(data)
		return s.appendData(out, event[:start], data, event[end:]), nil
	}
	if chunk.Aborted && s.mendsAborts && (!s.begun || s.transcript.CanResume()) {
		return out, errAborted
	}
	s.mayEnd = s.mayEnd || chunk.Finished
	hasOutput := chunk.HasOutput() || !chunk.HasChoice
	if ids := chunk.TokenIDs.In(data); len(ids) > len("[]") {
		s.tokens += 1 + bytes.Count(ids, []byte(","))
	} else if chunk.HasOutput() {
		s.tokens++
	}
	if s.transcript != nil {
		var err error
		if out, data, err = s.transcribe(out, data, &chunk); err != nil || len(data) == 0 {
			return out, err
		}
	}
	if s.begun || hasOutput || len(s.preamble)+len(event) > maxPreambleBytes+chunk.PromptTokenIDs.End-chunk.PromptTokenIDs.Start {
		return s.appendData(s.begin(out), event[:start], data, event[end:]), nil
	}
	s.preamble = s.appendData(s.preamble, event[:start], data, event[end:])
	return out, nil
}

// transcribe returns a chunk's data as the client should get it, which is empty for one to leave out.
func (s *stream) transcribe(out, data []byte, chunk *openai.Chunk) (_, edited []byte, err error) {
	if err := s.transcript.Check(data, chunk); err != nil {
		return out, nil, err
	}
	if owed := s.transcript.TakeOwed(); owed != nil {
		out = s.appendOwn(out, owed)
	}
	edited, err = s.transcript.AppendChunk(s.chunk[:0], data, chunk)
	if cap(edited) <= maxPreambleBytes {
		s.chunk = edited
	}
	return out, edited, err
}

// appendTypedEvent takes an event of the Responses or Messages API.
func (s *stream) appendTypedEvent(out, event, data []byte) []byte {
	if s.noteResponse != nil && s.noteResponse(data) {
		s.noteResponse = nil
	}
	s.usage.Read(data)
	switch string(openai.EventType(data)) {
	case `"ping"`:
		if !s.begun {
			return append(out, ": ping\n\n"...) // it must not overtake message_start
		}
	case `"response.created"`, `"response.queued"`, `"response.in_progress"`, `"message_start"`:
		if !s.begun && len(s.preamble)+len(event) <= maxPreambleBytes {
			s.preamble = s.appendRenamed(s.preamble, event)
			return out
		}
	case `"response.completed"`, `"response.incomplete"`, `"message_stop"`:
		s.ended = true
	default:
		s.tokens++
	}
	return s.appendRenamed(s.begin(out), event)
}

// begin lets the preamble go.
func (s *stream) begin(out []byte) []byte {
	if !s.begun {
		out = append(out, s.preamble...)
		s.begun, s.preamble = true, nil
	}
	return out
}

// appendData appends a completion chunk between the start and the end of its event.
func (s *stream) appendData(out, before, data, after []byte) []byte {
	if s.usage.Read(data) && s.addedUsage {
		if openai.IsUsageOnly(data) {
			return out
		}
		data = openai.AppendWithoutUsage(s.scratch[:0], data)
		if cap(data) <= maxPreambleBytes {
			s.scratch = data
		}
	}
	if s.addExtraFields != nil {
		data = s.addExtraFields(data, openai.EndsChoice(data))
	}
	out = slices.Grow(out, len(before)+len(data)+len(after)) // or a large event is copied again for its last bytes
	return append(s.appendRenamed(append(out, before...), data), after...)
}

// appendOwn appends a chunk that the router made.
func (s *stream) appendOwn(out, data []byte) []byte {
	return s.appendData(out, []byte("data: "), data, []byte("\n\n"))
}

func (s *stream) appendRenamed(out, text []byte) []byte {
	if s.engineName == nil {
		return append(out, text...)
	}
	return openai.AppendRenamed(out, text, s.engineName, s.publicName)
}

func (s *stream) publicError(event []byte) []byte {
	event = s.appendRenamed(nil, event)
	if s.appendError != nil {
		return s.appendError(nil, event)
	}
	return event
}

// failure returns the rest of a stream that reported an error, as it would have reached the client.
func (s *stream) failure(header http.Header) *Reply {
	body := append(s.preamble, s.errorEvent...)
	if s.endpoint.IsCompletion() {
		body = append(body, doneEvent...)
	}
	return &Reply{Status: http.StatusOK, Header: header, Body: body, IsEvents: true}
}

// appendEnding ends a stream that broke after its last token, if no more than its usage and its end marker are missing.
func (s *stream) appendEnding(out []byte, promptTokens int) []byte {
	usage, finished := s.transcript.Ending(promptTokens)
	if !finished {
		return out
	}
	if usage != nil {
		out = s.appendOwn(out, usage)
	}
	s.ended = true
	return append(out, doneEvent...)
}

// appendRest deals with the bytes that no blank line closed, at a clean end. Only
// the end marker is known to be whole without one.
func (s *stream) appendRest(out, rest []byte) []byte {
	if start, end := openai.EventData(rest); s.ended || openai.IsDone(rest[start:end]) {
		s.ended = true
		return append(s.begin(out), rest...)
	}
	s.ended = s.mayEnd && len(bytes.TrimSpace(rest)) == 0
	return out
}
