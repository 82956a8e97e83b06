package sim

import (
	"fmt"
	"math/rand/v2"
	"net/http"

	"github.com/go-json-experiment/json"
)

// object is a JSON object on its way out.
type object = map[string]any

// reply writes the answer to one request, whole or as a stream of events.
type reply struct {
	http.ResponseWriter
	events []byte                   // not yet written
	amend  func(body []byte) []byte // nil unless the answer hands KV over
}

func (w *reply) json(value any) error {
	return w.send(http.StatusOK, "application/json", marshal(value))
}

func (w *reply) send(status int, contentType string, body []byte) error {
	if w.amend != nil {
		body = w.amend(body)
	}
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Content-Length", fmt.Sprint(len(body)))
	w.WriteHeader(status)
	_, err := w.Write(body)
	return err
}

const eventStream = "text/event-stream; charset=utf-8"

// event appends a named event whose data repeats the name as its type.
func (w *reply) event(name string, data object) {
	data["type"] = name
	w.events = append(append(append(w.events, "event: "+name+"\ndata: "...), marshal(data)...), "\n\n"...)
}

// flushEvents sends the events so far. The first call sends the headers even if there are none, as the engines do.
func (w *reply) flushEvents() error {
	if err := w.writeEvents(); err != nil {
		return err
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// writeEvents is for a stream's last events, which leave with its end.
func (w *reply) writeEvents() error {
	_, err := w.Write(w.events)
	w.events = w.events[:0]
	return err
}

func orNull(text string) any {
	if text == "" {
		return nil
	}
	return text
}

// marshal is for values that are built here, and so always encode.
func marshal(value any) []byte {
	data, _ := json.Marshal(value, pythonJSON, json.Deterministic(true))
	return data
}

func newID(prefix string) string { return fmt.Sprintf("%s%016x", prefix, rand.Uint64()) }
