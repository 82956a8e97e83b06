package sim

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"
)

const (
	pingInterval = 200 * time.Millisecond
	toldToFail   = "The simulated engine was told to fail."
)

// badWorkers are the faults that have a name on the command line. Each leaves the health route at 200.
var badWorkers = map[string]Faults{
	"none":        {},
	"error-event": {ErrorEvent: true},
	"refuse":      {Status: http.StatusBadRequest},
	"overloaded":  {Status: http.StatusTooManyRequests},
	"fail":        {Status: http.StatusInternalServerError},
	"hang":        {Hang: true},
	"asleep":      {Asleep: true},
	"pings":       {OnlyPings: true},
	"cut":         {CutAfterTokens: 3},
}

// WithBadWorker returns the faults with a named way of failing requests in place of any other.
func (f Faults) WithBadWorker(name string) (Faults, error) {
	bad, known := badWorkers[name]
	if !known {
		return f, fmt.Errorf("the fault %.40q is unknown; use %s", name, strings.Join(slices.Sorted(maps.Keys(badWorkers)), ", "))
	}
	f.Status, f.CutAfterTokens = bad.Status, bad.CutAfterTokens
	f.ErrorEvent, f.Hang, f.Asleep, f.OnlyPings = bad.ErrorEvent, bad.Hang, bad.Asleep, bad.OnlyPings
	return f, nil
}

// setFault lets a running simulator be broken and cured.
func setFault(p *process, w *reply, r *request) error {
	state := p.faults.Load()
	faults, err := state.WithBadWorker(r.fields.text("fault"))
	if err != nil {
		return invalid("fault", "%v", err)
	}
	close(p.faults.Swap(&faultState{faults, make(chan struct{})}).replaced)
	return w.json(object{})
}

// withFaults counts an inference request, and serves it only if no fault is in the way.
func withFaults(handle handler) handler {
	return func(p *process, w *reply, r *request) error {
		p.record.received.Add(1)
		switch faults := p.Faults(); {
		case faults.Status != 0:
			return refuse(faults.Status, toldToFail)
		case faults.ErrorEvent && r.streamed():
			return sendErrorEvent(w, r)
		case faults.ErrorEvent:
			return refuse(http.StatusInternalServerError, toldToFail)
		case faults.OnlyPings && r.streamed():
			return sendPings(p, w, r)
		case !p.hangWhile(r.Context(), func(f Faults) bool { return f.Hang || f.Asleep || f.OnlyPings }):
			return r.Context().Err()
		}
		return handle(p, w, r)
	}
}

// sendErrorEvent answers as vLLM does when a step fails.
func sendErrorEvent(w *reply, r *request) error {
	const failure = `"error":{"message":"` + toldToFail + `","type":"InternalServerError","param":null,"code":500}`
	events := "data: {" + failure + "}\n\ndata: [DONE]\n\n"
	switch r.URL.Path {
	case "/v1/chat/completions":
		events = fmt.Sprintf(`data: {"id":%q,"object":"chat.completion.chunk","choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}`,
			newID("chatcmpl-")) + "\n\n" + events
	case "/v1/messages", "/v1/responses":
		events = "event: error\ndata: {\"type\":\"error\"," + failure + "}\n\n"
	}
	return w.send(http.StatusOK, eventStream, []byte(events))
}

func sendPings(p *process, w *reply, r *request) error {
	w.Header().Set("Content-Type", eventStream)
	for ticks := time.Tick(pingInterval); p.Faults().OnlyPings; <-ticks {
		w.events = append(w.events, ": ping\n\n"...)
		if w.flushEvents() != nil || r.Context().Err() != nil {
			break
		}
	}
	return errCut
}
