package scale

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/test/rig"
)

const mebibyte = 1 << 20

// startRouter keeps no log, unlike the rig's, since that would count as heap.
func startRouter(t testing.TB, natsURL string) *app.Router {
	var options app.ServeOptions
	_, err := app.Parse(&options, []string{
		"--http", rig.AnyPort, "--admin", rig.AnyPort, "--grpc", rig.AnyPort, "--nats", natsURL, "--tokenizer", "builtin", "--ready-timeout", "5m",
	})
	if err != nil {
		t.Fatal(err)
	}
	r, err := app.StartRouter(options, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return r
}

func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // a sync.Pool lets go only at the second
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds()
}

func BenchmarkFleet(b *testing.B) {
	for _, shape := range []struct{ workers, meanTail int }{{100, 128}, {1000, 128}, {1000, 32}} {
		b.Run(fmt.Sprintf("workers=%d/tail=%d", shape.workers, shape.meanTail), func(b *testing.B) {
			measureFleet(b, shape.workers, shape.meanTail)
		})
	}
}

func measureFleet(b *testing.B, workers, meanTail int) {
	natsURL := runFleet(b, workers, meanTail)
	heapBefore, cpuBefore, start := liveHeap(), cpuSeconds(), time.Now()
	r := startRouter(b, natsURL)
	<-r.Core.Started()
	b.ReportMetric(time.Since(start).Seconds(), "s-to-ready")
	b.ReportMetric(cpuSeconds()-cpuBefore, "cpu-s-to-ready")
	blocks := 0
	for _, w := range r.Core.Workers() {
		blocks += w.CachedBlocks
	}
	if blocks != workers*blocksPerWorker {
		b.Fatalf("the router turned ready with %d blocks of %d", blocks, workers*blocksPerWorker)
	}
	heap := liveHeap() - heapBefore
	b.ReportMetric(heap/mebibyte, "heap-MiB")
	b.ReportMetric(heap/float64(blocks), "B/block")

	measureQueries(b, "query", workers, meanTail, func(tokens []uint32) (int, error) {
		decision, err := r.Core.Query(b.Context(), router.Request{TokenIDs: tokens, Candidates: 32})
		return decision.CachedTokens, err
	})
	client := pb.NewRouterClient(rig.NewClient(b, r.Ports).Dial())
	measureQueries(b, "grpc", workers, meanTail, func(tokens []uint32) (int, error) {
		reply, err := client.Query(b.Context(), &pb.QueryRequest{TokenIds: tokens})
		return int(reply.GetCachedTokens()), err
	})
	b.ReportMetric(0, "ns/op")
}

// measureQueries asks, one at a time, for conversations that some worker holds, and checks each answer.
func measureQueries(b *testing.B, unit string, workers, meanTail int, query func([]uint32) (cached int, err error)) {
	random, times := rand.New(rand.NewPCG(1, 1)), make([]time.Duration, 10_000)
	var tokens []uint32
	for i := range times {
		held := conversationsOf(random.IntN(workers), meanTail)
		tokens = held[random.IntN(len(held))].tokens(tokens)
		start := time.Now()
		cached, err := query(tokens)
		if times[i] = time.Since(start); err != nil || cached != len(tokens)-1 {
			b.Fatalf("%d tokens of %d are cached: %v", cached, len(tokens), err)
		}
	}
	slices.Sort(times)
	for _, percentile := range []int{50, 99} {
		b.ReportMetric(float64(times[len(times)*percentile/100].Microseconds()), fmt.Sprintf("%s-p%d-µs", unit, percentile))
	}
}
