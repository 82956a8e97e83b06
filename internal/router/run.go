package router

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// Run keeps time for the router until ctx ends.
func (r *Router) Run(ctx context.Context) {
	defer r.shutDown()
	const ticksPerSweep = int(time.Second / pool.TickInterval)
	ticker := time.NewTicker(pool.TickInterval)
	defer ticker.Stop()
	for ticks := 1; ; ticks++ {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		now := r.now()
		r.tick(now)
		if ticks%ticksPerSweep == 0 {
			r.sweep(now)
		}
	}
}

func (r *Router) shutDown() {
	r.membership.Lock()
	r.stopped = true
	r.membership.Unlock()
	r.stop()
	r.tasks.Wait()
}

// tick does what requests wait for.
func (r *Router) tick(now time.Time) {
	for _, m := range r.names.Load().models {
		m.mu.Lock()
		m.pool.Tick(now)
		for _, w := range m.members {
			r.pullIfBehind(now, w)
		}
		m.mu.Unlock()
	}
	r.shareState(now)
	r.checkReadiness(now)
}

// sweep does what can wait a second.
func (r *Router) sweep(now time.Time) {
	r.expireLeases(now)
	r.expireReplicas(now)
	r.membership.Lock()
	defer r.membership.Unlock()
	r.removeDisplaced(now)
	for _, m := range r.names.Load().models {
		var gone []*member
		m.mu.Lock()
		for _, w := range m.members {
			r.review(now, w)
			r.pinAdapters(w)
			w.reportEngineLoad(now)
			if r.isGone(now, w) {
				gone = append(gone, w)
			}
		}
		m.mu.Unlock()
		for _, w := range gone {
			r.remove(w, "its agent is silent and its probes fail")
		}
		r.retireIfUnused(now, m)
	}
}
