package frontend

import (
	"context"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// storedResponse relays a call that reads, cancels or deletes a stored response. It costs no prefill, and books nothing.
func (x *exchange) storedResponse(path string) error {
	id, action, _ := strings.Cut(path, "/")
	switch x.client.Method + " " + action {
	case "GET ", "DELETE ", "GET input_items", "POST cancel":
	default:
		return x.noRoute()
	}
	holder, err := x.call.ResponseHolder(id)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(x.client.Context(), x.server.Gate.Timeouts.Response)
	defer cancel()
	target := holder.URL + strings.TrimSuffix("/v1/responses/"+url.PathEscape(id)+"/"+action, "/")
	request, err := x.call.NewRequest(ctx, x.client.Method, target, x.client.Header)
	if err != nil {
		return err
	}
	request.URL.RawQuery = x.client.URL.RawQuery
	response, err := x.via.RoundTrip(request, x.server.Fresh, nil)
	if err != nil {
		return apierror.New(apierror.UpstreamFailed, "worker_failed", "worker %s, which holds the response, did not answer", holder.ID)
	}
	defer response.Body.Close()
	x.writer.Header()[call.WorkerHeader] = []string{holder.ID}
	if strings.HasPrefix(response.Header.Get("Content-Type"), "text/event-stream") {
		x.relayStoredEvents(response)
		return nil
	}
	reply, whole, err := holdAnswer(response, make([]byte, 0, bufferBytes), &x.extraShare)
	if err != nil {
		return apierror.New(apierror.UpstreamFailed, "worker_failed", "worker %s broke off its answer", holder.ID)
	}
	makePublic := func(text []byte) []byte {
		if reply.Status == http.StatusOK {
			return x.call.AppendStoredResponse(nil, text, text)
		}
		return x.call.AppendError(nil, text)
	}
	if whole {
		reply.Body = makePublic(reply.Body)
		x.passOn(reply)
	} else {
		x.passOnInPieces(reply, response.Body, makePublic)
	}
	return nil
}

// relayStoredEvents passes on a stored response that is read as a stream. If that breaks off, so does the client's connection.
func (x *exchange) relayStoredEvents(response *http.Response) {
	x.commitWorker(response.StatusCode, response.Header)
	var events openai.EventSplitter
	for out, chunk := []byte(nil), make([]byte, bufferBytes); x.write(out) == nil && x.flush() == nil; {
		if cap(out) > 2*bufferBytes {
			out = nil
		}
		if x.payForEvent(len(events.Rest()), func(wait func() error) error { return wait() }) != nil {
			return
		}
		n, err := response.Body.Read(chunk)
		if events.Push(chunk[:n]) != nil || (n == 0 && err != nil && err != io.EOF) {
			panic(http.ErrAbortHandler)
		}
		out = out[:0]
		for event := events.Next(); event != nil; event = events.Next() {
			start, end := openai.EventData(event)
			out = x.call.AppendStoredResponse(out, event, event[start:end])
		}
		if err == io.EOF {
			_ = x.write(append(out, events.Rest()...)) // nothing is left to do for a client that has gone
			return
		}
	}
}
