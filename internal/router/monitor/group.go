package monitor

import (
	"math"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	// memoryLife is how long a refusal or a failed request is remembered.
	memoryLife  = time.Minute
	maxMemories = 1 << 12
	// A worker that has delivered within this long shows what the model's workers can do.
	evidenceLife = 10 * time.Minute
)

// Group is the workers of one model, against whom each of them is judged. The zero value is empty.
type Group struct {
	monitors []*Monitor
	ejected  []*Monitor // for their conduct
	open     int        // attempts

	// delivered has the latest two workers to deliver, so that each worker can find a peer's.
	delivered [2]delivery
	// The slowest recent seconds for each unit of prefill before a first token, and for each token of an unstreamed answer.
	prefillPace, answerPace fadingMax

	sharedRefusals memory[struct{}] // by signature: those that a second worker made too
	unanswered     memory[*Attempt] // by prompt: failures that the client saw, and may send again
	missingRoutes  missingRoutes

	links map[link]time.Time // when this replica first used each
}

type delivery struct {
	by *Monitor
	at time.Time
}

func (g *Group) noteDelivery(now time.Time, by *Monitor) {
	if g.delivered[0].by != by {
		g.delivered[1] = g.delivered[0]
	}
	g.delivered[0] = delivery{by, now}
}

// peerDelivered returns when another worker last delivered, or the zero time.
func (g *Group) peerDelivered(m *Monitor) time.Time {
	if g.delivered[0].by != m {
		return g.delivered[0].at
	}
	return g.delivered[1].at
}

// peersAccept is true if other workers are seen to take requests.
func (g *Group) peersAccept(now time.Time, m *Monitor) bool {
	return g.open > len(m.conduct.open) || now.Sub(g.peerDelivered(m)) < evidenceLife
}

// mayEject keeps half of the working workers in service. Past that, the rest could not carry the load.
func (g *Group) mayEject(m *Monitor) bool {
	serving, ejected := 0, 0
	for _, other := range g.monitors {
		switch {
		case other == m || !other.isWorking():
		case other.conduct.ejectedFor != nil:
			ejected++
		default:
			serving++
		}
	}
	return serving > ejected
}

// isWorking is true of a worker that gets requests, unless it is ejected.
func (m *Monitor) isWorking() bool {
	return m.health.state == pool.Healthy && !m.worker.Status.Asleep && !m.worker.Draining
}

// peersBreakRate is the mean share of their streams that the other workers break off. It is 1 if they have served none.
func (g *Group) peersBreakRate(now time.Time, m *Monitor) float64 {
	var sum, count float64
	for _, other := range g.monitors {
		if other != m && now.Sub(other.conduct.deliveredAt) < evidenceLife {
			sum, count = sum+other.conduct.breakRate, count+1
		}
	}
	if count == 0 {
		return 1
	}
	return sum / count
}

// DueForTrial returns an ejected worker that should get the next request that can be retried, or nil.
func (g *Group) DueForTrial(now time.Time) *Monitor {
	due := slices.IndexFunc(g.ejected, func(m *Monitor) bool {
		return !now.Before(m.conduct.trialAt) && m.isWorking()
	})
	if due < 0 {
		return nil
	}
	return g.ejected[due]
}

// Unanswered returns the attempt that last failed a client with this prompt, or nil. Its worker is the one to avoid.
func (g *Group) Unanswered(now time.Time, hash uint64) *Attempt {
	attempt, _ := g.unanswered.get(now, hash)
	return attempt
}

// WorkerID is the worker that an attempt went to.
func (a *Attempt) WorkerID() string { return a.monitor.worker.Status.ID }

// fadingMax is the largest recent value. The zero value has seen none.
type fadingMax struct {
	value float64
	at    time.Time
}

// add halves the past every ten seconds. Nothing fades while nothing is added, since an idle fleet gets no faster.
func (f *fadingMax) add(now time.Time, value float64) {
	const halfLife = 10 * time.Second
	elapsed := min(now.Sub(f.at), halfLife)
	f.value, f.at = max(f.value*math.Exp2(-elapsed.Seconds()/halfLife.Seconds()), value), now
}

// memory is a map whose entries expire. When it is full, it starts afresh. The zero value is empty.
type memory[V any] struct{ entries map[uint64]dated[V] }

type dated[V any] struct {
	value V
	at    time.Time
}

func (m *memory[V]) put(now time.Time, key uint64, value V) {
	if m.entries == nil || len(m.entries) >= maxMemories {
		m.entries = map[uint64]dated[V]{}
	}
	m.entries[key] = dated[V]{value, now}
}

func (m *memory[V]) get(now time.Time, key uint64) (value V, ok bool) {
	if entry, found := m.entries[key]; found && now.Sub(entry.at) < memoryLife {
		return entry.value, true
	}
	return value, false
}
