package router

import (
	"time"

	"go.uber.org/zap"
)

// Goodbye removes a worker whose agent is stopping.
func (s *Members) Goodbye(workerID, agent string) {
	defer s.exitOnPanic()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.ownAgents, agent)
	s.absent.goodbye(workerID, agent)
	w := s.get(workerID)
	if s.background.Err() != nil || w == nil || w.Status.Agent != agent {
		return
	}
	if own := w.ownStatus; own != nil && s.ownAgents[own.Agent] && w.Fits(own) { // it stood by while the other polled
		s.refresh(s.now(), w, *own, false)
		return
	}
	s.remove(w, "its agent said goodbye")
	if !w.Status.InRouter {
		s.replicas.endDrain(workerID)
	}
}

// Disown has a stopped agent of this router yield to the next one that is announced for its worker.
func (s *Members) Disown(agent string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.ownAgents, agent)
}

// sweep reviews every worker, and removes the workers and models that are gone.
func (s *Members) sweep(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.removeDisplaced(now)
	s.absent.expire(now)
	for _, m := range s.models() {
		var gone []*member
		m.eachUnder(&m.mu, func(w *member) {
			w.sweep(now)
			if w.monitor.IsGone(now) && !s.ownAgents[w.Status.Agent] && s.config.Fleet.Connected() {
				gone = append(gone, w)
			}
		})
		for _, w := range gone {
			s.absent.keep(w)
			s.remove(w, "its agent is silent and its probes fail")
		}
		s.retireIfUnused(now, m)
	}
}

// removeDisplaced removes silent workers whose address a later one has taken, since their probes pass for ever. It needs s.mu.
func (s *Members) removeDisplaced(now time.Time) {
	lastHeard := map[*member]time.Time{} // of the silent ones
	s.each(func(w *member) {
		if _, heard := w.monitor.Times(); w.monitor.AgentIsSilent(now) {
			lastHeard[w] = heard
		}
	})
	if len(lastHeard) == 0 {
		return
	}
	takenAt := map[string]time.Time{} // by URL
	s.each(func(w *member) {
		if joined, _ := w.monitor.Times(); !w.monitor.AgentIsSilent(now) && joined.After(takenAt[w.Status.URL]) {
			takenAt[w.Status.URL] = joined
		}
	})
	for w, heard := range lastHeard {
		if takenAt[w.Status.URL].After(heard) && !s.ownAgents[w.Status.Agent] {
			s.remove(w, "its agent is silent, and another worker has its address")
		}
	}
}

// remove needs s.mu.
func (s *Members) remove(w *member, reason string) {
	m := w.model
	w.leave()
	s.byID.Delete(w.id)
	s.count--
	m.locked(func() {
		w.monitor.Leave()
		m.pool.Remove(w.Worker)
		delete(m.members, w.id)
		delete(m.byInstance, w.InstanceID)
		m.departed, m.emptiedAt = append(m.departed, w), s.now()
		w.tokens.Leave()
	})
	if len(m.members) == 0 || len(preloadedAdapters(&w.Status)) > 0 {
		s.publishNames()
	}
	s.start(func() {
		w.Close()
		m.locked(func() { m.pool.Recycle(w.Worker) })
	})
	s.log(zap.InfoLevel, "worker left", "worker", w.id, "reason", reason)
}
