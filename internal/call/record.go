package call

import (
	"cmp"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Record is what is left of one client request once it has ended. It holds no text of
// the prompt and no salt. Whoever observes it must not change it.
type Record struct {
	ID       string
	TraceID  string // empty with tracing off
	Endpoint openai.Endpoint
	Tenant   string
	Start    time.Time
	Status   int             // as the client saw it; 499 if it hung up first
	Code     string          // of the router's own error, if it made one
	Attempts []AttemptRecord // those that were sent to a worker

	Sides []router.Side // those that it took, of an alias and then of a canary
	// PlannedModel is its base model, which is known even if no worker could take it. It is empty if it was refused before that.
	PlannedModel string

	// These are of the last attempt, and zero if there was none.
	Name string // the model or adapter, as the client named it
	router.Decision
	Scope block.Scope
	Usage openai.Usage
	// Estimated says that the engine gave no usage, so the router went by the output that it saw, or by the time.
	Estimated  bool
	ClientLeft bool // it hung up before its answer was whole

	Keys       []block.Key      // of the first prompt, in the block size of the worker that ran it
	Problems   []worker.Problem // that worker's, when the request was booked
	Batch      bool             // it has several prompts
	Pinned     bool             // it had no choice of worker
	SkipsCache bool             // it asks for something that the engine must compute in full

	Queued     time.Duration // over all attempts
	FirstToken time.Duration // since Start; 0 if none was seen
	Duration   time.Duration

	seenTokens int
}

// AttemptRecord is one call to one worker. Its times count from the request's Start.
type AttemptRecord struct {
	Worker  string
	Rank    int
	Verdict monitor.Verdict
	Status  int  // the worker's, or that of its error event; 0 if it gave none
	Resumed bool // it continued a stream that an earlier attempt had begun
	Trial   bool // it tried whether an ejected worker had recovered
	Ejected bool // the worker was ejected for it

	// A split is recorded as its decode leg with the other in Prefill, unless its prefill leg ended it.
	Prefill   *AttemptRecord
	IsPrefill bool

	Pull router.PullResult

	Booked, Sent, Ended time.Duration // between the first two, its adapter was loaded
	FirstToken          time.Duration // 0 if none was seen

	failed *router.Reservation // until the record is finished
}

// Computed reports whether a worker ran the request's prompt.
func (r *Record) Computed() bool {
	failedAtOnce := (r.Code != "" || r.ClientLeft) && r.FirstToken == 0
	return len(r.Attempts) > 0 && r.Status == http.StatusOK && !failedAtOnce && r.Endpoint.RunsModel()
}

// SidesByName is nil for a request that took no side.
func (r *Record) SidesByName() map[string]string {
	if len(r.Sides) == 0 {
		return nil
	}
	sides := map[string]string{}
	for _, side := range r.Sides {
		sides[side.Name] = side.Side
	}
	return sides
}

// Resumes counts the attempts that continued a stream.
func (r *Record) Resumes() (count int) {
	for _, a := range r.Attempts {
		if a.Resumed {
			count++
		}
	}
	return count
}

func (r *Record) addAttempt(a AttemptRecord, v *router.Reservation, usage openai.Usage, seenTokens int) {
	if a.Verdict != monitor.Served {
		a.failed = v
	}
	r.Attempts, r.Usage, r.FirstToken = append(r.Attempts, a), usage, cmp.Or(r.FirstToken, a.FirstToken)
	r.seenTokens += seenTokens
}

// finished returns a copy with what can be told only at the end.
func (r *Record) finished() Record {
	record := *r
	for i := range record.Attempts {
		if a := &record.Attempts[i]; a.failed != nil {
			a.Ejected, a.failed = a.failed.CausedEjection(), nil
		}
	}
	if cutOff := len(r.Attempts) > 0 && r.Attempts[len(r.Attempts)-1].Verdict != monitor.Served; cutOff && r.seenTokens > r.Usage.Output {
		record.Estimated, record.Usage.Output = true, r.seenTokens
		record.Usage.Prompt, record.Usage.HasPrompt = cmp.Or(r.Usage.Prompt, r.PromptTokens), true
	}
	return record
}

// describe fills in where the request is being sent.
func (r *Record) describe(body *openai.Request, plan *router.Plan, v *router.Reservation) {
	r.Name, r.Decision, r.Keys, r.Problems = cmp.Or(body.Model, v.Model), v.Decision, v.Keys(), v.Problems
	r.Target.Salt = ""
	if leg := v.PrefillLeg; leg != nil {
		r.Keys, r.Problems = leg.Keys(), leg.Problems
	}
	r.Scope, r.Batch, r.Pinned, r.SkipsCache = plan.Scope, plan.Batch, plan.Pinned, body.SkipsCache()
}
