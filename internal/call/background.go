package call

import (
	"context"
	"net/http"
	"net/url"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

// Background is a response that its worker goes on generating after the call has ended. Its record and its load wait for
// its end, so the door asks the worker from time to time, and then calls Finish. It belongs to one goroutine.
type Background struct {
	gate   *Gate
	meter  meter
	record Record
	poll   *http.Request
	load   *router.Reservation // nil if its attempt failed
}

// background returns nil unless the call leaves a response running.
func (c *Call) background(record Record) *Background {
	finished := record.Usage.HasPrompt && !record.Estimated
	if c.responseID == "" || finished || record.Code != "" || !c.request.Body.InBackground() {
		return nil
	}
	poll, err := c.NewRequest(context.Background(), http.MethodGet, record.URL+"/v1/responses/"+url.PathEscape(c.responseID), c.request.Header)
	if err != nil {
		return nil
	}
	b := &Background{gate: c.gate, meter: c.meter, record: record, poll: poll, load: c.running}
	if b.load != nil {
		b.load.Tokens = nil // no budget pays for them any more
	}
	b.meter.demand.tokenEvents, b.record.Usage, b.record.Estimated, b.record.Tokens = false, openai.Usage{}, false, nil
	return b
}

// Tenant is whose response it is.
func (b *Background) Tenant() string { return b.record.Tenant }

// Age is how long ago the request came.
func (b *Background) Age() time.Duration { return time.Since(b.record.Start) }

// Request asks the worker for the response.
func (b *Background) Request(ctx context.Context) *http.Request { return b.poll.WithContext(ctx) }

// Update takes the worker's answer, and reports whether the response has ended, or will never be known to.
func (b *Background) Update(reply *Reply) (ended bool) {
	if reply.Status != http.StatusOK {
		return reply.Status < http.StatusInternalServerError && reply.Status != http.StatusTooManyRequests
	}
	if status, _ := openai.String(openai.Member(reply.Body, "status")); status == "queued" || status == "in_progress" {
		return false
	}
	b.record.Usage.Read(reply.Body)
	return true
}

// Finish hands on the record, with an estimate if the worker has given no usage.
func (b *Background) Finish() {
	b.record.Duration = b.Age()
	b.record.Attempts[len(b.record.Attempts)-1].Ended = b.record.Duration
	b.meter.close(b.gate, &b.record)
	if b.load != nil {
		b.load.ReleaseLoad(b.record.Usage.Output)
	}
}
