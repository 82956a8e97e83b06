// Package pool joins the index and the scheduler for the workers of one model.
//
// It is the router's pure core: it does no I/O and is handed the time, so replay
// and simulations drive the very code that serves. Query and the getters only
// read, and may run together; every other call needs the Pool to itself. A Rank's
// Follower has its own lock and needs no other.
package pool

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// PredictionLife is how long a finished prompt is taken to stay cached where no event will tell.
const PredictionLife = 10 * time.Minute

// The queue's bounds, unless the operator sets others.
const (
	DefaultQueueLength = 4096
	DefaultQueueWait   = time.Minute
)

// Config tunes a Pool.
type Config struct {
	Scheduler   scheduler.Config
	QueueLength int // 0 turns the queue off
	QueueWait   time.Duration
}

// Pool is the workers that serve one model.
type Pool struct {
	config      Config
	tree        *index.Tree
	predictions *index.Predictions
	scheduler   *scheduler.Scheduler
	queue       *scheduler.Queue[*Reservation]
	admission   admission

	roster
	freeColumns    []int
	workersBySize  map[int]int    // of block
	awaitingEvents []*Reservation // finished, and waiting for their events
	scratch        scratch
	nextTicked     int               // in ranks
	loads          []*scheduler.Rank // of the last tick
}

// A roster is a pool's workers, in each order that a choice needs.
type roster struct {
	workers        []*Worker // in order of id
	prefillWorkers int       // of those
	ranks          []*Rank   // in order of hash, so that any stretch is a fair sample
	byColumn       []*Rank   // nil where a column is free, or its worker removed
	classes        []*class  // empty unless the fleet is large
	adapterHolders adapterHolders
	blockSizes     []int
}

// New returns a pool with no workers.
func New(config Config) *Pool {
	s := scheduler.New(config.Scheduler)
	p := &Pool{
		config: config, tree: index.NewTree(), predictions: &index.Predictions{}, roster: roster{adapterHolders: adapterHolders{}}, workersBySize: map[int]int{},
		scheduler: s, queue: scheduler.NewQueue[*Reservation](s, config.QueueLength, config.QueueWait),
	}
	p.admission.pool = p
	return p
}

// Workers lists the workers in order of id. The caller must not change the slice.
func (p *Pool) Workers() []*Worker { return p.workers }

// BlockSizes lists the sizes that requests must be hashed with. The slice never changes.
func (p *Pool) BlockSizes() []int { return p.blockSizes }

// Stats are a pool's gauges.
type Stats struct {
	Queued          int // held runs too
	LongestWait     time.Duration
	IndexNodes      int
	PredictionNodes int
}

// Stats returns the pool's gauges.
func (p *Pool) Stats(now time.Time) Stats {
	longest := p.queue.LongestWait(now)
	for _, r := range p.admission.held {
		longest = max(longest, now.Sub(r.arrival))
	}
	return Stats{p.queue.Len() + len(p.admission.held), longest, p.tree.Nodes(), p.predictions.Nodes()}
}

// Remember predicts that a rank holds a finished prompt. Unless its keys are guessed, that is
// only kept until the rank is exact: no eviction ends a prediction, so it would overrule the events.
func (p *Pool) Remember(now time.Time, rank *Rank, keys []block.Key, guessed bool) {
	// About what an 8B model leaves on an 80 GB GPU.
	const assumedCacheTokens = 400_000
	if rank.Worker.removed || (!guessed && rank.Mode() == worker.Exact) {
		return
	}
	rank.predictsForEvents = rank.predictsForEvents || !guessed
	info := &rank.Worker.Status.Info
	capacity := info.CacheBlocks
	if capacity == 0 {
		capacity = assumedCacheTokens / info.BlockSize
	}
	p.predictions.Remember(rank.column, keys, now.Add(PredictionLife), capacity)
}

// Forget drops what is predicted of a rank's finished prompts.
func (p *Pool) Forget(rank *Rank) {
	rank.predictsForEvents = false
	if !rank.Worker.removed {
		p.predictions.Forget(rank.column)
	}
}

// OwnLoad is this replica's load on a rank.
func (p *Pool) OwnLoad(now time.Time, rank *Rank) scheduler.Load {
	return p.scheduler.OwnLoad(now, rank.load)
}

// CachedBlocks counts the blocks that a rank is known or predicted to hold.
func (p *Pool) CachedBlocks(rank *Rank) int {
	blocks := p.predictions.BlocksRemembered(rank.column)
	if rank.trustsMirror() {
		blocks = max(blocks, rank.Follower.Blocks())
	}
	return blocks
}
