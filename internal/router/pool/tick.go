package pool

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// TickInterval is how often the owner should call Tick.
const TickInterval = 50 * time.Millisecond

// maxRanksInATick keeps a tick brief, since requests wait for it. The ranks of a larger fleet take turns.
const maxRanksInATick = largeFleet

// Tick does what depends on time alone, and notes how full each cache is.
func (p *Pool) Tick(now time.Time) {
	p.tickRanks(now)
	p.awaitingEvents = slices.DeleteFunc(p.awaitingEvents, func(r *Reservation) bool {
		if r.rank.Mode() != worker.Exact {
			p.remember(now, r) // the events that it waited for may never come
		} else if r.graceEnds.After(now) && r.epoch == r.rank.epoch && !p.isMirrored(r) {
			return false
		}
		p.closePrompts(r)
		return true
	})
	for _, r := range p.queue.Expire(now) {
		if r.entry.heldAt.IsZero() {
			r.settle(errQueueTimeout(p.config.QueueWait))
		} else if p.score(now, r) != nil { // had it not been held, it might have found the queue short
			p.book(now, r)
		}
	}
	p.admission.surveyRuns(now)
	p.admission.letIn(now)
	p.walk(now)
}

func (p *Pool) tickRanks(now time.Time) {
	p.loads = p.loads[:0]
	for range min(len(p.ranks), maxRanksInATick) {
		p.nextTicked %= len(p.ranks)
		rank := p.ranks[p.nextTicked]
		w := rank.Worker
		p.loads, p.nextTicked = append(p.loads, rank.load), p.nextTicked+1
		rank.load.SetCache(p.CachedBlocks(rank)*w.Status.BlockSize, w.Status.CacheBlocks*w.Status.BlockSize)
		if rank.predictsForEvents && rank.Mode() == worker.Exact {
			p.Forget(rank)
		}
		p.predictions.Expire(rank.column, now)
		p.adapterHolders.prune(w)
		p.Reclassify(w)
	}
	p.scheduler.SetUsualPause(p.admission.runs.knownPause())
	p.scheduler.Tick(now, p.loads)
}
