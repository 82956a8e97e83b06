package pool

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Health is whether a worker should get requests.
type Health uint8

// The states of health.
const (
	Healthy Health = iota
	Suspect        // it does not answer probes in time, which may be the fault of the probes
	Ejected        // it fails requests that its peers serve, or is asleep
	Down           // it refuses connections, or says itself that it cannot serve
)

// Worker is one engine in a pool. The pool's owner sets Health, Busy, Draining, Ceiling, Stale and PeerTier.
type Worker struct {
	Status     worker.Status
	InstanceID uint64
	Ranks      []*Rank
	Addressing engine.Addressing

	Health   Health
	Busy     bool // it has just asked for less traffic, or shows no sign of work
	Draining bool
	Ceiling  worker.Mode // the best mode that the router's own observations allow
	Stale    bool        // the mirror has been cut off for too long to be of use
	// TransfersFail keeps it out of splits, unless a request has no other way.
	TransfersFail bool
	PeerTier      bool // it can pull a prefix from another such worker

	adapters map[string]worker.Adapter
	removed  bool
}

// Rank is one data-parallel rank of a worker, and one candidate for a request.
type Rank struct {
	Worker   *Worker
	Number   int
	Follower *index.Follower

	column   int
	load     *scheduler.Rank
	epoch    uint64
	reported worker.Mode

	runs          []*run // those that were live at the last tick, and any since
	liveTokens    int
	overflowUntil time.Time // until then it takes the runs that no rank has room for

	receiving         []*Reservation    // those whose KV has yet to come from another worker
	predictsForEvents bool              // some of its predictions stand in for events
	openHitPoints     map[block.Key]int // of the prompts in flight, if the model is hybrid
}

// InstanceID is the number that stands for a worker's id. It is the same on every
// replica, never 0, and exact as a JSON number.
func InstanceID(id string) uint64 { return max(xxh3.HashString(id)>>11, 1) }

// Add takes a new worker in, as healthy.
func (p *Pool) Add(status worker.Status, addressing engine.Addressing) *Worker {
	w := &Worker{InstanceID: InstanceID(status.ID), Addressing: addressing, Ceiling: worker.Exact}
	for number := range status.Ranks {
		column := p.takeColumn()
		w.Ranks = append(w.Ranks, &Rank{
			Worker: w, Number: number, Follower: p.tree.Follow(column), column: column,
			load: scheduler.NewRank(xxh3.HashString(status.ID + "/" + strconv.Itoa(number))),
		})
	}
	p.Refresh(w, status)
	at, _ := slices.BinarySearchFunc(p.workers, status.ID, func(other *Worker, id string) int {
		return cmp.Compare(other.Status.ID, id)
	})
	p.workers = slices.Insert(p.workers, at, w)
	p.listBlockSizes()
	return w
}

// Fits reports whether a status can Refresh w. If not, it describes a worker that must replace w.
func (w *Worker) Fits(status *worker.Status) bool {
	old := &w.Status
	return old.Model == status.Model && old.URL == status.URL && old.Engine == status.Engine &&
		len(old.Ranks) == len(status.Ranks)
}

// Refresh takes a later status of a worker. The ranks' Followers must be told separately.
func (p *Pool) Refresh(w *Worker, status worker.Status) {
	resized := w.Status.BlockSize != status.BlockSize
	if !slices.Equal(w.Status.Adapters, status.Adapters) {
		w.adapters = make(map[string]worker.Adapter, len(status.Adapters))
		for _, adapter := range status.Adapters {
			w.adapters[adapter.EngineName] = adapter
		}
	}
	if !w.removed {
		p.prefillWorkers += flag(1, status.Role == worker.Prefill) - flag(1, w.onlyPrefills())
	}
	w.Status = status
	for number, rank := range w.Ranks {
		state := status.Ranks[number]
		if state.Epoch != rank.epoch || (state.Mode == worker.Exact && rank.reported != worker.Exact) {
			p.Forget(rank)
		}
		rank.epoch, rank.reported = state.Epoch, state.Mode
		rank.load.SetAdapterSlots(status.AdapterSlots)
	}
	if resized {
		p.listBlockSizes()
	}
}

// Remove stops routing to a worker. Its reservations stay valid until they are released.
// Emptying its columns can be slow, so the owner then calls Worker.Close without
// holding the pool, and Recycle after that.
func (p *Pool) Remove(w *Worker) {
	p.prefillWorkers -= flag(1, w.onlyPrefills() && !w.removed)
	w.removed = true
	p.workers = slices.DeleteFunc(p.workers, func(other *Worker) bool { return other == w })
	for _, rank := range w.Ranks {
		p.predictions.Close(rank.column)
	}
	p.listBlockSizes()
}

// Close takes a removed worker's blocks out of the index.
func (w *Worker) Close() {
	for _, rank := range w.Ranks {
		rank.Follower.Close()
	}
}

// Recycle frees the columns of a closed worker.
func (p *Pool) Recycle(w *Worker) {
	for _, rank := range w.Ranks {
		p.freeColumns = append(p.freeColumns, rank.column)
	}
}

func (p *Pool) takeColumn() int {
	if last := len(p.freeColumns) - 1; last >= 0 {
		column := p.freeColumns[last]
		p.freeColumns = p.freeColumns[:last]
		return column
	}
	p.columns++
	return p.columns - 1
}

func (p *Pool) listBlockSizes() {
	var sizes []int
	for _, w := range p.workers {
		if !slices.Contains(sizes, w.Status.BlockSize) {
			sizes = append(sizes, w.Status.BlockSize)
		}
	}
	p.blockSizes = sizes
}

func (w *Worker) onlyPrefills() bool { return w.Status.Role == worker.Prefill }

// Adapter returns an adapter's state on the worker, which is empty if it has none.
func (w *Worker) Adapter(engineName string) worker.Adapter { return w.adapters[engineName] }

// Mode is the worst mode of the worker's ranks.
func (w *Worker) Mode() worker.Mode {
	mode := worker.Exact
	for _, rank := range w.Ranks {
		mode = mode.Worse(rank.Mode())
	}
	return mode
}

// Speeds is the mean over those of the worker's ranks that have been seen at work.
func (w *Worker) Speeds() (mean scheduler.Speeds) {
	var prefills, decodes float64
	for _, rank := range w.Ranks {
		speeds := rank.load.Speeds()
		if speeds.Prefill > 0 {
			prefills++
			mean.Prefill += (speeds.Prefill - mean.Prefill) / prefills
		}
		if speeds.Decode > 0 {
			decodes++
			mean.Decode += (speeds.Decode - mean.Decode) / decodes
		}
	}
	return mean
}

// Mode is what the agent reports, lowered by what the router has seen.
func (r *Rank) Mode() worker.Mode {
	mode := r.reported.Worse(r.Worker.Ceiling)
	if r.Follower.Behind() {
		return mode.Worse(worker.Partial)
	}
	return mode
}

// Load is the rank as the scheduler sees it.
func (r *Rank) Load() *scheduler.Rank { return r.load }

// A mirror that has only just been cut off is still the best guess at older prompts.
func (r *Rank) trustsMirror() bool { return r.reported != worker.Predicted && !r.Worker.Stale }
