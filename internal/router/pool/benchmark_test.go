package pool

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// BenchmarkSubmit books and releases prompts of 2,000 tokens, each of which one worker has cached.
func BenchmarkSubmit(b *testing.B) {
	for _, workers := range []int{8, 128} {
		b.Run(fmt.Sprint(workers, " workers"), func(b *testing.B) {
			r, requests := newRig(queued, workers), make([]*Request, workers)
			for i := range requests {
				requests[i] = ask(i, 2000, i, 5)
				r.store(i, index.Device, requests[i])
			}
			for i := 0; b.Loop(); i++ {
				r.Release(r.now, r.submit(requests[i%workers]), true, 0)
			}
		})
	}
}

// BenchmarkLargeFleet routes conversations that start with a system prompt, which every worker holds or a third of them do.
// In a busy fleet, each rank has eight requests of about 2,000 tokens, and ends one every 8 s.
func BenchmarkLargeFleet(b *testing.B) {
	for _, shape := range []struct{ workers, requestsEach, system int }{{100, 0, 0}, {1000, 0, 0}, {10_000, 0, 0}, {1000, 0, 1}, {1000, 8, 0}, {10_000, 8, 0}} {
		b.Run(fmt.Sprintf("workers=%d/requests=%d/holders=%s", shape.workers, shape.requestsEach, []string{"all", "third"}[shape.system]), func(b *testing.B) {
			r := newLargeRig(queued, 1)
			r.isOnDevice = true
			for range shape.workers {
				r.joinAs(worker.Status{Info: worker.Info{CacheBlocks: 27_000}, Ranks: []worker.Rank{{Epoch: 1, Mode: worker.Exact}}}, "vllm")
			}
			prompts := make([]Prompt, 1<<12)
			for i := range prompts {
				prompts[i] = promptOf(shape.system, 0, 0, i, 1+r.IntN(3000))
			}
			tickedAt, routed := r.now, 0
			route := func() {
				// Its conversation is its own from the first block after the system prompt.
				prompt := prompts[routed%len(prompts)]
				keys := slices.Clone(prompt.Keys[0])
				for i := systemTokens / blockSize; i < len(keys); i++ {
					keys[i] += block.Key(routed)
				}
				prompt.Keys, routed = [][]block.Key{keys}, routed+1
				r.open = append(r.open, r.submit(&Request{Prompts: []Prompt{prompt}, BlockSizes: []int{blockSize}, Hash: r.Uint64(), Candidates: 8, PrefillEnd: scheduler.Estimated}))
				if last := len(r.open) - 1; last >= shape.workers*shape.requestsEach {
					at := r.IntN(last + 1)
					r.Release(r.now, r.open[at], false, 0)
					r.open[at], r.open = r.open[last], r.open[:last]
				}
				if r.now = r.now.Add(time.Second / time.Duration(shape.workers)); r.now.Sub(tickedAt) >= TickInterval {
					r.Tick(r.now)
					tickedAt = r.now
				}
			}
			for range shape.workers * (1 + shape.requestsEach) {
				route()
			}
			scored := 0
			for b.Loop() {
				route()
				scored += len(r.scratch.ranks)
			}
			b.ReportMetric(float64(scored)/float64(b.N), "ranks-scored/op")
		})
	}
}

// BenchmarkAvoidMost queries a fleet in which one worker in ten has the request's route.
func BenchmarkAvoidMost(b *testing.B) {
	r, request := newLargeRig(queued, 1), ask(0, 2000, 0, 5)
	var ids []string
	for range 10_000 {
		r.joinAs(worker.Status{Ranks: []worker.Rank{{Epoch: 1, Mode: worker.Exact}}}, "vllm")
	}
	for _, w := range r.Workers()[1000:] {
		ids = append(ids, w.Status.ID)
	}
	request.Avoid = NewIDs(ids...)
	for b.Loop() {
		if _, err := r.Query(r.now, request); err != nil {
			b.Fatal(err)
		}
	}
}
