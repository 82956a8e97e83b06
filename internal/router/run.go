package router

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// Run keeps time for the router until ctx ends.
func (r *Router) Run(ctx context.Context) {
	defer r.shutDown()
	defer r.exitOnPanic() // first, since shutDown waits for tasks that may wait for a lock
	r.start(r.writeLog)
	const ticksPerSweep = int(time.Second / pool.TickInterval)
	ticker := time.NewTicker(pool.TickInterval)
	defer ticker.Stop()
	kept := keeper{router: r, ordered: map[keptCopy]time.Time{}}
	for ticks := 1; ; ticks++ {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		now := r.now()
		r.tick(now)
		if ticks%ticksPerSweep == 0 {
			kept.sweep(now)
			r.sweep(now)
		}
	}
}

// tick does what requests wait for.
func (r *Router) tick(now time.Time) {
	r.Members.applyAllPending(now)
	for _, m := range r.Members.models() {
		m.locked(func() { m.tickMembers(now) })
		m.locked(func() { m.pool.Tick(now) })
	}
	r.Replicas.share(now)
	r.checkReadiness(now)
}

// tickMembers has the members of a large fleet take turns, since requests wait for the lock.
func (m *model) tickMembers(now time.Time) {
	const maxInATick = 512
	workers := m.pool.Workers()
	for range min(len(workers), maxInATick) {
		m.nextTicked = (m.nextTicked + 1) % len(workers)
		w := m.members[workers[m.nextTicked].Status.ID]
		w.interruptAttempts(now)
		w.pullIfBehind(now)
	}
	m.watchDeparted(now)
}

// sweep does what can wait a second.
func (r *Router) sweep(now time.Time) {
	r.Replicas.expire(now)
	r.Evictions.expire(now)
	r.Members.sweep(now)
}
