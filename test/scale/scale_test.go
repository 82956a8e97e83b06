package scale

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

const mebibyte = 1 << 20

// startRouter keeps no log, unlike the rig's, since that would count as heap.
func startRouter(t testing.TB, natsURL string) *app.Router {
	var options app.ServeOptions
	_, err := app.Parse(&options, []string{
		"--http", rig.AnyPort, "--admin", rig.AnyPort, "--grpc", rig.AnyPort, "--nats", natsURL, "--tokenizer", "builtin", "--ready-timeout", "2m",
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

func read(clock int32) time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(clock, &now) // it fails only for an unknown clock
	return time.Duration(now.Nano())
}

func BenchmarkFleet(b *testing.B) {
	for _, shape := range []struct{ workers, meanTail int }{{100, 128}, {1000, 128}, {1000, 32}, {10_000, 128}} {
		b.Run(fmt.Sprintf("workers=%d/tail=%d", shape.workers, shape.meanTail), func(b *testing.B) {
			measureFleet(b, shape.workers, shape.meanTail)
		})
	}
}

func measureFleet(b *testing.B, workers, meanTail int) {
	natsURL := runFleet(b, workers, meanTail)
	heapBefore, cpuBefore, start := liveHeap(), read(unix.CLOCK_PROCESS_CPUTIME_ID), time.Now()
	r := startRouter(b, natsURL)
	<-r.Core.Started()
	b.ReportMetric(time.Since(start).Seconds(), "s-to-ready")
	b.ReportMetric((read(unix.CLOCK_PROCESS_CPUTIME_ID) - cpuBefore).Seconds(), "cpu-s-to-ready")
	blocks := 0
	for _, w := range r.Core.Workers() {
		blocks += w.CachedBlocks
	}
	if want := workers * *blocksPerWorker; blocks != want {
		b.Fatalf("the router turned ready with %d blocks of %d", blocks, want)
	}
	heap := liveHeap() - heapBefore
	b.ReportMetric(heap/mebibyte, "heap-MiB")
	b.ReportMetric(heap/float64(blocks), "B/block")

	const idleTime = 5 * time.Second
	cpuBefore = read(unix.CLOCK_PROCESS_CPUTIME_ID)
	time.Sleep(idleTime)
	b.ReportMetric(100*float64(read(unix.CLOCK_PROCESS_CPUTIME_ID)-cpuBefore)/float64(idleTime), "idle-%-of-a-core")

	query := func(tokens []uint32) (int, error) {
		plan, err := r.Core.Plan(b.Context(), router.Request{TokenIDs: tokens, Candidates: 32, QueryOnly: true})
		if err != nil {
			return 0, err
		}
		decision, err := r.Core.Query(plan)
		return decision.CachedTokens, err
	}
	measureQueries(b, "query", unix.CLOCK_MONOTONIC, workers, meanTail, query)
	// The thread's own time leaves out waits for locks, but also what else the machine runs.
	runtime.LockOSThread()
	measureQueries(b, "query-cpu", unix.CLOCK_THREAD_CPUTIME_ID, workers, meanTail, query)
	runtime.UnlockOSThread()
	client := pb.NewRouterClient(rig.NewClient(b, r.Ports).Dial())
	measureQueries(b, "grpc", unix.CLOCK_MONOTONIC, workers, meanTail, func(tokens []uint32) (int, error) {
		reply, err := client.Query(b.Context(), &pb.QueryRequest{TokenIds: tokens})
		return int(reply.GetCachedTokens()), err
	})
	floodWithQueries(b, r.Core, workers, meanTail, query)
	start = time.Now()
	metrics := rig.NewClient(b, r.Ports).Metrics()
	b.ReportMetric(time.Since(start).Seconds(), "s-to-scrape")
	b.ReportMetric(float64(len(metrics))/mebibyte, "scrape-MiB")
	b.ReportMetric(0, "ns/op")
}

// floodWithQueries keeps the model's read lock held, which must not keep the agents' heartbeats out.
func floodWithQueries(b *testing.B, r *router.Router, workers, meanTail int, query func([]uint32) (cached int, err error)) {
	const clients = 4
	ctx, cancel := context.WithTimeout(b.Context(), 5*monitor.SilenceLimit)
	defer cancel()
	var flood errgroup.Group
	for client := range clients {
		flood.Go(func() (err error) {
			tokens := conversationsOf(client%workers, meanTail)[0].tokens(nil)
			for ctx.Err() == nil && err == nil {
				_, err = query(tokens)
			}
			return err
		})
	}
	err := flood.Wait()
	exact := slices.DeleteFunc(r.Workers(), func(w router.WorkerState) bool { return w.Mode != worker.Exact })
	if err != nil || len(exact) != workers {
		b.Errorf("after a flood of queries, %d of %d workers are exact: %v", len(exact), workers, err)
	}
}

// measureQueries asks, one at a time, for conversations that some worker holds, and checks each answer.
func measureQueries(b *testing.B, unit string, clock int32, workers, meanTail int, query func([]uint32) (cached int, err error)) {
	random, times := rand.New(rand.NewPCG(1, 1)), make([]time.Duration, 5000)
	var tokens []uint32
	for i := range times {
		held := conversationsOf(random.IntN(workers), meanTail)
		tokens = held[random.IntN(len(held))].tokens(tokens)
		start := read(clock)
		cached, err := query(tokens)
		if times[i] = read(clock) - start; err != nil || cached != len(tokens)-1 {
			b.Fatalf("%d tokens of %d are cached: %v", cached, len(tokens), err)
		}
	}
	slices.Sort(times)
	for _, percentile := range []int{50, 99} {
		b.ReportMetric(float64(times[len(times)*percentile/100].Microseconds()), fmt.Sprintf("%s-p%d-µs", unit, percentile))
	}
}
