//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/kvrouter/kvrouter/internal/replay"
)

const (
	qualityWorkers, qualityRequests = 8, 1200
	// qualitySpeedup is as fast as one core can simulate the fleet and play the client.
	qualitySpeedup = 8
)

func (b *bench) qualityContenders() []contender {
	all := []contender{
		{name: ours, start: kvrouter()},
		{name: "Dynamo's selection service", start: selectorBehindProxy()},
		{name: "SMG", start: smg(), chats: true},
		{name: "vllm-router, cache_aware", start: vllmRouter("--policy", "cache_aware"), chats: true},
		{name: "vllm-router, kv_aware", start: vllmRouterWithEvents, check: vllmRouterUsedItsIndex},
		{name: "round robin", start: kvrouter("--policy", "round-robin")},
	}
	if !b.sweep {
		return all
	}
	for _, threshold := range []string{"4", "16", "64"} {
		for input, chats := range map[string]bool{"chats": true, "token ids": false} {
			flags, name := []string{"--policy", "cache_aware", "--balance-abs-threshold", threshold}, ", balance "+threshold+", "+input
			all = append(all,
				contender{name: "SMG" + name, start: smg(flags...), chats: chats},
				contender{name: "vllm-router" + name, start: vllmRouter(flags...), chats: chats})
		}
	}
	return append(all,
		contender{name: "Dynamo, predicted", start: selectorBehindProxy("DYN_ROUTER_PREDICTED_TTL_SECS=1")},
		contender{name: "Dynamo, prefill scale 4", start: selectorBehindProxy("DYN_ROUTER_PREFILL_LOAD_SCALE=4")},
	)
}

func (b *bench) quality(ctx context.Context) error {
	trace, err := b.readTrace()
	if err != nil {
		return err
	}
	var results figures
	routers, err := b.alternate(ctx, b.qualityContenders(), func(c contender, round int) error {
		return b.withRouter(ctx, c, qualityWorkers, qualitySpeedup, func(t *turn) error {
			live := replay.Live{URL: clientURL, Model: model, Text: c.chats, Seed: uint64(round + 1), Timeout: time.Minute, Progress: func(string) {}}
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
			fmt.Fprintf(os.Stderr, "  hit rate %.1f%%, mean time to first token %.2fs %s\n", 100*cached/prompt, result.TTFTMean*qualitySpeedup, result.FirstFailure)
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
