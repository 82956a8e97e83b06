package router

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// Each turn at a model's write lock waits for the queries under way. A large fleet's heartbeats
// come faster than those turns, so they are applied in batches, at the latest by the next tick.
const (
	batchFromWorkers = 512
	statusesInABatch = 32
)

type pendingStatus struct {
	member   *member
	status   worker.Status
	overNATS bool
}

// refresh needs s.mu.
func (s *Members) refresh(now time.Time, w *member, status worker.Status, overNATS bool) {
	m := w.model
	m.checkWeights(now, &status)
	m.pending = append(m.pending, pendingStatus{w, status, overNATS})
	// A first status cannot wait, nor one from another agent or after a restart, since the updates that follow depend on it.
	canWait := overNATS && len(m.members) >= batchFromWorkers && w.inbox.listensTo(status.Agent) && hasSameEpochs(&w.Status, &status)
	if !canWait || len(m.pending) == statusesInABatch {
		s.applyPending(now, m)
	}
	for number := 0; overNATS && number < len(status.Ranks); number++ {
		w.post(status.Agent, position(number, status.Ranks[number]))
	}
}

func hasSameEpochs(a, b *worker.Status) bool {
	return slices.EqualFunc(a.Ranks, b.Ranks, func(x, y worker.Rank) bool { return x.Epoch == y.Epoch })
}

func (s *Members) applyAllPending(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.models() {
		if len(m.pending) > 0 {
			s.applyPending(now, m)
		}
	}
}

// applyPending needs s.mu.
func (s *Members) applyPending(now time.Time, m *model) {
	var renamed bool
	m.locked(func() {
		for i := range m.pending {
			w, status := m.pending[i].member, &m.pending[i].status
			if m.members[w.id] != w {
				continue
			}
			wasDraining := w.Status.Draining
			renamed = w.refresh(now, *status, m.pending[i].overNATS) || renamed
			if status.Draining != wasDraining {
				s.replicas.applyTo(w)
			}
		}
	})
	m.pending = slices.Delete(m.pending, 0, len(m.pending))
	if renamed {
		s.publishNames()
	}
}
