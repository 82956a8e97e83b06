package sim

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

// rank runs one core engine against the wall clock.
type rank struct {
	index   int
	speedup float64
	started time.Time
	feed    *feed
	peers   *peerTier    // nil without Config.PeerTier
	open    atomic.Int64 // sequences whose response has not ended, held ones too

	mu      sync.Mutex
	engine  *core.Engine
	now     time.Duration // the engine's time
	timer   *time.Timer
	stopped bool
	lastID  uint64
	active  map[uint64]*choice
}

func newRank(p *process, index int) *rank {
	r := &rank{
		index:   index,
		speedup: p.config.Speedup,
		started: p.started,
		feed:    newFeed(p, index),
		engine:  core.New(p.config.coreConfig(p.seed)),
		active:  map[uint64]*choice{},
	}
	r.timer = time.AfterFunc(time.Hour, func() { r.do(func(time.Duration) {}) })
	return r
}

// do calls act with the engine locked and up to date, and passes on what follows.
func (r *rank) do(act func(now time.Duration)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.speedup < Instant {
		r.advance(time.Duration(float64(time.Since(r.started)) * r.speedup))
	}
	act(r.now)
	for next, busy := r.engine.Next(); busy && !r.stopped; next, busy = r.engine.Next() {
		if r.speedup < Instant && next > r.now {
			r.timer.Reset(time.Duration(float64(next-r.now)/r.speedup) + 1)
			return
		}
		r.advance(next)
	}
}

// advance publishes events before it wakes responses, so that a client that has
// its answer can count on the events being on their way.
func (r *rank) advance(now time.Duration) {
	r.now = max(r.now, now)
	out := r.engine.Advance(r.now)
	for _, batch := range out.Batches {
		r.feed.publish(batch.Events)
	}
	for _, progress := range out.Progress {
		if c := r.active[progress.ID]; c != nil {
			c.report(progress)
		}
		if progress.Done {
			delete(r.active, progress.ID)
		}
	}
}

// submit starts all the choices at the same instant.
func (r *rank) submit(choices []*choice) (err error) {
	r.do(func(now time.Duration) {
		for _, c := range choices {
			r.lastID++
			c.request.ID = r.lastID
			if err = r.engine.Submit(now, c.request); err != nil {
				return
			}
			r.active[c.request.ID] = c
		}
	})
	return err
}

// abort drops whichever of the choices are unfinished.
func (r *rank) abort(choices []*choice) {
	r.do(func(now time.Duration) {
		for _, c := range choices {
			if r.active[c.request.ID] != nil {
				delete(r.active, c.request.ID)
				r.engine.Abort(now, c.request.ID)
			}
		}
	})
}

func (r *rank) reset(announce bool) (done bool) {
	r.do(func(now time.Duration) {
		if done = r.engine.Reset(now); done && announce {
			r.engine.Publish(now)
		}
	})
	return done
}

// stats counts a held response as running, though the engine is done with it.
func (r *rank) stats() (stats core.Stats) {
	r.do(func(time.Duration) { stats = r.engine.Stats() })
	stats.Running = max(stats.Running, int(r.open.Load())-stats.Waiting)
	return stats
}

// busyAdapters lists the adapters of unfinished requests, with repeats.
func (r *rank) busyAdapters() (running, waiting []string) {
	r.do(func(time.Duration) {
		for _, c := range r.active {
			switch name := c.request.Scope.Adapter; {
			case name == "":
			case c.generated.Load() > 0:
				running = append(running, name)
			default:
				waiting = append(waiting, name)
			}
		}
	})
	return running, waiting
}

func (r *rank) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
	r.timer.Stop()
	r.feed.stop()
}
