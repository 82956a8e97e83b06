package router

import (
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// Goodbye removes a worker whose agent is stopping.
func (r *Router) Goodbye(workerID, agent string) {
	defer r.exitOnPanic()
	r.membership.Lock()
	defer r.membership.Unlock()
	// Only holders of r.membership write a status.
	if w := r.member(workerID); !r.stopped && w != nil && w.Status.Agent == agent {
		r.remove(w, "its agent said goodbye")
		if !w.Status.InRouter {
			r.undrainIfLeft(workerID)
		}
	}
}

// isGone tells a dead worker from one that is merely cut off from NATS.
func (r *Router) isGone(now time.Time, w *member) bool {
	patience := 10 * time.Second
	if w.Health == pool.Suspect {
		patience = time.Minute
	}
	return w.Health != pool.Healthy && now.Sub(w.health.since) > patience && now.Sub(w.heard) > patience &&
		!r.ownAgents[w.Status.Agent] && r.config.Fleet.Connected()
}

// removeDisplaced removes silent workers whose address a later one has taken, since
// their probes pass for ever. It needs r.membership.
func (r *Router) removeDisplaced(now time.Time) {
	var silent []*member
	takenAt := map[string]time.Time{} // by URL
	// Only holders of r.membership write what is read here.
	for _, w := range r.members {
		if w.isSilent(now) {
			silent = append(silent, w)
		} else if w.joined.After(takenAt[w.Status.URL]) {
			takenAt[w.Status.URL] = w.joined
		}
	}
	for _, w := range silent {
		if takenAt[w.Status.URL].After(w.heard) && !r.ownAgents[w.Status.Agent] {
			r.remove(w, "its agent is silent, and another worker has its address")
		}
	}
}

// remove needs r.membership.
func (r *Router) remove(w *member, reason string) {
	m := w.model
	w.stopTasks()
	r.mu.Lock()
	delete(r.members, w.Status.ID)
	m.mu.Lock()
	m.pool.Remove(w.Worker)
	delete(m.members, w.Status.ID)
	m.emptiedAt = r.now()
	m.noteTokenParity()
	last := len(m.members) == 0
	m.mu.Unlock()
	if last || len(preloadedAdapters(&w.Status)) > 0 {
		r.publishNames()
	}
	r.mu.Unlock()
	r.tasks.Go(func() {
		w.Close()
		m.mu.Lock()
		defer m.mu.Unlock()
		m.pool.Recycle(w.Worker)
	})
	r.log.Info("worker left", zap.String("worker", w.Status.ID), zap.String("reason", reason))
}
