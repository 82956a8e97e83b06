package pool

import (
	"cmp"
	"maps"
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

// Worker is one engine in a pool. The pool's owner sets Health, Busy, Draining, Ceiling, Stale,
// TransfersFail, PeerTier and AgentCutOff, and then calls Pool.Reclassify.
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
	AgentCutOff   bool // no order reaches its agent, so it serves only the adapters that it has

	adapters         map[string]worker.Adapter
	unlistedAdapters []string // that it has run lately
	class            *class   // nil in a small fleet
	removed          bool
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
	before := len(p.ranks)
	for number := range status.Ranks {
		column, hash := p.takeColumn(), xxh3.HashString(status.ID+"/"+strconv.Itoa(number))
		rank := &Rank{Worker: w, Number: number, Follower: p.tree.Follow(column), column: column, load: scheduler.NewRank(hash)}
		at, _ := slices.BinarySearchFunc(p.ranks, hash, func(other *Rank, hash uint64) int { return cmp.Compare(other.load.Hash(), hash) })
		w.Ranks, p.ranks, p.byColumn[column] = append(w.Ranks, rank), slices.Insert(p.ranks, at, rank), rank
	}
	p.Refresh(w, status)
	at, _ := findWorker(p.workers, status.ID)
	p.workers = slices.Insert(p.workers, at, w)
	p.resize(w, before)
	return w
}

func findWorker(workers []*Worker, id string) (at int, found bool) {
	return slices.BinarySearchFunc(workers, id, func(w *Worker, id string) int { return cmp.Compare(w.Status.ID, id) })
}

// Fits reports whether a status can Refresh w. If not, it describes a worker that must replace w.
func (w *Worker) Fits(status *worker.Status) bool {
	old := &w.Status
	return old.Model == status.Model && old.URL == status.URL && old.Engine == status.Engine &&
		len(old.Ranks) == len(status.Ranks)
}

// Refresh takes a later status of a worker. The ranks' Followers must be told separately.
func (p *Pool) Refresh(w *Worker, status worker.Status) {
	if !slices.Equal(w.Status.Adapters, status.Adapters) {
		p.adapterHolders.list(w, status.Adapters)
	}
	if !w.removed {
		p.prefillWorkers += flag(1, status.Role == worker.Prefill) - flag(1, w.onlyPrefills())
		p.changeBlockSize(w.Status.BlockSize, status.BlockSize)
	}
	w.Status = status
	for number, rank := range w.Ranks {
		state := status.Ranks[number]
		if state.Epoch != rank.epoch || (state.Mode == worker.Exact && rank.reported != worker.Exact) {
			p.Forget(rank)
		}
		rank.epoch, rank.reported = state.Epoch, state.Mode
		rank.load.SetAdapterSlots(status.AdapterSlots)
		p.noteKeyedTokens(rank)
	}
	p.Reclassify(w)
}

// Remove stops routing to a worker. Its reservations stay valid until they are released.
// Emptying its columns can be slow, so the owner then calls Worker.Close without
// holding the pool, and Recycle after that.
func (p *Pool) Remove(w *Worker) {
	if w.removed {
		return
	}
	before := len(p.ranks)
	w.removed, p.prefillWorkers = true, p.prefillWorkers-flag(1, w.onlyPrefills())
	p.workers = without(p.workers, w)
	for _, rank := range w.Ranks {
		p.predictions.Close(rank.column)
		p.ranks, p.byColumn[rank.column] = without(p.ranks, rank), nil
	}
	p.adapterHolders.remove(w)
	p.changeBlockSize(w.Status.BlockSize, 0)
	p.resize(w, before)
}

func without[T comparable](s []T, leaving T) []T {
	at := slices.Index(s, leaving)
	return slices.Delete(s, at, at+1)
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
	p.byColumn = append(p.byColumn, nil)
	return len(p.byColumn) - 1
}

// changeBlockSize takes 0 for a worker that comes or goes.
func (p *Pool) changeBlockSize(from, to int) {
	if from == to {
		return
	}
	p.workersBySize[from]--
	p.workersBySize[to]++
	maps.DeleteFunc(p.workersBySize, func(size, workers int) bool { return size == 0 || workers == 0 })
	p.blockSizes = slices.Sorted(maps.Keys(p.workersBySize))
}

// noteKeyedTokens follows each change to a rank's prompts in flight.
func (p *Pool) noteKeyedTokens(rank *Rank) {
	rank.load.SetKeyedTokens(p.predictions.BlocksInFlight(rank.column) * rank.Worker.Status.BlockSize)
}

func (w *Worker) onlyPrefills() bool { return w.Status.Role == worker.Prefill }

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
