package replay

import (
	"cmp"
	"fmt"
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/sim/core"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// EngineModels are the step models that a fleet can have, by name. All are estimated from data sheets.
var EngineModels = map[string]core.Timing{
	"8b":        core.H100,
	"70b":       stepModel(15*time.Millisecond, 65*time.Microsecond, 1.5, 30*time.Nanosecond), // on four H100s
	"moe":       stepModel(22*time.Millisecond, 45*time.Microsecond, 1.4, 8*time.Nanosecond),  // a large mixture of experts with latent attention
	"small-gpu": stepModel(23*time.Millisecond, 107*time.Microsecond, 5, 185*time.Nanosecond), // the 8B model again
}

func stepModel(step, token time.Duration, pairNanos float64, contextToken time.Duration) core.Timing {
	timing := core.H100
	timing.Step, timing.Token, timing.PairNanos, timing.ContextToken = step, token, pairNanos, contextToken
	return timing
}

// Fleet describes the simulated workers.
type Fleet struct {
	Workers      int
	CacheTokens  int // of each
	HostTokens   int // of each one's second tier; 0 means none
	MaxSequences int // that each runs at once; 0 means 256
	AdapterSlots int // of each; 0 means no limit
	EventDelay   time.Duration
	Timing       core.Timing // zero means core.H100
	// The first SlowWorkers take Slowdown times as long over everything.
	SlowWorkers int
	Slowdown    float64
	// The last PrefillWorkers have the prefill role, and the others then have the decode role.
	PrefillWorkers int
	PeerTier       bool    // workers can pull from each other; it needs HostTokens
	LinkSpeed      float64 // tokens a second that a worker can send, and receive; 0 means DefaultLinkSpeed
}

func (f *Fleet) timing() core.Timing { return cmp.Or(f.Timing, core.H100) }

func (f *Fleet) timingOf(worker int) core.Timing {
	t := f.timing()
	if worker < f.SlowWorkers {
		for _, cost := range []*time.Duration{&t.Step, &t.Token, &t.ContextToken, &t.HostToken, &t.AdapterLoad} {
			*cost = time.Duration(float64(*cost) * f.Slowdown)
		}
		t.PairNanos *= f.Slowdown
	}
	return t
}

// simWorker is an engine and its agent.
type simWorker struct {
	engine   *core.Engine
	next     time.Duration
	mirror   *mirror.Mirror
	ranks    []*pool.Rank // in each replica
	sequence uint64

	sendsUntil, receivesUntil time.Duration
}

// newWorker starts a worker and adds it to every replica.
func (f *Fleet) newWorker(number, blockSize int, adapters []worker.Adapter, replicas []*pool.Pool) *simWorker {
	w := &simWorker{
		engine: core.New(core.Config{
			BlockSize: blockSize, CacheTokens: f.CacheTokens, HostTokens: f.HostTokens, MaxSequences: f.MaxSequences,
			AdapterSlots: f.AdapterSlots, IDPerBlock: true, Timing: f.timingOf(number),
		}),
		next: never, mirror: mirror.New(mirror.Config{Model: model}),
	}
	info := worker.Info{
		ID: fmt.Sprintf("worker-%04d", number), Model: model, BlockSize: blockSize,
		CacheBlocks: f.CacheTokens / blockSize, AdapterSlots: f.AdapterSlots,
	}
	if f.PrefillWorkers > 0 {
		info.Role, info.Transfer = worker.Decode, worker.NIXL
		if number >= f.Workers-f.PrefillWorkers {
			info.Role = worker.Prefill
		}
	}
	for _, replica := range replicas {
		rank := replica.Add(worker.Status{
			Info: info, Ranks: []worker.Rank{{Epoch: epoch, Mode: worker.Exact}}, Adapters: adapters,
		}, dialects.Named("vllm")).Ranks[0]
		rank.Worker.PeerTier = f.PeerTier
		rank.Follower.Observe(epoch, 0)
		w.ranks = append(w.ranks, rank)
	}
	return w
}

func (w *simWorker) plan() {
	w.next = never
	if at, busy := w.engine.Next(); busy {
		w.next = at
	}
}

// follow does the agent's part for one batch of events, and hands the replicas the result.
func (w *simWorker) follow(events []core.Event) {
	for i := range events {
		event := decoded(&events[i])
		w.mirror.Apply(&event)
	}
	if changes, _ := w.mirror.Flush(); len(changes) > 0 {
		w.sequence++
		for _, rank := range w.ranks {
			rank.Follower.Apply(index.Update{Epoch: epoch, Sequence: w.sequence, Changes: changes})
		}
	}
}

// reportQueue does the agent's part for the engine's counts of requests.
func (w *simWorker) reportQueue(now time.Time) {
	stats := w.engine.Stats()
	for _, rank := range w.ranks {
		rank.Load().ReportQueue(now, stats.Running, stats.Waiting)
	}
}

// decoded is an event as a dialect would read it off the wire. These engines copy blocks between tiers, and are never cleared.
func decoded(e *core.Event) engine.Event {
	medium := engine.GPU
	if e.Tier == core.Host {
		medium = engine.CPU
	}
	if e.Kind == core.Removed {
		return engine.Event{Kind: engine.Removed, Medium: medium, Hashes: e.Hashes}
	}
	return engine.Event{
		Kind: engine.Stored, Medium: medium, Hashes: e.Hashes, Tokens: e.Tokens, BlockSize: len(e.Tokens) / len(e.Hashes),
		Parent: e.Parent, HasParent: e.Start > 0, Adapter: e.Scope.Adapter,
	}
}
