package replay

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/scheduler"
)

const tightPerToken = 20 * time.Millisecond

func withRoles(setup Setup, prefillWorkers int, mode scheduler.SplitMode) *Setup {
	setup.Fleet.PrefillWorkers, setup.Split = prefillWorkers, mode
	return &setup
}

func withPeerTier(setup Setup, on bool) *Setup {
	setup.Fleet.HostTokens, setup.Fleet.PeerTier = setup.Fleet.CacheTokens, on
	return &setup
}

// This is a short form of TestRoutingOnSplitFleets, at one rate for each goal.
func TestSplittingMeetsATightGoalAndAutoKeepsUp(t *testing.T) {
	t.Parallel()
	documents := workload{requests: 700, tenants: 4000, systemBlocks: [2]int{4, 48}, openChats: 100, lastTurn: 0.7, seed: 1}
	setup := *defaults(documents.trace(), 4, 430_000, scheduler.PolicyCost)
	met := func(setup *Setup, rate float64) float64 {
		r := simulate(t, setup, rate)
		t.Logf("%s, %d prefill workers, %q, at %.2f: %.3f meet %v", setup.Router.Scheduler.Policy, setup.Fleet.PrefillWorkers,
			setup.Split, rate, r.GoalMet, setup.Goal.PerToken)
		if r.Failed > 0 || (r.Splits > 0) != (setup.Split == scheduler.SplitAuto || setup.Split == scheduler.SplitAlways) {
			t.Errorf("%q: %+v", setup.Split, r)
		}
		return r.GoalMet
	}
	const rate = 6.6
	auto := met(withRoles(setup, 2, scheduler.SplitAuto), rate)
	for _, mode := range []scheduler.SplitMode{scheduler.SplitAlways, scheduler.SplitNever} {
		if met(withRoles(setup, 2, mode), rate) > auto {
			t.Errorf("%s does better than auto", mode)
		}
	}
	setup.Goal.PerToken = tightPerToken
	if met(withRoles(setup, 2, scheduler.SplitAuto), rate) < Attainment {
		t.Error("a split fleet misses the tight goal")
	}
	setup.Router.Scheduler.Policy = scheduler.PolicyOverlap
	if met(&setup, rate/1.2) >= Attainment {
		t.Error("overlap meets the tight goal without a split, so the test shows nothing")
	}
}

// busyFleet has run agents for two minutes, with about as many as its caches hold.
func busyFleet(workers int, seed uint64, peerTier bool) *simulation {
	setup := withPeerTier(*defaults(Agents{Runs: 30 * workers, RunsASecond: 1, Seed: seed}.Trace(), workers, 430_000, scheduler.PolicyCost), peerTier)
	setup.Clients = 5 * workers
	run := setup.start(0, math.MaxInt)
	runFor(run, 2*time.Minute, func(int, string) {})
	return run
}

// runFor calls booked once for each request that arrives and is booked in that time.
func runFor(run *simulation, d time.Duration, booked func(id int, worker string)) {
	first, seen := len(run.turns), map[int]bool{}
	for end := run.now + d; run.now < end; {
		run.step()
		for id := first; id < len(run.turns); id++ {
			if r := run.turns[id].reservation; r != nil && r.Chosen() != nil && !seen[id] {
				seen[id] = true
				booked(id, r.Worker)
			}
		}
	}
}

// shareOfANewWorker is its requests in its first 10 s over an even share, summed over some seeds.
func shareOfANewWorker(workers, seeds int, peerTier bool) float64 {
	var its, all float64
	for seed := range uint64(seeds) {
		run := busyFleet(workers, seed, peerTier)
		joiner := run.Fleet.newWorker(workers, BlockTokens, nil, run.replicas)
		run.add(joiner)
		runFor(run, 10*time.Second, func(_ int, worker string) {
			all++
			if run.byID[worker] == joiner {
				its++
			}
		})
	}
	return its / all * float64(workers+1)
}

// reuseAfterADrain is the share of their earlier tokens that a drained worker's conversations do not compute again in their next turn.
func reuseAfterADrain(workers, seeds int, peerTier bool) float64 {
	var held, reused int
	for seed := range uint64(seeds) {
		run := busyFleet(workers, seed, peerTier)
		drained, earlier := run.workers[0], map[int]int{}
		drained.ranks[0].Worker.Draining = true
		moved := map[uint32]bool{} // by each conversation's first block
		runFor(run, time.Minute, func(id int, _ string) {
			o := &run.outcomes[id]
			if tokens := drained.engine.Cached(o.prompt()); tokens > o.Input/2 && !moved[o.Blocks[0]] {
				earlier[id], moved[o.Blocks[0]] = tokens, true
			}
		})
		runFor(run, 30*time.Second, func(int, string) {})
		for id, tokens := range earlier {
			held, reused = held+tokens, reused+min(run.outcomes[id].cached, tokens)
		}
	}
	return float64(reused) / float64(held)
}

func TestPullsMakeANewWorkerUsefulAndADrainCheap(t *testing.T) {
	t.Parallel()
	share, reuse := shareOfANewWorker(4, 3, true), reuseAfterADrain(4, 2, true)
	t.Logf("a new worker takes %.2f of its share, and %.2f of drained tokens are reused", share, reuse)
	if !(share >= 0.5 && reuse >= 0.8) {
		t.Error("want at least 0.5 and 0.8")
	}
}

func TestRoutingOnFleetsThatPull(t *testing.T) {
	if !*measure {
		t.Skip("run make bench-routing")
	}
	fmt.Println("| Peer tier | A new worker's share in 10 s | Tokens reused after a drain | Capacity, 0.43M | Capacity, 1.72M |\n|---|---|---|---|---|")
	trace := Agents{Runs: 150, RunsASecond: 0.13, Seed: 7}.Trace()
	for _, on := range []bool{false, true} {
		share, reuse := shareOfANewWorker(8, 10, on), reuseAfterADrain(8, 10, on)
		capacity := func(cacheTokens int) string {
			return atCapacity(capacityOf(t, withPeerTier(*defaults(trace, 8, cacheTokens, scheduler.PolicyCost), on)))
		}
		fmt.Printf("| %v | %s | %s | %s | %s |\n", on, percent(&share), percent(&reuse), capacity(430_000), capacity(1_720_000))
		if on && !(share >= 0.5 && reuse >= 0.8) {
			t.Error("want at least 50% and 80%")
		}
	}
}

func TestRoutingOnSplitFleets(t *testing.T) {
	if !*measure {
		t.Skip("run make bench-routing")
	}
	for _, c := range []struct {
		name                    string
		workers, prefillWorkers int
	}{{"conversation", 8, 4}, {"synthetic", 8, 6}, {"conversation", 16, 8}} {
		t.Run(fmt.Sprint(c.name, c.workers), func(t *testing.T) {
			setup := *defaults(sharedTrace(t, c.name), c.workers, 430_000, scheduler.PolicyCost)
			split := func(mode scheduler.SplitMode) Result { return capacityOf(t, withRoles(setup, c.prefillWorkers, mode)) }
			t.Run("tight", func(t *testing.T) {
				setup.Goal.PerToken = tightPerToken
				baseline := setup
				baseline.Router.Scheduler.Policy = scheduler.PolicyOverlap
				auto, whole, overlap := split(scheduler.SplitAuto), capacityOf(t, &setup), capacityOf(t, &baseline)
				fmt.Printf("| %s | %d + %d | auto %s | no roles %s | overlap %s | %.2f |\n", c.name, c.prefillWorkers, c.workers-c.prefillWorkers,
					atCapacity(auto), atCapacity(whole), atCapacity(overlap), auto.Rate/overlap.Rate)
				// The long prompts' share is about 85%, and good to a point or two.
				if auto.Rate < 1.35*overlap.Rate || *auto.LongGoalMet < 0.83 {
					t.Error("want 1.35 times the capacity of overlap, with at least 83% of long prompts in the SLO")
				}
			})
			if c.workers > 8 {
				return
			}
			t.Run("default", func(t *testing.T) {
				setup.Goal = DefaultGoal
				auto, always, never := split(scheduler.SplitAuto), split(scheduler.SplitAlways), split(scheduler.SplitNever)
				fmt.Printf("| %s | auto %.2f | always %.2f | never %.2f |\n", c.name, auto.Rate, always.Rate, never.Rate)
				if auto.Rate < 0.97*max(always.Rate, never.Rate) {
					t.Error("auto is over 3% behind")
				}
			})
		})
	}
}
