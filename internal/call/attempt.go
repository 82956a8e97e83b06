package call

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call/resume"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

var errDeadline = errors.New("the worker's deadline passed")

// An Attempt is one call to one worker. Its door takes its Request, and then gives it either an
// Answer or a stream through Feed. If the connection fails or the stream ends, the door calls Close.
type Attempt struct {
	call        *Call
	reservation *router.Reservation
	split       *split // nil unless another worker computes its prompt
	edits       openai.Edits
	record      AttemptRecord
	ended       bool

	client   context.Context
	ctx      context.Context // of the call to the worker
	watchdog *time.Timer     // nil until it is sent
	patience time.Duration
	paused   bool // the watchdog waits for the door

	interruption interruption

	stream     stream
	mismatched bool // the worker did not continue the stream as it was asked to
}

// Reply is a worker's answer that is not a stream, or the end of a stream that reported an error.
// As an error, it is one to pass on because no retry did better.
type Reply struct {
	Status int
	Header http.Header
	Body   []byte
	// IsEvents says that Body is server-sent events.
	IsEvents bool
	// From is set if the reply is a prefill worker's.
	From *router.Decision
}

func (r *Reply) Error() string { return fmt.Sprintf("the worker answered %d", r.Status) }

// startAttempt reports whether the worker is ready for the request.
func (c *Call) startAttempt(ctx context.Context, v *router.Reservation) bool {
	a := &Attempt{call: c, reservation: v, client: ctx}
	a.record = AttemptRecord{Worker: v.Worker, Rank: v.Rank, Resumed: c.begun, Trial: v.Trial, Booked: time.Since(c.record.Start)}
	c.attempt, a.split = a, newSplit(a)
	c.freeUnread(v)
	c.record.Queued += v.Queued
	if c.begun && !c.transcript.Continue(v.Addressing.Resumption(), c.resumeModel(), &a.edits) {
		a.end(monitor.Abandoned)
		if v.Target.Worker.Engine != c.record.Target.Worker.Engine { // one of the first worker's kind may do
			c.retry.allow(freeRetry, v.Worker, true)
		}
		return false
	}
	// A worker that failed the request before may have restarted, and lost the adapter.
	err := cmp.Or(v.Prepare(ctx, slices.Contains(c.retry.avoid, v.Worker)), ctx.Err())
	if err != nil {
		a.failToPrepare(v.Worker, err)
		return false
	}
	return a.split.begin(ctx)
}

func (a *Attempt) failToPrepare(workerID string, err error) {
	c := a.call
	a.end(monitor.Abandoned)
	c.retry.failure = cmp.Or(c.retry.failure, err)
	c.retry.loadFailures++
	// Another worker is no help against a fault of the adapter itself, or once the time is used up.
	// An adapter that has begun an answer has no such fault.
	if kind := apierror.From(err).Kind; (kind.IsServerSide() || c.begun) && kind != apierror.UpstreamTimeout {
		c.retry.allow(budgetedRetry, workerID, true)
	}
}

func (c *Call) resumeModel() resume.Model {
	model := resume.Model{Prompt: c.plan.ExactTokens()}
	if vocabulary := c.plan.Vocabulary(); vocabulary != nil {
		model.Vocabulary = vocabulary
	}
	return model
}

// Decision is where the attempt goes.
func (a *Attempt) Decision() *router.Decision { return &a.reservation.Decision }

// Usage is the engine's count of tokens, as far as it has come.
func (a *Attempt) Usage() openai.Usage { return a.stream.usage }

// Answer takes a worker's reply, or its start if it is too large to hold, and ends the attempt.
// It reports whether to pass the reply on. If not, the door calls Next.
func (a *Attempt) Answer(reply *Reply, whole bool) (final bool) {
	a.record.Status = reply.Status
	verdict := monitor.JudgeStatus(reply.Status)
	switch {
	case verdict != monitor.Served:
		a.reservation.NoteError(reply.Status, reply.Body)
	case a.call.begun: // a whole answer cannot continue a stream
		verdict = monitor.Failed
	case a.stream.mendsAborts && a.stream.endpoint.IsCompletion() && openai.IsAborted(reply.Body):
		verdict = monitor.Failed
	default:
		a.stream.usage.Read(reply.Body)
		a.call.meter.demand.tokenEvents = false // whatever was asked for
		if whole && lacksOutput(a.stream.endpoint, a.stream.usage) {
			a.stream.tokens = openai.EstimateOutput(reply.Header.Get("Content-Type"), reply.Body)
		}
		if a.stream.endpoint == openai.Responses {
			a.noteResponse(reply.Body)
		}
		if a.stream.addExtraFields != nil {
			reply.Body = a.addExtraFields(reply.Body, true)
		}
	}
	if whole {
		reply.Body = a.MakePublic(reply.Body)
	}
	// Ending first means that the client's next request already sees this one's outcome.
	if verdict == monitor.Served || (!whole && !a.call.begun) {
		a.end(verdict)
		return true
	}
	a.fail(verdict, reply)
	return false
}

// MakePublic returns a piece of a reply with the names that the client knows.
func (a *Attempt) MakePublic(text []byte) []byte {
	if s := &a.stream; s.engineName != nil {
		text = openai.AppendRenamed(make([]byte, 0, len(text)+len(s.publicName)), text, s.engineName, s.publicName)
	}
	if monitor.JudgeStatus(a.record.Status) != monitor.Served {
		text = a.call.AppendError(nil, text)
	}
	return text
}

// Feed takes the result of one read of a stream, and appends what the client should get. The door sends that, and then
// calls Listen if the error is nil, or else Close. The worker's clock stops meanwhile, as a slow client is not its fault.
func (a *Attempt) Feed(out, chunk []byte, readErr error) (_ []byte, err error) {
	s, tokens := &a.stream, a.stream.tokens
	a.record.Status = http.StatusOK
	followed := a.interruption.unlessDone(func() {
		out, err = s.appendChunk(out, chunk, errors.Is(readErr, io.EOF))
		if cmp.Or(err, readErr) != nil && !s.ended && s.transcript != nil && a.client.Err() == nil {
			out = s.appendEnding(out, len(a.call.plan.ExactTokens()))
		}
		a.call.begun = s.begun
	})
	if !followed {
		return out, context.Canceled
	}
	if s.tokens > tokens {
		a.noteOutput()
	}
	if s.ended {
		a.end(monitor.Served) // clients hang up on the last event, and may send the next request at once
	}
	return out, cmp.Or(err, readErr)
}

// FeedPiece is Feed for an answer that is streamed but is not events. Nothing in it marks its end, so io.EOF is no error.
func (a *Attempt) FeedPiece(piece []byte, readErr error) ([]byte, error) {
	a.record.Status = http.StatusOK
	if readErr != nil && !errors.Is(readErr, io.EOF) {
		return nil, readErr
	}
	if !a.interruption.unlessDone(func() { a.call.begun = true }) {
		return nil, context.Canceled
	}
	m := &a.call.meter
	m.usage.Read(piece, &a.stream.usage)
	m.demand.tokenEvents = false
	if lacksOutput(a.stream.endpoint, a.stream.usage) {
		m.text.Read(piece)
		a.stream.tokens = m.text.Tokens()
	}
	a.noteOutput()
	if readErr != nil {
		a.end(monitor.Served)
	}
	return a.MakePublic(piece), nil
}

// Pending is how many bytes of an unfinished event are held.
func (a *Attempt) Pending() int { return len(a.stream.events.Rest()) }

func (a *Attempt) noteOutput() {
	if a.record.FirstToken == 0 {
		a.FirstToken()
	}
	a.reservation.Working()
	a.watchdog.Stop()
	a.paused = true
}

// Pause runs a wait of the door's own, between Feed and Listen. The worker's silence meanwhile is not held against it.
func (a *Attempt) Pause(wait func() error) error {
	if a.ended {
		return wait()
	}
	a.watchdog.Stop()
	a.paused = true
	a.reservation.SetPaused(true)
	defer a.reservation.SetPaused(false)
	return wait()
}

// Listen starts the worker's clock again. Only output renews its deadline; comments and pings do not.
func (a *Attempt) Listen() {
	if a.paused {
		a.watchdog.Reset(a.patience)
		a.paused = false
	}
	a.allowInterruption()
}

// FirstToken notes that the worker has finished the prompt.
func (a *Attempt) FirstToken() {
	a.record.FirstToken, a.patience = time.Since(a.call.record.Start), a.call.gate.Timeouts.StreamIdle
	a.split.arrived()
	a.reservation.FirstToken()
}

// Release ends a scheduler's attempt. used says that the worker ran the prompt.
func (a *Attempt) Release(used bool) {
	if used {
		a.end(monitor.Served)
	} else {
		a.end(monitor.Rejected)
	}
}

// Close takes the error that ended the exchange with the worker, and the headers of its response if there was one.
// It reports whether the client has its whole answer. If not, the door calls Next.
func (a *Attempt) Close(err error, header http.Header) (final bool) {
	if a.ended {
		return true
	}
	c := a.call
	if a.client.Err() != nil {
		a.end(monitor.Abandoned)
		c.retry.failure = a.client.Err()
		return false
	}
	if errors.Is(err, errEvent) {
		a.record.Status = a.stream.errorStatus
		a.reservation.NoteError(a.record.Status, a.stream.errorEvent)
		a.fail(monitor.JudgeStatus(a.record.Status), a.stream.failure(header))
		return false
	}
	err = cmp.Or(context.Cause(a.ctx), err)
	if errors.Is(err, errPrefillFailed) && a.record.FirstToken == 0 {
		a.split.failByPrefill()
		return false
	}
	verdict, failure := explain(err, a.record.Worker, a.patience)
	if a.split != nil && errors.Is(err, errAborted) { // one way in which SGLang reports a failed transfer
		verdict = monitor.Failed
	}
	a.mismatched = errors.Is(err, resume.ErrMismatch)
	a.fail(verdict, failure)
	c.logFailure(verdict, a.record.Worker, err)
	return false
}

func (c *Call) logFailure(verdict monitor.Verdict, workerID string, err error) {
	if verdict != monitor.Moved {
		c.gate.Log.Warn("a call to a worker failed", zap.String("request_id", c.record.ID), zap.String("worker", workerID), zap.Error(err))
	}
}

// explain returns the verdict on a broken exchange, and what to tell the client of it.
func explain(err error, id string, patience time.Duration) (monitor.Verdict, error) {
	verdict := monitor.JudgeError(err)
	switch {
	case errors.Is(err, router.ErrDrained):
		return monitor.Moved, apierror.New(apierror.Unavailable, "worker_drained", "worker %s was drained, and no other could take over", id)
	case errors.Is(err, router.ErrStalled):
		return monitor.Silent, apierror.New(apierror.UpstreamTimeout, "worker_timeout", "worker %s has stopped working", id)
	case errors.Is(err, errDeadline):
		return monitor.Silent, apierror.New(apierror.UpstreamTimeout, "worker_timeout", "worker %s sent nothing for %v", id, patience)
	case errors.Is(err, resume.ErrMismatch):
		return monitor.Abandoned, apierror.New(apierror.UpstreamFailed, "worker_failed", "worker %s could not continue the answer", id)
	case verdict == monitor.Unreachable:
		return verdict, apierror.New(apierror.Unavailable, "worker_unreachable", "worker %s cannot be reached", id)
	case verdict == monitor.RouterFault:
		refusal := apierror.New(apierror.Unavailable, "cannot_connect", "the router cannot open a connection to a worker; its log has the cause")
		refusal.RetryAfter = time.Second
		return verdict, refusal
	}
	return verdict, apierror.New(apierror.UpstreamFailed, "worker_failed", "worker %s broke off its answer", id)
}

// Stop frees the timer and the connection of an attempt that was sent. The door defers it.
func (a *Attempt) Stop() {
	a.watchdog.Stop()
	a.interruption.cancel(nil)
}

// end is the one place where an attempt ends. Later calls do nothing.
// Of a refusal, it reports whether another worker might accept the request.
func (a *Attempt) end(verdict monitor.Verdict) (worthRetrying bool) {
	if a.ended {
		return false
	}
	a.ended = true
	a.interruption.close()
	a.split.end(verdict)
	c, usage := a.call, a.split.correct(a.stream.usage)
	a.record.Verdict, a.record.Ended = verdict, time.Since(c.record.Start)
	a.record.Pull = a.reservation.EndPull(verdict, usage)
	if verdict != monitor.Served && verdict != monitor.Abandoned && a.record.FirstToken == 0 {
		usage = openai.Usage{} // a stream of Messages counts its prompt before any output
	}
	if record, v, sent := a.split.describe(a.record, a.reservation); sent || a.watchdog != nil {
		c.record.addAttempt(record, v, usage, a.stream.tokens)
	}
	if a.watchdog != nil && (verdict != monitor.Served || !usage.HasPrompt) {
		a.settleUnreported(verdict)
	}
	if a.record.Resumed { // its prompt was not the one that was predicted
		usage = openai.Usage{Output: a.stream.tokens}
	}
	if a.reservation.StalledBy() != "" || (verdict == monitor.Abandoned && a.split.wasWaiting()) { // the silence may be another worker's
		verdict = monitor.Moved
	}
	return a.reservation.Finish(c.asEvidence(verdict, usage))
}

// asEvidence leaves it to live traffic alone to decide a worker's health and problems.
func (c *Call) asEvidence(verdict monitor.Verdict, usage openai.Usage) (monitor.Verdict, openai.Usage) {
	switch {
	case c.caller != Doctor:
		return verdict, usage
	case verdict != monitor.Served:
		return monitor.Abandoned, openai.Usage{}
	}
	return verdict, openai.Usage{}
}

// settleUnreported keeps fair share right where the engine has not said how much it generated.
func (a *Attempt) settleUnreported(verdict monitor.Verdict) {
	c, output := a.call, max(a.stream.tokens, a.stream.usage.Output)
	ran := verdict == monitor.Served || verdict == monitor.Abandoned
	if ran && c.responseID != "" && c.request.Body.InBackground() {
		c.running = a.reservation
		c.running.KeepLoad()
		return
	}
	if c.request.Body.HoldsOutputBack() {
		c.meter.demand.tokenEvents = false
	}
	if ran && !c.meter.demand.tokenEvents {
		output = max(output, c.meter.outputIn(a.record.Ended-a.record.Sent, &c.gate.paces, &c.record))
	}
	a.reservation.Settle(output)
}
