package call

import (
	"context"
	"net/http"
	"slices"
	"sync"

	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

const (
	// maxFailures is how many workers may fail a request, or fail to load its adapter, before the request is taken to be the cause.
	maxFailures = 2
	// maxResumes stops a request that kills each worker from killing them all.
	maxResumes  = 3
	maxAttempts = 16
	// maxTransferFailures lets a request that must be split try other workers for both legs, and then a mix.
	maxTransferFailures = 3
)

// A retryKind says what another attempt would cost.
type retryKind uint8

const (
	noRetry retryKind = iota
	// freeRetry follows an attempt that says nothing of the request, such as one on a dead or ejected worker.
	freeRetry
	budgetedRetry
	// secondOpinion follows a refusal. Most are the client's fault, so they may use only half of the budget.
	secondOpinion
)

// retryState is what a call's failed attempts mean for its next.
type retryState struct {
	failure        error // for the caller, if no attempt does better
	next           retryKind
	avoid, exclude []string
	earlier        []*router.Reservation
	whole          bool // it is not to be split again
	unread         *unreadKV
	// drained is the worker that a drain took it off. It becomes returnTo for one attempt, once no other is worth trying.
	drained, returnTo string

	failures, loadFailures, resumes int // failures count from the latest output
	transferFailures                int
}

// allow plans another attempt. With elsewhere, it must not go to the same worker.
func (s *retryState) allow(kind retryKind, workerID string, elsewhere bool) {
	s.next = kind
	if elsewhere {
		s.exclude = append(s.exclude, workerID)
	} else {
		s.avoid = append(s.avoid, workerID)
	}
}

// fail ends an attempt that did not give the client its whole answer, and decides whether another should follow.
func (a *Attempt) fail(verdict monitor.Verdict, failure error) {
	worthRetrying := a.end(verdict)
	if verdict == monitor.Moved {
		a.call.retry.drained = a.record.Worker
	}
	if a.split != nil && a.record.FirstToken == 0 && isOfTransfer(verdict, a.record.Status) {
		a.split.failToTransfer(verdict, failure)
		return
	}
	a.call.followFailure(failedLeg{
		reservation: a.reservation, record: &a.record, err: failure,
		worthRetrying: worthRetrying, interrupted: a.interruption.done, mismatched: a.mismatched,
	})
}

// failedLeg is how a call to one worker went wrong.
type failedLeg struct {
	reservation *router.Reservation
	record      *AttemptRecord
	err         error // for the client

	worthRetrying, interrupted, mismatched bool
}

func (c *Call) followFailure(leg failedLeg) {
	v, s, verdict := leg.reservation, &c.retry, leg.record.Verdict
	lacksRoute := v.FoundNoRoute()
	// The engine has restarted, and lost the adapter. Our view was stale, and that is not its fault.
	lostAdapter := verdict == monitor.Rejected && leg.record.Status == http.StatusNotFound && v.Target.Adapter.Digest != "" && !lacksRoute
	gaveOutput := leg.record.FirstToken > 0
	if gaveOutput {
		s.failures, s.transferFailures, s.exclude = 0, 0, nil
	}
	if gaveOutput || !leg.record.Resumed { // else the stream's own break says more than a failure to resume it
		s.failure = leg.err
	}
	if !lostAdapter {
		s.earlier = append(s.earlier, v)
	}
	kind := budgetedRetry
	switch {
	case c.begun && !c.transcript.CanResume():
		return
	case v.StalledBy() != "": // the same worker may do, if it computes the prompt
		s.allow(freeRetry, v.StalledBy(), false)
		return
	case verdict == monitor.Moved:
		kind = freeRetry
	case gaveOutput:
		kind, s.resumes = freeRetry, s.resumes+1
	case verdict == monitor.Unreachable || v.Trial || leg.interrupted || lacksRoute:
		kind = freeRetry
	case verdict == monitor.Rejected && !lostAdapter && !leg.worthRetrying && !c.begun:
		return
	case verdict == monitor.Rejected && !lostAdapter:
		kind, s.failures = secondOpinion, s.failures+1
	default:
		s.failures++
	}
	// With no answer in hand, any worker is better than none: the same one, or one that is ejected.
	mayBeTheConnection := verdict == monitor.Broken || verdict == monitor.RouterFault || verdict == monitor.Unreachable
	s.allow(kind, v.Worker, !lostAdapter && !mayBeTheConnection && !leg.mismatched)
}

// mayRetry reports whether the call could have an attempt after one more failure.
func (c *Call) mayRetry() bool {
	return c.caller == Client && len(c.record.Attempts)+1 < maxAttempts && c.retry.resumes < maxResumes &&
		c.retry.transferFailures+1 < maxTransferFailures
}

func (c *Call) mayAttempt(ctx context.Context) bool {
	if c.attempt == nil {
		return true
	}
	s := &c.retry
	kind := s.next
	s.next, s.returnTo = noRetry, ""
	switch {
	case kind == noRetry || ctx.Err() != nil || c.caller == Doctor:
		return false
	case s.failures >= maxFailures || s.resumes > maxResumes || len(c.record.Attempts)+s.loadFailures >= maxAttempts:
		return false
	case s.loadFailures >= maxFailures && !c.begun:
		return false
	case s.transferFailures >= maxTransferFailures:
		return false
	case kind == secondOpinion:
		return c.gate.retries.spend(retryBurst / 2)
	}
	return kind == freeRetry || c.gate.retries.spend(retryBurst)
}

// mayReturn plans an attempt on the worker that a drain took the request off, so that a move cannot lose it.
func (c *Call) mayReturn(ctx context.Context) bool {
	s := &c.retry
	if s.drained == "" || ctx.Err() != nil || (c.begun && !c.transcript.CanResume()) {
		return false
	}
	s.returnTo, s.drained = s.drained, ""
	s.exclude = slices.DeleteFunc(slices.Clone(s.exclude), func(id string) bool { return id == s.returnTo })
	return true
}

func (c *Call) nextLeg() router.Leg {
	first, body := c.attempt == nil, c.request.Body
	return router.Leg{
		Avoid: c.retry.avoid, Exclude: c.retry.exclude, Earlier: slices.Clip(c.retry.earlier), ReturnTo: c.retry.returnTo,
		External: c.caller == Scheduler,
		// A retry has had its turn in the queue, and a scheduler decides itself when to send.
		Queue: first && c.caller != Scheduler, QueuePinned: c.queuePinned, MayBeTrial: first && c.caller == Client,
		Whole:   c.retry.whole || (c.caller == Doctor && c.routed.PrefillPin == ""),
		MayPull: c.caller == Client && body != nil && body.Endpoint.Generates() && !body.SkipsCache(),
	}
}

// retryBudget keeps retries to a share of the traffic, so that they cannot double an overload.
type retryBudget struct {
	mu    sync.Mutex
	spent float64
}

const (
	retryBurst = 512 // about the requests that are open on a worker when it dies
	retryShare = 0.25
)

func (b *retryBudget) earn() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.spent = max(b.spent-retryShare, 0)
}

func (b *retryBudget) spend(limit float64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.spent >= limit {
		return false
	}
	b.spent++
	return true
}
