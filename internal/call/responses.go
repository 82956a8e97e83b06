package call

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// followPreviousResponse sends a request that continues a stored response to the worker that stores it.
func (c *Call) followPreviousResponse() error {
	body := c.request.Body
	// Engines make request_id the response's id, with which a tenant could claim or replace another's.
	if chosen := body.Field("request_id"); c.tenant != nil && chosen != nil && string(chosen) != "null" {
		return apierror.Invalid("request_id", "a tenant cannot choose a response's id; leave request_id out, or send the header x-request-id")
	}
	id, _ := openai.String(body.Field("previous_response_id"))
	if id == "" {
		return nil
	}
	holder, err := c.ResponseHolder(id)
	if err == nil {
		previous := c.gate.Router.Responses.Find(c.record.Tenant, id)
		c.queuePinned = c.routed.Pin == ""
		c.routed.Pin, c.routed.Previous = holder.ID, &previous
	} else if c.tenant != nil { // it may be another tenant's, which the engine would not mind
		return err
	}
	return nil
}

// ResponseHolder returns the worker that stores one of the tenant's responses.
func (c *Call) ResponseHolder(id string) (router.WorkerState, error) {
	c.gate.Router.AwaitStart(context.Background()) // after a restart, the holder may be about to join
	holder, known := c.gate.Router.Worker(c.gate.Router.Responses.Find(c.record.Tenant, id).Worker)
	if !known {
		return holder, apierror.New(apierror.NotFound, "response_not_found", "no worker is known to hold the response %.100q", id)
	}
	return holder, nil
}

// noteResponse records the id in a reply of the Responses API, or in the event that wraps one.
func (a *Attempt) noteResponse(data []byte) (noted bool) {
	id, _ := openai.String(openai.Member(unwrapResponse(data), "id"))
	if id != "" {
		a.call.responseID = id
		a.call.gate.Router.Sides.NoteResponse(a.call.record.Tenant, id, a.call.plan)
		a.call.gate.Router.Responses.Note(a.call.record.Tenant, id, a.reservation)
	}
	return id != ""
}

// unwrapResponse returns a reply of the Responses API as it is, or out of the event that wraps it.
func unwrapResponse(data []byte) []byte {
	if wrapped := openai.Member(data, "response"); wrapped != nil {
		return wrapped
	}
	return data
}
