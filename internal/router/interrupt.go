package router

import (
	"errors"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// The reasons to take a request off its worker.
var (
	ErrStalled = errors.New("the worker is down, asleep or shows no sign of work")
	ErrDrained = errors.New("the worker is being drained")
)

// maxLeavingInATick spreads the prefills that a worker's requests bring to the others.
const maxLeavingInATick = 64

// Holder is whoever has sent a reservation's request. Its methods are called under a lock, and must not block.
type Holder interface {
	// CanLeave reports whether the request could go on with another worker.
	CanLeave() bool
	// Leave asks for that. It may be called again.
	Leave(cause error)
}

// interruptAttempts has the requests that would do better elsewhere leave the worker.
func (w *member) interruptAttempts(now time.Time) {
	room := maxLeavingInATick
	leave := func(v *Reservation, cause error) {
		if room == 0 || !v.holder.CanLeave() {
			return
		}
		// A worker that is only being drained can still finish the request, so a move must not depend on a load.
		if other, ok := w.otherWorker(now, v); ok && (!errors.Is(cause, ErrDrained) || v.loadAhead(&other)) {
			v.holder.Leave(cause)
			room--
		}
	}
	for _, attempt := range w.monitor.Tick(now) {
		if v := w.sent[attempt]; !v.mayAwaitDecodeLeg(now) {
			leave(v, ErrStalled)
		}
	}
	w.act()
	if w.moving {
		for attempt, v := range w.sent {
			if attempt.Streamed {
				leave(v, ErrDrained)
			}
		}
	}
}

// watchDeparted goes on judging the workers that have left, since their hosts may vanish with requests on them. It needs the model's lock.
func (m *model) watchDeparted(now time.Time) {
	m.departed = slices.DeleteFunc(m.departed, func(w *member) bool {
		if len(w.sent) == 0 {
			w.unwatch()
			return true
		}
		w.interruptAttempts(now)
		return false
	})
}

// otherWorker reports whether a healthy worker of the same engine could take a request over, and where it would go.
func (w *member) otherWorker(now time.Time, v *Reservation) (_ pool.Decision, ok bool) {
	request := v.request
	request.Exclude, request.Candidates = request.Exclude.With(w.id), 0
	switch {
	case v.Trial && v.attempt.Prefill:
		request.PrefillWorker = ""
	case v.Trial:
		request.Workers = nil
	}
	other, err := w.model.pool.Query(now, &request)
	if err != nil {
		return other, false
	}
	info := &other.Target.Worker
	fits := info.MaxContext == 0 || info.MaxContext >= min(v.Target.Worker.MaxContext, other.PromptTokens+max(request.MaxTokens, 1))
	return other, fits && info.Engine == w.Status.Engine && w.model.members[other.Worker].Health == pool.Healthy
}

// loadAhead reports whether the workers of a decision have the request's adapter, and has each that lacks it try once to load it.
// It needs the model's lock.
func (v *Reservation) loadAhead(next *pool.Decision) (loaded bool) {
	loaded = true
	for _, leg := range []*pool.Decision{next, next.Prefill} {
		if leg == nil || v.request.AdapterSource != pool.Registry || leg.Target.Adapter.State == worker.AdapterReady {
			continue
		}
		loaded = false
		if w := v.member.model.members[leg.Worker]; !slices.Contains(v.loadingOn, w.id) {
			v.loadingOn = append(v.loadingOn, w.id)
			w.start(func() { _, _ = w.loadAdapter(w.present, v.version) }) // the worker's status tells how it went
		}
	}
	return loaded
}
