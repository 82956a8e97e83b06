package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// BenchmarkAdapterPlacement sends requests for 100 adapters to 8 simulated workers
// of 4 slots, in real time. Popularity follows Zipf's law with exponent 1. A prompt
// is its adapter's 1,024 tokens and 256 of its own, and a reply is 64 tokens.
func BenchmarkAdapterPlacement(b *testing.B) {
	for _, perSecond := range []int{20, 60} {
		for _, policy := range []string{"cost", "round-robin"} {
			b.Run(fmt.Sprintf("rps=%d/policy=%s", perSecond, policy), func(b *testing.B) {
				for b.Loop() {
					placeAdapters(b, policy, perSecond)
				}
			})
		}
	}
}

func placeAdapters(b *testing.B, policy string, perSecond int) {
	const adapters, requests = 100, 1500
	dir := b.TempDir()
	cumulative := make([]float64, adapters)
	for i := range adapters {
		loratest.Write(b, filepath.Join(dir, fmt.Sprint("adapter-", i)), loratest.Files(sim.DefaultModel, fmt.Sprint(i)))
		cumulative[i] = cumulative[max(i-1, 0)] + 1/float64(i+1)
	}
	workers := rig.Workers(b, 8, sim.Config{AdapterSlots: 4, Speedup: 1})
	r := rig.Serve(b, workers, "--policy", policy, "--lora-resolver", dir)

	random, next := rand.New(rand.NewPCG(1, 2)), time.Now()
	latencies := make([]time.Duration, requests)
	var clients sync.WaitGroup
	for i := range requests {
		next = next.Add(time.Duration(random.ExpFloat64() / float64(perSecond) * float64(time.Second)))
		adapter, _ := slices.BinarySearch(cumulative, random.Float64()*cumulative[adapters-1])
		body := rig.Body{
			"model": fmt.Sprint("adapter-", adapter), "max_tokens": 64, "stream": true,
			"prompt": append(rig.Tokens(adapter, 1024), rig.Tokens(adapters+i, 256)...),
		}
		time.Sleep(time.Until(next))
		clients.Go(func() {
			start := time.Now()
			if reply, err := r.Try(b.Context(), http.MethodPost, r.URL+string(openai.Completions), body); err != nil || reply.Status != http.StatusOK {
				b.Errorf("got %v, %v", reply, err)
			}
			latencies[i] = time.Since(start)
		})
	}
	clients.Wait()

	var fetches, swaps, prompt, cached, busiest float64
	for _, w := range workers {
		stats := w.Stats()
		for _, count := range w.Loads() {
			fetches += float64(count)
		}
		swaps += float64(stats.AdapterLoads)
		prompt += float64(stats.PromptTokens)
		cached += float64(stats.CachedTokens)
		busiest = max(busiest, float64(stats.Received))
	}
	slices.Sort(latencies)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(fetches, "engine-loads")
	b.ReportMetric(swaps, "slot-loads")
	b.ReportMetric(100*cached/prompt, "hit-%")
	b.ReportMetric(busiest*float64(len(workers))/requests, "busiest/mean")
	b.ReportMetric(latencies[requests/2].Seconds(), "p50-s")
	b.ReportMetric(latencies[requests*99/100].Seconds(), "p99-s")
}
