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

func getResponse(p *process, w *reply, r *request) error {
	response, err := p.responses.get(r.PathValue("id"))
	if err != nil {
		return err
	}
	return w.send(http.StatusOK, "application/json", response.body)
}

func createResponse(p *process, w *reply, r *request) error {
	store := true
	if err := r.fields.read("store", &store); err != nil {
		return err
	}
	items, err := p.responses.conversation(r.fields)
	if err != nil {
		return err
	}
	whole := maps.Clone(r.fields)
	whole["input"] = marshal(items)
	delete(whole, "previous_response_id")
	j, err := chatJob(p, r, openai.Responses, whole)
	if err != nil {
		return err
	}
	builder := newResponseBuilder(w, j)
	j.onToken = builder.token
	if err := j.run(w); err != nil {
		return err
	}
	body := builder.finish(j)
	if store {
		items = append(items, marshal(object{"role": "assistant", "content": j.choices[0].text()}))
		p.responses.put(builder.id, storedResponse{body, items, len(body) + len(whole["input"])})
	}
	if j.stream {
		return w.writeEvents()
	}
	return w.send(http.StatusOK, "application/json", body)
}

// conversation is the previous response's items followed by the input.
func (s *responseStore) conversation(body fields) (items []jsontext.Value, err error) {
	if body["input"].Kind() == '"' {
		items = append(items, marshal(object{"role": "user", "content": body["input"]}))
	} else if body.read("input", &items) != nil || len(items) == 0 {
		return nil, invalid("input", "input must be a string or a list of items.")
	}
	var previous storedResponse
	if id := body.text("previous_response_id"); id != "" {
		previous, err = s.get(id)
	}
	return slices.Concat(previous.conversation, items), err
}

// responseBuilder builds a response of one text message, and the events that lead to it.
type responseBuilder struct {
	reply      *reply
	id, itemID string
	response   object
	sequence   int
}

func newResponseBuilder(w *reply, j *job) *responseBuilder {
	b := &responseBuilder{reply: w, id: newID("resp_"), itemID: newID("msg_")}
	b.response = object{
		"id": b.id, "object": "response", "created_at": time.Now().Unix(), "model": j.model, "status": "in_progress",
		"output": []object{}, "usage": nil, "error": nil, "incomplete_details": nil,
		"instructions": orNull(j.request.fields.text("instructions")), "previous_response_id": orNull(j.request.fields.text("previous_response_id")),
		"parallel_tool_calls": true, "tool_choice": "auto", "tools": []object{},
	}
	return b
}

func (b *responseBuilder) event(name string, data object) {
	data["sequence_number"] = b.sequence
	b.sequence++
	b.reply.event(name, data)
}

func (b *responseBuilder) partEvent(name string, data object) {
	data["item_id"], data["output_index"], data["content_index"] = b.itemID, 0, 0
	b.event(name, data)
}

func (b *responseBuilder) item(status string, parts ...object) object {
	return object{"id": b.itemID, "type": "message", "role": "assistant", "status": status, "content": parts}
}

func outputText(text string) object {
	return object{"type": "output_text", "text": text, "annotations": []object{}}
}

func (b *responseBuilder) token(ch *choice, position int) {
	if position == 0 {
		b.event("response.created", object{"response": b.response})
		b.event("response.in_progress", object{"response": b.response})
		b.event("response.output_item.added", object{"output_index": 0, "item": b.item("in_progress")})
		b.partEvent("response.content_part.added", object{"part": outputText("")})
	}
	b.partEvent("response.output_text.delta", object{"delta": ch.pieces[position], "logprobs": []object{}})
}

// finish appends the closing events to a stream, and returns the whole response.
func (b *responseBuilder) finish(j *job) []byte {
	text, u := j.choices[0].text(), j.usage()
	item := b.item("completed", outputText(text))
	if !u.hasCached { // this API has no way to say unknown
		u.cached = 0
	}
	b.response["status"], b.response["output"] = "completed", []object{item}
	b.response["usage"] = object{
		"input_tokens": u.prompt, "output_tokens": u.output, "total_tokens": u.prompt + u.output,
		"input_tokens_details": object{"cached_tokens": u.cached}, "output_tokens_details": object{"reasoning_tokens": 0},
	}
	if j.maxTokens > 0 {
		b.response["status"], b.response["incomplete_details"] = "incomplete", object{"reason": "max_output_tokens"}
	}
	if j.stream {
		b.partEvent("response.output_text.done", object{"text": text, "logprobs": []object{}})
		b.partEvent("response.content_part.done", object{"part": outputText(text)})
		b.event("response.output_item.done", object{"output_index": 0, "item": item})
		b.event("response.completed", object{"response": b.response})
	}
	return marshal(b.response)
}
