package call

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

// prefillGrace is how long a prefill leg's reply may trail the whole answer.
const prefillGrace = 250 * time.Millisecond

// A split is the part of an attempt that differs when another worker computes its prompt. The attempt
// itself is the decode leg, and is all that a door sees. Its methods do nothing on nil.
type split struct {
	attempt *Attempt
	prefill prefillLeg
	atOnce  bool // the legs are sent together

	release []byte // see engine.Handover
	// endedByPrefill says that the prefill leg's outcome is the attempt's.
	endedByPrefill  bool
	transferNoted   bool
	clientLeftEarly bool // before the decode leg was sent
}

func newSplit(a *Attempt) *split {
	v := a.reservation.PrefillLeg
	if v == nil {
		return nil
	}
	_, inTurn := v.Addressing.(engine.Sequencer)
	s := &split{attempt: a, atOnce: !inTurn}
	s.prefill.call, s.prefill.reservation = a.call, v
	s.prefill.record = AttemptRecord{Worker: v.Worker, Rank: v.Rank, IsPrefill: true, Resumed: a.record.Resumed, Trial: v.Trial, Booked: a.record.Booked}
	return s
}

// begin does all that comes before the decode leg is sent, and reports whether it is still to be.
func (s *split) begin(ctx context.Context) bool {
	if s == nil {
		return true
	}
	a, c, leg := s.attempt, s.attempt.call, &s.prefill
	v := leg.reservation
	if err := v.Prepare(ctx, slices.Contains(c.retry.avoid, v.Worker)); err != nil {
		a.failToPrepare(v.Worker, err)
		if s.mayGoWhole() { // the decode worker has just shown that it can serve the adapter
			c.retry.whole, c.retry.next, c.retry.loadFailures = true, freeRetry, 0
		}
		return false
	}
	if c.caller == Scheduler {
		v.Tokens = nil // as in Reserve
		return true
	}
	edits := a.edits.Clone() // those of a resumed stream
	splitter, _ := v.Addressing.(engine.Splitter)
	splitter.AddressLegs(c.request.Body, v.Target, rand.Uint64(), &edits, &a.edits)
	if err := leg.prepare(ctx, &edits); err != nil {
		a.end(monitor.Abandoned)
		c.retry.failure = cmp.Or(c.retry.failure, err)
		return false
	}
	if s.atOnce {
		leg.mayLeave = leg.mayLeave && !a.isCarried() // it would take the decode leg with it
		return true
	}
	c.record.describe(c.request.Body, c.plan, a.reservation)
	leg.start()
	leg.run()
	if leg.record.Verdict != monitor.Served {
		s.failByPrefill()
		return false
	}
	return s.handOver()
}

// handOver reports whether the prefill leg's reply leads to a decode leg.
func (s *split) handOver() bool {
	a, c, leg := s.attempt, s.attempt.call, &s.prefill
	sequencer, _ := leg.reservation.Addressing.(engine.Sequencer)
	handover, err := sequencer.HandOver(c.request.Body, leg.reply.Body, &a.edits)
	if err == nil && handover.Answer == nil {
		s.release, leg.reply = handover.Release, nil
		return true
	}
	s.endedByPrefill = true
	switch {
	case err != nil:
		leg.record.Verdict = monitor.Failed
		a.end(monitor.Abandoned)
		s.failToTransfer(monitor.Failed, apierror.New(apierror.UpstreamFailed, "worker_failed", "worker %s handed over no KV", leg.record.Worker))
	case c.begun: // a whole answer cannot continue a stream
		a.end(monitor.Abandoned)
		c.retry.whole, c.retry.next = true, freeRetry
	default:
		body := openai.AppendRenamed(nil, handover.Answer, openai.Quote(leg.reservation.EngineModel), openai.Quote(c.record.Name))
		header := http.Header{"Content-Type": {"application/json"}}
		if c.request.Body.Stream {
			header.Set("Content-Type", "text/event-stream")
		}
		a.stream.usage.Read(leg.reply.Body)
		a.end(monitor.Abandoned)
		c.retry.failure = &Reply{Status: http.StatusOK, Header: header, Body: body, IsEvents: c.request.Body.Stream, From: &leg.reservation.Decision}
	}
	return false
}

// sent starts a prefill leg that goes with the decode leg. An engine would have either wait minutes for the other, so its failure ends both.
func (s *split) sent() {
	if s == nil {
		return
	}
	if !s.atOnce {
		s.clientLeftEarly = s.attempt.client.Err() != nil
		return
	}
	leg, cancelDecode := &s.prefill, s.attempt.interruption.cancel
	leg.start()
	go func() {
		leg.run()
		if leg.record.Verdict != monitor.Served && !leg.needless.Load() {
			cancelDecode(errPrefillFailed)
		}
	}()
}

// arrived notes that the decode worker has the prompt's KV.
func (s *split) arrived() {
	if s == nil || s.prefill.needless.Swap(true) {
		return
	}
	if s.attempt.call.caller == Scheduler {
		s.prefill.reservation.Finish(monitor.Served, openai.Usage{})
		return
	}
	s.noteTransfer(true)
}

func (s *split) noteTransfer(arrived bool) {
	if !s.transferNoted && s.attempt.call.caller == Client {
		s.transferNoted = true
		s.attempt.reservation.NoteTransfer(arrived)
	}
}

// excuseTransfer says that the decode leg did not reach the worker that was picked, so it shows nothing of that pair.
func (s *split) excuseTransfer() {
	if s != nil {
		s.transferNoted = true
	}
}

// end ends the prefill leg with the attempt, if it has not ended before.
func (s *split) end(verdict monitor.Verdict) {
	if s == nil {
		return
	}
	a, leg := s.attempt, &s.prefill
	if verdict == monitor.Served {
		s.arrived()
	}
	leg.stop(verdict == monitor.Served)
	if s.release == nil || leg.needless.Load() {
		return
	}
	// A worker that has taken the decode leg frees the blocks itself, or else their lease runs out.
	switch {
	case verdict == monitor.Unreachable || verdict == monitor.Broken || verdict == monitor.RouterFault:
		a.call.retry.unread = &unreadKV{sender: leg.reservation, release: s.release}
	case verdict == monitor.Rejected || verdict == monitor.Overloaded || a.watchdog == nil || s.clientLeftEarly:
		a.call.free(s.release, a.reservation)
	}
}

// wasWaiting reports, after end, whether the decode leg may have been waiting for the prefill leg.
func (s *split) wasWaiting() bool {
	return s != nil && s.atOnce && s.prefill.done != nil && s.prefill.record.Verdict != monitor.Served && !s.prefill.needless.Load()
}

// describe returns the record of the attempt, given its decode leg's. sent is false if neither leg was.
func (s *split) describe(decode AttemptRecord, v *router.Reservation) (_ AttemptRecord, _ *router.Reservation, sent bool) {
	switch {
	case s == nil || s.prefill.done == nil:
		return decode, v, false
	case s.endedByPrefill:
		return s.prefill.record, s.prefill.reservation, true
	}
	decode.Prefill = new(s.prefill.record)
	return decode, v, true
}

// correct gives the decode leg's usage the prefill leg's hit, since some releases count as cached all that they were handed.
// The prefill leg of a resumed stream may have hit some of the answer too.
func (s *split) correct(usage openai.Usage) openai.Usage {
	if s != nil && s.prefill.usage.HasPrompt && usage.HasPrompt {
		usage.Cached, usage.HasCached = min(s.prefill.usage.Cached, usage.Prompt), s.prefill.usage.HasCached
	}
	return usage
}

// failByPrefill ends an attempt whose prefill leg has failed, and decides what follows.
func (s *split) failByPrefill() {
	a, c, leg := s.attempt, s.attempt.call, &s.prefill
	retry, v := &c.retry, leg.reservation
	s.endedByPrefill = true
	a.end(monitor.Moved)
	verdict := leg.record.Verdict
	if a.client.Err() != nil {
		retry.failure = a.client.Err()
		return
	}
	if reply, isReply := errors.AsType[*Reply](leg.failure); isReply {
		reply.Body = c.AppendError(nil, openai.AppendRenamed(nil, reply.Body, openai.Quote(v.EngineModel), openai.Quote(c.record.Name)))
		reply.From = &v.Decision
	}
	if s.atOnce && isOfTransfer(verdict, leg.record.Status) {
		s.failToTransfer(verdict, leg.failure)
		return
	}
	c.followFailure(failedLeg{reservation: v, record: &leg.record, err: leg.failure, worthRetrying: leg.worthRetrying, interrupted: leg.left.Load()})
	// Serving it whole adds no load, and lets the decode worker say in its own words what is wrong with the request.
	if s.mayGoWhole() && verdict != monitor.Unreachable && verdict != monitor.Moved {
		retry.whole, retry.next, retry.failures = true, freeRetry, min(retry.failures, maxFailures-1)
	}
}

func (s *split) mayGoWhole() bool {
	return s.attempt.reservation.Target.Worker.ServesAlone() && s.attempt.call.routed.PrefillPin == ""
}

// isOfTransfer is true of the failures that either worker, or the path between them, may have caused.
func isOfTransfer(verdict monitor.Verdict, status int) bool {
	return verdict == monitor.Silent || (verdict == monitor.Failed && status != http.StatusServiceUnavailable)
}

// failToTransfer decides what follows such a failure. It blames neither worker, but counts against the transfers of both.
func (s *split) failToTransfer(verdict monitor.Verdict, failure error) {
	a, retry := s.attempt, &s.attempt.call.retry
	s.noteTransfer(false)
	if !a.record.Resumed {
		retry.failure = failure
	}
	if a.call.begun && !a.call.transcript.CanResume() { // a stream can begin before its first token
		return
	}
	if s.mayGoWhole() {
		retry.whole, retry.next = true, freeRetry
		if verdict == monitor.Silent {
			retry.avoid = append(retry.avoid, a.record.Worker, s.prefill.record.Worker)
		}
		return
	}
	// Which of the two is at fault is unknown, so each gets its turn to be left out.
	retry.next, retry.transferFailures = budgetedRetry, retry.transferFailures+1
	retry.avoid = append(retry.avoid, a.record.Worker, s.prefill.record.Worker)
}

// unreadKV is what a prefill worker holds for a decode worker that could not be reached, or broke off.
type unreadKV struct {
	sender  *router.Reservation
	release []byte
}

// freeUnread has the next attempt's worker free it.
func (c *Call) freeUnread(v *router.Reservation) {
	if unread := c.retry.unread; unread != nil && unread.sender.Target.Worker.CanSendTo(&v.Target.Worker) {
		c.retry.unread = nil
		c.free(unread.release, v)
	}
}
