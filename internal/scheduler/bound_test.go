package scheduler

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestNoRankCostsLessThanAnyBoundAboveIt(t *testing.T) {
	random, f := rand.New(rand.NewPCG(3, 4)), newFleet(Config{}, 2*leafRanks)
	set := f.NewRankSet()
	for i, rank := range f.ranks {
		set.Add(rank, i)
		rank.SetCache(random.IntN(100_000), 100_000)
	}
	var open []*Reservation
	var search Search
	for step := range 3000 {
		f.now = f.now.Add(time.Duration(random.IntN(1<<random.IntN(12))) * time.Millisecond)
		d := &Demand{PromptTokens: 1 + random.IntN(1<<random.IntN(18)), Prompts: 1, Choices: 1 + random.IntN(2), PrefillEnd: PrefillEnd(random.IntN(3))}
		open = append(open, f.bookOn(random.IntN(len(f.ranks)), d))
		f.EndPrefill(f.now, open[random.IntN(len(open))])
		if at := random.IntN(200); at < len(open) {
			f.Release(f.now, open[at], random.IntN(1<<random.IntN(14)))
			open = slices.Delete(open, at, at+1)
		}
		at := random.IntN(len(f.ranks))
		f.ranks[at].Report(random.IntN(30))
		f.Tick(f.now, f.ranks[at:min(at+random.IntN(6), len(f.ranks))])

		d.AllCandidates, d.Senders = new(set.Totals()), random.IntN(2)
		candidates := f.offers(d)
		f.Scorer().Score(f.now, d, candidates)
		search.Start(f.Scorer(), f.now, d, nil, false)
		for i, rank := range f.ranks {
			bounds := []bound{search.pricing.currentBound(rank), rank.leaf.members[rank.position()].bound}
			for n := rank.leaf; n != nil; n = n.parent {
				bounds = append(bounds, n.bound)
			}
			for level := range bounds {
				if lowest, cost := search.pricing.lowest(&bounds[level], &Prospect{}), candidates[i].Cost.Total(); lowest > cost {
					t.Fatalf("step %d: rank %d costs %v, under the bound of %v at level %d", step, i, cost, lowest, level)
				}
			}
		}
	}
}

// An overloaded fleet must not also make requests wait for its ticks.
func BenchmarkTickWithManyLateRequests(b *testing.B) {
	f := newFleet(Config{}, 256)
	set := f.NewRankSet()
	for i, rank := range f.ranks {
		set.Add(rank, i)
		for range 200 {
			f.Book(f.now, demandOf(1000), &Candidate{Rank: rank, Prefill: 1000})
		}
	}
	f.now = f.now.Add(time.Minute)
	for b.Loop() {
		f.now = f.now.Add(50 * time.Millisecond)
		f.Tick(f.now, f.ranks)
	}
}
