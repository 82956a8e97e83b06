package monitor

import (
	"fmt"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	missedPullsToPause           = 4
	firstPullPause, maxPullPause = 10 * time.Second, 4 * time.Minute
)

// pulls follows whether prefixes get to or from a worker. An engine computes what it cannot pull, and says nothing of it.
type pulls struct {
	misses   int // in a row
	missedAt time.Time
	partner  string // in the latest miss
	pause    time.Duration
}

// Pulled takes the outcome of a pull that the worker was either end of. Pulls that were under way together miss only once.
func (m *Monitor) Pulled(now, booked time.Time, partner string, arrived bool) {
	p, wasRaised := &m.pulls, m.pulls.pause > 0
	switch {
	case arrived:
		*p = pulls{}
	case booked.After(p.missedAt):
		p.misses, p.missedAt, p.partner = p.misses+1, now, partner
		if p.misses >= missedPullsToPause {
			p.pause = min(max(2*p.pause, firstPullPause), maxPullPause)
		}
	}
	if wasRaised || p.pause > 0 {
		m.Review(now)
	}
}

func (m *Monitor) reviewPulls(now time.Time, raise raiser) {
	p, address := &m.pulls, m.worker.Status.PeerAddress
	if now.Sub(p.missedAt) > problemLife {
		*p = pulls{}
	}
	puller, canPull := m.worker.Addressing.(engine.Puller)
	m.worker.PeerTier = canPull && address != "" && now.Sub(p.missedAt) >= p.pause
	if canPull && p.pause > 0 {
		cause := fmt.Sprintf("its latest pulls moved nothing, the last with worker %s; its own peer address is %s", p.partner, address)
		raise(worker.PullsFail, worker.Exact, cause, puller.PullAdvice())
	}
}
