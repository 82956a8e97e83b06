// Package call owns a request from its admission to its record, whichever door it came through.
//
// A Call is admitted and planned once, and then makes attempts, which all come from Next. A door sends
// an attempt's request and pushes the engine's bytes into it. Only the prefill leg of a split,
// which no client sees, is sent from here.
//
// A Gate is safe for concurrent use. A Call and its attempts belong to one goroutine.
package call

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"go.opentelemetry.io/otel/trace"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/access/quota"
	"github.com/kvrouter/kvrouter/internal/call/resume"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

// StatusClientClosed is the status of a client that hung up before any answer, as in nginx.
const StatusClientClosed = 499

// Timeouts bound the waits for a worker. Every one must be positive.
type Timeouts struct {
	FirstEvent time.Duration // from sending a streamed request to its first event
	Response   time.Duration // from sending any other request to the end of its answer
	StreamIdle time.Duration // between two reads of a stream
}

// Gate is where every call begins. Only Tenants, their Ledger and Tracer may be nil.
type Gate struct {
	Router   *router.Router
	Tenants  *access.Tenants
	Ledger   *quota.Ledger
	Timeouts Timeouts
	// Workers sends prefill legs, and Fresh those of a retry, on a new connection.
	Workers, Fresh http.RoundTripper
	// ResumeStreams lets another worker continue a stream that breaks.
	ResumeStreams bool
	// Observe is given the record of each client's request once it has ended. It must not block.
	Observe func(*Record)
	Tracer  trace.Tracer
	Log     *zap.Logger

	retries retryBudget
	paces   paces
}

// Caller is who is behind a call.
type Caller uint8

// The callers. Only a Client is held to its tenant's permissions and limits: the others have a role on the admin port.
const (
	Client    Caller = iota
	Scheduler        // sends the request itself, so nothing is seen of how that goes
	Doctor           // gets one attempt, which does not count for or against the worker
)

// A Call is one request. Its door must call End.
type Call struct {
	Names

	gate        *Gate
	caller      Caller
	leave       func() // undoes Enter
	request     Request
	routed      router.Request
	plan        *router.Plan
	attempt     *Attempt    // the latest
	sentBodies  []*sentBody // of every attempt and leg
	retry       retryState
	begun       bool                // the client has been given output, so the request cannot start again
	transcript  *resume.Transcript  // nil unless its stream may be resumed
	responseID  string              // of the Responses API
	running     *router.Reservation // of a background response, whose load is still booked
	queuePinned bool                // see router.Leg
	meter       meter
	spans       *spans
	record      Record
}

// Begin starts a call, before anything is known of its tenant or its body. A call with no endpoint leaves no record.
func (g *Gate) Begin(caller Caller, id string, endpoint openai.Endpoint) *Call {
	return &Call{gate: g, caller: caller, Names: Names{router: g.Router}, record: Record{ID: id, Endpoint: endpoint, Start: time.Now()}}
}

// ID is the request's id.
func (c *Call) ID() string { return c.record.ID }

// HasBegun reports whether the client has been given any of its answer.
func (c *Call) HasBegun() bool { return c.begun }

// Query returns where an admitted request would go now, and writes nothing.
func (c *Call) Query(ctx context.Context) (decision router.Decision, err error) {
	if c.caller == Scheduler {
		c.startPlacement(ctx)
		defer func() { c.spans.endPlacement("query", &decision, err) }()
	}
	c.routed.QueryOnly = true
	if err := c.meter.charge.take(ctx, demand{}); err != nil {
		return router.Decision{}, err
	}
	plan, err := c.makePlan(ctx)
	if err != nil {
		return router.Decision{}, err
	}
	if err := c.payForPlan(plan); err != nil {
		return router.Decision{}, err
	}
	return c.gate.Router.Query(plan)
}

// Next returns the next attempt, booked on a worker that is ready for it. It waits while the request is queued
// or its adapter loads. When no further attempt is worth making, the error is the one to give the caller.
func (c *Call) Next(ctx context.Context) (*Attempt, error) {
	c.spans.endAttempt(c.attempt)
	if c.plan == nil {
		plan, err := c.makePlan(ctx)
		if err != nil {
			return nil, err
		}
		c.plan, c.record.PlannedModel = plan, plan.BaseModel()
		if err := c.startMeter(ctx); err != nil {
			return nil, err
		}
		c.record.Sides = plan.Sides() // only now, since a tenant's limit says nothing of a side
		c.gate.retries.earn()
	}
	for c.mayAttempt(ctx) || c.mayReturn(ctx) {
		reservation, err := c.book(ctx)
		if err != nil && c.retry.drained != "" {
			continue
		}
		if err != nil {
			return nil, cmp.Or(c.retry.failure, err)
		}
		c.spans.startLoad(reservation, c.retry.avoid)
		ready := c.startAttempt(ctx, reservation)
		c.spans.endLoad(ready)
		if ready {
			return c.attempt, nil
		}
	}
	return nil, c.retry.failure
}

// Reserve is Next for a scheduler. The attempt may last an hour, so the call lets go of the prompt.
func (c *Call) Reserve(ctx context.Context) (*Attempt, error) {
	c.startPlacement(ctx)
	a, err := c.Next(ctx)
	if err != nil {
		c.spans.endPlacement("reserve", nil, err)
		return nil, err
	}
	c.spans.endPlacement("reserve", a.Decision(), nil)
	c.request, c.routed, c.plan, a.reservation.Tokens = Request{}, router.Request{}, nil, nil
	return a, nil
}

// End releases all that the call holds, and hands on its record. status is what the caller was told, and code
// is that of the error that ended it, unless that was a worker's own status.
// If it returns a Background, the record waits for that to finish.
func (c *Call) End(status int, code string) *Background {
	if c.attempt != nil {
		c.attempt.end(monitor.Abandoned)
		c.spans.endAttempt(c.attempt)
	}
	for _, body := range c.sentBodies {
		_ = body.Close() // it cannot fail
	}
	if c.leave != nil {
		c.leave()
	}
	if c.record.Endpoint != "" {
		record := c.record.finished() // an observer may keep it, and must not keep the body with it
		record.Status, record.Code, record.Duration = status, code, time.Since(record.Start)
		unfinished := len(record.Attempts) > 0 && record.Attempts[len(record.Attempts)-1].Verdict == monitor.Abandoned
		record.ClientLeft = status == StatusClientClosed || (unfinished && code == "")
		if running := c.background(record); running != nil {
			c.spans.end(&running.record, &c.request)
			return running
		}
		c.meter.close(c.gate, &record)
		c.spans.end(&record, &c.request)
	}
	if c.running != nil {
		c.running.ReleaseLoad(c.record.seenTokens)
	}
	return nil
}
