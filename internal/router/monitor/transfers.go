package monitor

import (
	"fmt"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// A failed transfer counts against both of its workers. A prefill worker is allowed one more,
	// so that one broken decode worker is set aside first, and does not take its partner with it.
	failedTransfersToPause = 3

	firstTransferPause, maxTransferPause = 5 * time.Second, time.Minute
)

// transfers follows whether KV gets to or from a worker. Nothing else shows a closed port between two healthy workers.
type transfers struct {
	failures int // in a row
	pause    time.Duration
	retryAt  time.Time
}

// Transferred takes the outcome of a split request of which the worker ran either leg.
func (m *Monitor) Transferred(now time.Time, arrived bool) {
	t, limit := &m.transfers, failedTransfersToPause
	if m.worker.Status.Role == worker.Prefill {
		limit++
	}
	wasRaised := t.pause > 0
	if arrived {
		*t = transfers{}
	} else {
		t.failures++
	}
	if t.failures >= limit && !now.Before(t.retryAt) {
		t.pause = min(max(2*t.pause, firstTransferPause), maxTransferPause)
		t.retryAt = now.Add(t.pause)
	}
	if !m.left && (wasRaised || t.pause > 0) {
		m.Review(now)
	}
}

func (m *Monitor) reviewTransfers(now time.Time, raise raiser) {
	t, status := &m.transfers, &m.worker.Status
	if now.Sub(t.retryAt) > problemLife && t.pause > 0 {
		*t = transfers{}
	}
	m.worker.TransfersFail = now.Before(t.retryAt)
	fix := "remove role= from the worker, since its engine cannot split requests"
	if splitter, splits := m.worker.Addressing.(engine.Splitter); splits {
		fix = splitter.SplitAdvice()
	}
	switch {
	case status.Role != worker.Both && status.Transfer == "":
		raise(worker.CannotSplit, worker.Exact, fmt.Sprintf("it has role=%s, but its engine was not started to transfer KV", status.Role), fix)
	case t.pause > 0:
		raise(worker.CannotSplit, worker.Exact, "the KV of its latest split requests did not reach the decode worker", fix)
	}
}
