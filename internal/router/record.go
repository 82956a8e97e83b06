package router

import (
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Record is what is left of one client request once it has ended. It holds no text of
// the prompt and no salt. Whoever observes it must not change it.
type Record struct {
	ID       string
	Endpoint openai.Endpoint
	Tenant   string
	Start    time.Time
	Status   int    // as the client saw it; 499 if it hung up first
	Code     string // of the router's own error, if it made one
	Attempts int    // 0 if it never reached a worker

	// These are zero for a request that was not placed.
	Name string // the model or adapter, as the client named it
	Decision
	Scope block.Scope
	Usage openai.Usage

	Keys       []block.Key      // of the first prompt, in the worker's block size
	Problems   []worker.Problem // the worker's, when the request was booked
	Batch      bool             // it has several prompts
	Pinned     bool             // it had no choice of worker
	SkipsCache bool             // it asks for something that the engine must compute in full

	Queued     time.Duration
	FirstToken time.Duration // since Start; 0 if none was seen
	Duration   time.Duration
}

// Describe fills in a record's account of where the request went.
func (v *Reservation) Describe(record *Record) {
	record.Decision, record.Scope, record.Queued = v.Decision, v.plan.scope, v.Queued
	record.Target.Salt = ""
	record.Keys, record.Problems = v.booking.Keys(), v.problems
	record.Batch, record.Pinned = len(v.plan.prompts) > 1, len(v.plan.request.Workers) > 0
	record.SkipsCache = v.plan.body != nil && v.plan.body.SkipsCache()
}

// Computed reports whether a worker ran the request's prompt.
func (r *Record) Computed() bool {
	return r.Attempts > 0 && r.Status == http.StatusOK && r.Endpoint.RunsModel()
}
