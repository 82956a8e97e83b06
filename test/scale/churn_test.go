package scale

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/fleet"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/test/rig"
)

// churn is a router with one worker that always holds a shared prefix, while all else comes and goes.
type churn struct {
	t       testing.TB
	router  *app.Router
	conn    *fleet.Conn
	engine  string
	stayer  *rig.StandIn
	prompts int
	workers int
}

const churnTail = 4

func newChurn(t testing.TB, natsURL string) *churn {
	c := &churn{t: t, router: startRouter(t, natsURL), conn: rig.Connect(t, natsURL, zap.NewNop()), engine: startEngine(t, 0)}
	c.stayer = c.join(conversation{})
	t.Cleanup(c.stayer.Leave)
	<-c.router.Core.Started()
	c.awaitBaseline()
	return c
}

func (c *churn) join(held conversation) *rig.StandIn {
	s, err := rig.StartStandIn(c.conn, workerID(c.workers), c.engine, 1, func() ([]index.Change, error) {
		return []index.Change{{Keys: scope.AppendKeys(nil, held.tokens(nil), blockSize)}}, nil
	})
	if err != nil {
		c.t.Fatal(err)
	}
	c.workers++
	return s
}

func (c *churn) awaitBlocks(want int) {
	rig.Eventually(c.t, "the router has every block", func() bool {
		blocks := 0
		for _, w := range c.router.Core.Workers() {
			blocks += w.CachedBlocks
		}
		return blocks == want
	})
}

func (c *churn) awaitBaseline() {
	rig.Eventually(c.t, "only the shared prefix is left", func() bool {
		pools := c.router.Core.Pools()
		return len(c.router.Core.Workers()) == 1 && pools[0].IndexNodes == 1 && pools[0].PredictionNodes == 0
	})
}

// passPrompts routes unique prompts, and has the worker store and then evict each.
func (c *churn) passPrompts(count int) {
	const atOnce, perUpdate = 1000, 100
	var tokens []uint32
	for range count / atOnce {
		var removals [][]index.Change
		for range atOnce / perUpdate {
			var stores, undo []index.Change
			for range perUpdate {
				c.prompts++
				tokens = conversation{id: c.prompts, tailBlocks: churnTail}.tokens(tokens)
				plan, err := c.router.Core.Plan(c.t.Context(), router.Request{TokenIDs: tokens})
				if err != nil {
					c.t.Fatal(err)
				}
				reservation, err := c.router.Core.Book(c.t.Context(), plan, router.Leg{Queue: true})
				if err != nil {
					c.t.Fatal(err)
				}
				reservation.Finish(monitor.Served, openai.Usage{})
				keys := scope.AppendKeys(nil, tokens, blockSize)
				stores = append(stores, index.Change{Keys: keys})
				undo = append(undo, index.Change{Remove: true, Keep: systemBlocks, Depth: systemBlocks, Keys: keys[systemBlocks:]})
			}
			c.stayer.Send(stores...)
			removals = append(removals, undo)
		}
		c.awaitBlocks(systemBlocks + atOnce*churnTail)
		for _, undo := range removals {
			c.stayer.Send(undo...)
		}
	}
	c.awaitBaseline()
}

// passWorkers has workers join with a cache, and leave.
func (c *churn) passWorkers(count int) {
	const atOnce, tail = 50, 1500
	for range count / atOnce {
		var guests []*rig.StandIn
		for range atOnce {
			guests = append(guests, c.join(conversation{id: c.workers, tailBlocks: tail}))
		}
		c.awaitBlocks(systemBlocks + atOnce*(systemBlocks+tail))
		for _, guest := range guests {
			guest.Leave()
		}
		c.awaitBaseline()
	}
}

func TestNodesAndHeapReturnToTheirBaselineAfterChurn(t *testing.T) {
	const (
		prompts, workers = 3000, 200
		// The router remembers a bounded number of evictions, which this is too few to reach.
		perEviction = 100
		slack       = 700 << 10
	)
	c := newChurn(t, rig.StartNATS(t, server.Options{}).URL)
	c.passPrompts(1000)
	c.passWorkers(50)
	baseline := liveHeap()
	c.passPrompts(prompts)
	c.passWorkers(workers)
	var growth float64
	defer func() { t.Logf("the heap grew by %.0f KiB", growth/1024) }()
	rig.Eventually(t, "the heap is back", func() bool {
		growth = liveHeap() - baseline
		return growth < prompts*perEviction+slack
	})
}

func BenchmarkChurn(b *testing.B) {
	c := newChurn(b, runFleet(b, 0, 0))
	b.ReportMetric(liveHeap()/mebibyte, "MiB-at-start")
	// This fills the table of recent evictions, which explain reads, and leaves it as full as the million will.
	const evictionsKept = 1 << 16
	c.passPrompts(2 * evictionsKept)
	baseline := liveHeap()
	b.ReportMetric(baseline/mebibyte, "MiB-baseline")
	c.passPrompts(16 * evictionsKept)
	c.passWorkers(1000)
	var after float64
	rig.Eventually(b, "the idle connections of the probes have closed, and the heap is within 1 MiB of its baseline", func() bool {
		after = liveHeap()
		return after < baseline+mebibyte
	})
	b.ReportMetric(after/mebibyte, "MiB-after")
	b.ReportMetric(0, "ns/op")
}
