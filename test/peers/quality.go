//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/kvrouter/kvrouter/internal/replay"
)

const (
	qualityWorkers, qualityRequests = 8, 1200
	// qualityBlockSize is vLLM's default. Smaller blocks would load the routers' core, and the speedup magnifies that.
	qualityBlockSize = 64
	// qualitySpeedup is as fast as one core can simulate the fleet and play the client.
	qualitySpeedup = 8
)

// qualityContenders gives each peer the settings that gave the lowest mean time to first token in a sweep.
func (b *bench) qualityContenders() []contender {
	if b.sweep {
		return sweep()
	}
	return []contender{
		{name: ours, start: kvrouter()},
		{name: "Dynamo's selection service", start: selectorBehindProxy("DYN_ROUTER_QUEUE_THRESHOLD=1", "DYN_ROUTER_QUEUE_POLICY=wspt"), check: dynamoKeptItsIndex},
		{name: "SMG", start: smg("--disable-worker-overload-protection", "--worker-warmup-secs", "0"), chats: true},
		{name: "vllm-router, cache_aware", start: vllmRouter("--policy", "cache_aware", "--balance-abs-threshold", "16")},
		{name: "vllm-router, kv_aware", start: vllmRouterWithEvents, check: vllmRouterUsedItsIndex},
		{name: "round robin", start: kvrouter("--policy", "round-robin")},
	}
}

func sweep() (all []contender) {
	for _, settings := range []string{
		"", "DYN_ROUTER_PREDICTED_TTL_SECS=1 DYN_ROUTER_PREFILL_LOAD_SCALE=4", "DYN_ROUTER_QUEUE_THRESHOLD=1 DYN_ROUTER_QUEUE_POLICY=wspt",
	} {
		all = append(all, contender{name: "Dynamo " + settings, start: selectorBehindProxy(strings.Fields(settings)...), check: dynamoKeptItsIndex})
	}
	for _, flags := range []string{
		"", "--balance-abs-threshold 4", "--balance-abs-threshold 16", "--disable-worker-overload-protection --worker-warmup-secs 0",
		"--disable-load-monitoring --disable-worker-overload-protection --selection-accounting-ttl-ms 200",
	} {
		all = append(all, contender{name: "SMG " + flags, start: smg(strings.Fields(flags)...), chats: true})
	}
	for _, threshold := range []string{"4", "16", "64"} {
		flags := []string{"--policy", "cache_aware", "--balance-abs-threshold", threshold}
		all = append(all, contender{name: "vllm-router " + strings.Join(flags, " "), start: vllmRouter(flags...)})
	}
	return all
}

func (b *bench) quality(ctx context.Context) error {
	trace, err := b.readTrace()
	if err != nil {
		return err
	}
	var results figures
	routers, err := b.alternate(ctx, b.qualityContenders(), func(c contender, round int) error {
		return b.withRouter(ctx, c, fleetShape{qualityWorkers, qualityBlockSize, qualitySpeedup}, func(t *turn) error {
			live := replay.Live{URL: clientURL, Model: model, Text: c.chats, Seed: uint64(round + 1), Timeout: time.Minute, Progress: func(string) {}}
			busy := watchOwnCore()
			result, err := live.Run(t.alive, trace, replay.DefaultGoal, b.rate*qualitySpeedup)
			if err == nil && c.check != nil {
				err = c.check(t)
			}
			if err != nil {
				return err
			}
			prompt, cached := t.fleet.tokens()
			results.add("hit rate", c.name, 100*cached/prompt)
			results.add("mean", c.name, result.TTFTMean*qualitySpeedup)
			results.add("p50", c.name, result.TTFTP50*qualitySpeedup)
			results.add("p99", c.name, result.TTFTP99*qualitySpeedup)
			results.add("failed", c.name, float64(result.Failed))
			fmt.Fprintf(os.Stderr, "  hit rate %.1f%%, mean time to first token %.2fs, the workers' core %.0f%% busy %s\n",
				100*cached/prompt, result.TTFTMean*qualitySpeedup, busy(), result.FirstFailure)
			return nil
		})
	})
	if err != nil {
		return err
	}
	fmt.Printf("\n%d requests at %v a simulated second on %d workers. One cache as large as all of theirs would hit %.1f%%.\n",
		len(trace.Requests), b.rate, qualityWorkers, 100*trace.PooledHitRate(qualityWorkers*cacheTokens))
	fmt.Print("Times to first token are in simulated seconds; in brackets, over kvrouter's.\n\n")
	printHeads("", "Hit rate", "Mean", "p50", "p99", "Most failures in a round")
	for _, c := range routers {
		seconds := results.beside("%.2f")
		printRow(c.name, results.beside("%.1f%%")("hit rate", c.name), seconds("mean", c.name), seconds("p50", c.name), seconds("p99", c.name),
			fmt.Sprint(results.percentile("failed", c.name, 100)))
	}
	return nil
}

// watchOwnCore returns a function that tells how busy this process has been since, in percent.
// Near 100, the simulation falls behind, and its times say nothing of the router.
func watchOwnCore() func() float64 {
	used := func() float64 {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on bad arguments
		return float64(usage.Utime.Nano() + usage.Stime.Nano())
	}
	start, before := time.Now(), used()
	return func() float64 { return 100 * (used() - before) / float64(time.Since(start)) }
}

func (b *bench) readTrace() (*replay.Trace, error) {
	file, err := os.Open(b.trace)
	if err != nil {
		return nil, fmt.Errorf("%w; set KVROUTER_TEST_DATA to a folder that has Mooncake's traces", err)
	}
	defer file.Close()
	trace, err := replay.Read(file, 512)
	if err != nil {
		return nil, err
	}
	trace.SpreadTicks()
	trace.Requests = trace.Requests[:min(b.scaled(qualityRequests), len(trace.Requests))]
	return trace, nil
}
