package replay

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	benchWorkers     = 128
	benchBlockTokens = 128
	benchCacheBlocks = 16384 // of each worker
	benchLengthen    = 4     // every prompt is this many times as long as in the trace
	benchCopies      = 4     // of the trace, interleaved, with no id in common
)

// A benchStep is one request: a lookup, and then the events of the worker that ran it.
type benchStep struct {
	ids     []uint32
	worker  int
	held    int // leading blocks that the engine had
	batches []core.Batch
}

// benchCorpus runs each request on a random engine. Its count of
// operations is of requested, stored and removed blocks.
func benchCorpus(b *testing.B, trace *Trace) (steps []benchStep, operations int) {
	const idsPerID = benchLengthen * BlockTokens / benchBlockTokens
	engines, clocks := make([]*core.Engine, benchWorkers), make([]time.Duration, benchWorkers)
	for i := range engines {
		engines[i] = core.New(core.Config{BlockSize: benchBlockTokens, CacheTokens: benchCacheBlocks * benchBlockTokens, IDPerBlock: true})
	}
	random := rand.New(rand.NewPCG(1, 1))
	for i := range benchCopies * len(trace.Requests) {
		r, length := &trace.Requests[i/benchCopies], benchLengthen*trace.Requests[i/benchCopies].Input
		step := benchStep{ids: make([]uint32, length/benchBlockTokens), worker: random.IntN(benchWorkers)}
		for j := range step.ids {
			step.ids[j] = (r.Blocks[j/idsPerID]*idsPerID+uint32(j%idsPerID))*benchCopies + uint32(i%benchCopies)
		}
		e, prompt := engines[step.worker], core.Prompt{Tokens: step.ids, Length: length}
		step.held = e.Held(prompt)
		if err := e.Submit(clocks[step.worker], core.Request{Prompt: prompt}); err != nil {
			b.Fatal(err)
		}
		clocks[step.worker] += time.Hour
		step.batches = slices.Clone(e.Advance(clocks[step.worker]).Batches)
		operations += len(step.ids)
		for _, batch := range step.batches {
			for _, event := range batch.Events {
				operations += len(event.Hashes)
			}
		}
		steps = append(steps, step)
	}
	return steps, operations
}

// expander turns each id into a block of tokens.
type expander struct {
	size   int
	tokens []uint32
}

func (e *expander) expand(ids []uint32) []uint32 {
	if e.size == 1 {
		return ids
	}
	e.tokens = slices.Grow(e.tokens[:0], len(ids)*e.size)[:len(ids)*e.size]
	for i, id := range ids {
		e.tokens[i*e.size] = id
	}
	return e.tokens
}

// benchAgents are the mirrors of all workers.
type benchAgents struct {
	expander
	mirrors [benchWorkers]*mirror.Mirror
}

func (a *benchAgents) changes(worker int, batch core.Batch) []index.Change {
	if a.mirrors[worker] == nil {
		a.mirrors[worker] = mirror.New(mirror.Config{Model: model})
	}
	for i := range batch.Events {
		event := decoded(&batch.Events[i])
		event.Tokens, event.BlockSize = a.expand(event.Tokens), a.size
		a.mirrors[worker].Apply(&event)
	}
	changes, _ := a.mirrors[worker].Flush()
	return changes
}

// BenchmarkIndex measures block operations per CPU second, garbage collection included,
// and checks every lookup against the engine. Prompts are hashed beforehand.
func BenchmarkIndex(b *testing.B) {
	steps, operations := benchCorpus(b, sharedTrace(b, "conversation"))
	// An agent hashes one id for each stored block, or all of the block's tokens.
	for name, size := range map[string]int{"mirror+index": 1, "hashing+mirror+index": benchBlockTokens} {
		b.Run(name, func(b *testing.B) {
			benchIndex(b, steps, operations, size, func() changeSource { return (&benchAgents{expander: expander{size: size}}).changes })
		})
	}
	// One worker after another, so that each mirror has the CPU's cache to itself, as in a process of its own.
	b.Run("mirrors-in-turn", func(b *testing.B) {
		byWorker := slices.SortedStableFunc(slices.Values(steps), func(a, b benchStep) int { return a.worker - b.worker })
		runtime.GC()
		before := cpuSeconds(b)
		for b.Loop() {
			agents := &benchAgents{expander: expander{size: 1}}
			for _, step := range byWorker {
				for _, batch := range step.batches {
					agents.changes(step.worker, batch)
				}
			}
		}
		b.ReportMetric(float64(b.N*operations)/1e6/(cpuSeconds(b)-before), "Mblocks/cpu-s")
	})
	b.Run("index", func(b *testing.B) {
		var recorded [][]index.Change
		agents := &benchAgents{expander: expander{size: 1}}
		for _, step := range steps {
			for _, batch := range step.batches {
				recorded = append(recorded, agents.changes(step.worker, batch))
			}
		}
		benchIndex(b, steps, operations, 1, func() changeSource {
			next := -1
			return func(int, core.Batch) []index.Change { next++; return recorded[next] }
		})
	})
}

type changeSource func(worker int, batch core.Batch) []index.Change

func benchIndex(b *testing.B, steps []benchStep, operations, size int, newSource func() changeSource) {
	keys, prompts := make([][]block.Key, len(steps)), expander{size: size}
	for i := range steps {
		keys[i] = block.NewScope(model, "", "").AppendKeys(nil, prompts.expand(steps[i].ids), size)
	}
	var (
		lookups  []float64
		overlaps [benchWorkers]index.Overlap
		prompt   []block.Key
	)
	runtime.GC()
	before := cpuSeconds(b)
	for b.Loop() {
		var followers [benchWorkers]*index.Follower
		var sequences [benchWorkers]uint64
		tree, source := index.NewTree(), newSource()
		for i := range followers {
			followers[i] = tree.Follow(i)
		}
		for i := range steps {
			step := &steps[i]
			prompt = append(prompt[:0], keys[i]...) // a router has just computed them, so they are in the CPU's cache
			start := time.Now()
			clear(overlaps[:])
			tree.Lookup(prompt, overlaps[:])
			lookups = append(lookups, float64(time.Since(start)))
			if got := int(overlaps[step.worker][index.Device]); got != step.held {
				b.Fatalf("request %d: the index says %d blocks, and the engine holds %d", i, got, step.held)
			}
			for _, batch := range step.batches {
				sequences[step.worker]++
				followers[step.worker].Apply(index.Update{Epoch: epoch, Sequence: sequences[step.worker], Changes: source(step.worker, batch)})
			}
		}
	}
	b.ReportMetric(float64(b.N*operations)/1e6/(cpuSeconds(b)-before), "Mblocks/cpu-s")
	_, p50, p99 := spread(lookups)
	b.ReportMetric(p50, "lookup-p50-ns")
	b.ReportMetric(p99, "lookup-p99-ns")
	b.ReportMetric(float64(operations)/1e6, "Mblocks/op")
}

func cpuSeconds(b *testing.B) float64 {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}
