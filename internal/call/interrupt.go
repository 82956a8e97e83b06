package call

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/kvrouter/kvrouter/internal/router"
)

// maxLeaveChecks bounds the work spent on a stream that turns out to have no point at which it can be resumed.
const maxLeaveChecks = 64

// An interruption lets the router take an attempt off its worker, if the request can go on elsewhere.
type interruption struct {
	cancel func(cause error)
	// canGoOn reports whether nothing would be lost. With exactly, that must not depend on what the next worker writes.
	canGoOn func(exactly bool) bool

	waiting  atomic.Bool // for the worker, and not for a slow client
	checking atomic.Bool
	checks   atomic.Int32

	mu           sync.Mutex // held while canGoOn runs, and while the stream that it reads changes
	closed, done bool
}

// CanLeave implements router.Holder.
func (i *interruption) CanLeave() bool {
	return i.waiting.Load() && !i.checking.Load() && i.checks.Load() < maxLeaveChecks
}

// Leave implements router.Holder. The check reads the whole stream, so it does not run under the router's lock.
func (i *interruption) Leave(cause error) {
	i.checking.Store(true)
	i.checks.Add(1)
	go func() {
		defer i.checking.Store(false)
		i.mu.Lock()
		defer i.mu.Unlock()
		// A worker that is only being drained can still finish the stream, so a move must be safe.
		if !i.closed && i.canGoOn(errors.Is(cause, router.ErrDrained)) {
			i.closed, i.done = true, true
			i.cancel(cause)
		}
	}()
}

// unlessDone runs a step that changes the stream, and reports false instead if the attempt has been interrupted.
func (i *interruption) unlessDone(step func()) bool {
	i.waiting.Store(false)
	i.mu.Lock()
	defer i.mu.Unlock()
	if !i.done {
		step()
	}
	return !i.done
}

// close rules out any later interruption. After it, done may be read without the lock.
func (i *interruption) close() { i.unlessDone(func() { i.closed = true }) }

// allowInterruption is called whenever the attempt is about to wait for its worker.
func (a *Attempt) allowInterruption() {
	c := a.call
	a.interruption.waiting.Store(!a.ended && !a.isCarried() && c.mayRetry() && (!c.begun || c.transcript.CanResume()))
}

func (a *Attempt) canGoOn(exactly bool) bool {
	c := a.call
	return !c.begun || c.transcript.CouldContinue(a.reservation.Addressing.Resumption(), c.resumeModel(), exactly)
}
