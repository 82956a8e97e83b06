package sim

import (
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	maxStoredResponses = 4096
	maxStoredBytes     = 64 << 20
)

// responseStore keeps the latest responses, which only this process can continue.
type responseStore struct {
	mu    sync.Mutex
	byID  map[string]storedResponse
	order []string
	bytes int
}

type storedResponse struct {
	body         []byte
	conversation []jsontext.Value // input items, and the output after them
	bytes        int
}

func (s *responseStore) put(id string, response storedResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil {
		s.byID = map[string]storedResponse{}
	}
	for len(s.order) >= maxStoredResponses || len(s.order) > 0 && s.bytes+response.bytes > maxStoredBytes {
		s.bytes -= s.byID[s.order[0]].bytes
		delete(s.byID, s.order[0])
		s.order = s.order[1:]
	}
	s.byID[id], s.order = response, append(s.order, id)
	s.bytes += response.bytes
}

func (s *responseStore) get(id string) (storedResponse, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	response, ok := s.byID[id]
	if !ok {
		return response, &refusal{http.StatusNotFound, "invalid_request_error", "response_id", "Response with id '" + id + "' not found."}
	}
	return response, nil
}

func (c *call) getResponse() error {
	response, err := c.responses.get(c.r.PathValue("id"))
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, "application/json", response.body)
}

func (c *call) createResponse() error {
	store := true
	if err := c.fields.read("store", &store); err != nil {
		return err
	}
	items, err := c.conversation()
	if err != nil {
		return err
	}
	whole := maps.Clone(c.fields)
	whole["input"] = marshal(items)
	delete(whole, "previous_response_id")
	j, err := c.chatJob(openai.Responses, whole)
	if err != nil {
		return err
	}
	w := newResponseWriter(c, j)
	j.onToken = w.token
	if err := c.run(j); err != nil {
		return err
	}
	body := w.finish(j)
	if store {
		items = append(items, marshal(object{"role": "assistant", "content": j.choices[0].text()}))
		c.responses.put(w.id, storedResponse{body, items, len(body) + len(whole["input"])})
	}
	if j.stream {
		return c.endStream()
	}
	return c.send(http.StatusOK, "application/json", body)
}

// conversation is the previous response's items followed by the input.
func (c *call) conversation() (items []jsontext.Value, err error) {
	if c.fields["input"].Kind() == '"' {
		items = append(items, marshal(object{"role": "user", "content": c.fields["input"]}))
	} else if c.fields.read("input", &items) != nil || len(items) == 0 {
		return nil, invalid("input", "input must be a string or a list of items.")
	}
	var previous storedResponse
	if id := c.fields.text("previous_response_id"); id != "" {
		previous, err = c.responses.get(id)
	}
	return slices.Concat(previous.conversation, items), err
}

// responseWriter builds a response of one text message, and the events that lead to it.
type responseWriter struct {
	call       *call
	id, itemID string
	response   object
	sequence   int
}

func newResponseWriter(c *call, j *job) *responseWriter {
	w := &responseWriter{call: c, id: newID("resp_"), itemID: newID("msg_")}
	w.response = object{
		"id": w.id, "object": "response", "created_at": time.Now().Unix(), "model": j.model, "status": "in_progress",
		"output": []object{}, "usage": nil, "error": nil, "incomplete_details": nil,
		"instructions": orNull(c.fields.text("instructions")), "previous_response_id": orNull(c.fields.text("previous_response_id")),
		"parallel_tool_calls": true, "tool_choice": "auto", "tools": []object{},
	}
	return w
}

func (w *responseWriter) event(name string, data object) {
	data["sequence_number"] = w.sequence
	w.sequence++
	w.call.event(name, data)
}

func (w *responseWriter) partEvent(name string, data object) {
	data["item_id"], data["output_index"], data["content_index"] = w.itemID, 0, 0
	w.event(name, data)
}

func (w *responseWriter) item(status string, parts ...object) object {
	return object{"id": w.itemID, "type": "message", "role": "assistant", "status": status, "content": parts}
}

func outputText(text string) object {
	return object{"type": "output_text", "text": text, "annotations": []object{}}
}

func (w *responseWriter) token(ch *choice, position int) {
	if position == 0 {
		w.event("response.created", object{"response": w.response})
		w.event("response.in_progress", object{"response": w.response})
		w.event("response.output_item.added", object{"output_index": 0, "item": w.item("in_progress")})
		w.partEvent("response.content_part.added", object{"part": outputText("")})
	}
	w.partEvent("response.output_text.delta", object{"delta": ch.pieces[position], "logprobs": []object{}})
}

// finish appends the closing events to a stream, and returns the whole response.
func (w *responseWriter) finish(j *job) []byte {
	text, u := j.choices[0].text(), w.call.usage(j)
	item := w.item("completed", outputText(text))
	if !u.hasCached { // this API has no way to say unknown
		u.cached = 0
	}
	w.response["status"], w.response["output"] = "completed", []object{item}
	w.response["usage"] = object{
		"input_tokens": u.prompt, "output_tokens": u.output, "total_tokens": u.prompt + u.output,
		"input_tokens_details": object{"cached_tokens": u.cached}, "output_tokens_details": object{"reasoning_tokens": 0},
	}
	if j.maxTokens > 0 {
		w.response["status"], w.response["incomplete_details"] = "incomplete", object{"reason": "max_output_tokens"}
	}
	if j.stream {
		w.partEvent("response.output_text.done", object{"text": text, "logprobs": []object{}})
		w.partEvent("response.content_part.done", object{"part": outputText(text)})
		w.event("response.output_item.done", object{"output_index": 0, "item": item})
		w.event("response.completed", object{"response": w.response})
	}
	return marshal(w.response)
}
