package frontend

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// followPreviousResponse sends a request that continues a stored response to the worker that stores it.
func (x *exchange) followPreviousResponse(request *router.Request) error {
	if x.record.Endpoint != openai.Responses {
		return nil
	}
	// Engines make request_id the response's id, with which a tenant could claim or replace another's.
	if chosen := x.body.Field("request_id"); x.tenant != nil && chosen != nil && string(chosen) != "null" {
		return openai.Invalid("request_id", "a tenant cannot choose a response's id; leave request_id out, or send the header x-request-id")
	}
	id, _ := openai.String(x.body.Field("previous_response_id"))
	if id == "" {
		return nil
	}
	holder, _, known := x.server.Router.ResponseHolder(x.record.Tenant, id)
	if known {
		request.Pin = holder
	} else if x.tenant != nil { // it may be another tenant's, which the engine would not mind
		return responseNotFound(id)
	}
	return nil
}

func responseNotFound(id string) error {
	return openai.Refuse(http.StatusNotFound, "response_not_found", "no worker is known to hold the response %.100q", id)
}

// noteResponse records the id in a reply of the Responses API, or in the event that wraps one.
func (x *exchange) noteResponse(data []byte) (noted bool) {
	if wrapped := openai.Member(data, "response"); wrapped != nil {
		data = wrapped
	}
	id, _ := openai.String(openai.Member(data, "id"))
	if id != "" {
		x.server.Router.NoteResponse(x.record.Tenant, id, x.reservation.Worker)
	}
	return id != ""
}

// storedResponse relays a call that reads, cancels or deletes a stored response. It costs no prefill, and books nothing.
func (x *exchange) storedResponse(path string) error {
	id, action, _ := strings.Cut(path, "/")
	switch x.client.Method + " " + action {
	case "GET ", "DELETE ", "GET input_items", "POST cancel":
	default:
		return x.noRoute()
	}
	holder, base, known := x.server.Router.ResponseHolder(x.record.Tenant, id)
	if !known {
		return responseNotFound(id)
	}
	ctx, cancel := context.WithTimeout(x.client.Context(), x.server.Limits.Response)
	defer cancel()
	request, err := x.upstreamRequest(ctx, base+strings.TrimSuffix("/v1/responses/"+url.PathEscape(id)+"/"+action, "/"))
	if err != nil {
		return err
	}
	response, err := x.server.Fresh.RoundTrip(request)
	if err != nil {
		return openai.Refuse(http.StatusBadGateway, "worker_failed", "worker %s, which holds the response, did not answer", holder)
	}
	defer response.Body.Close()
	x.copyResponseHeaders(response.Header)
	x.writer.Header()[workerHeader] = []string{holder}
	x.commit(response.StatusCode)
	x.copyRest(response.Body)
	return nil
}
