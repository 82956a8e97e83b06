package scheduler

import (
	"math"
	"testing"
	"time"
)

// serve runs one request alone on a rank whose prefill and decode take so many times as long as the initial speeds say.
func (f *fleet) serve(rank int, d *Demand, output int, prefill, decode float64) {
	step := stepWork + readRate*float64(d.PromptTokens)
	r := f.bookOn(rank, d)
	f.now = f.now.Add(timeFor(prefill*(PrefillWork(d.PromptTokens, 0)+stepWork), initialSpeed))
	if d.PrefillEnd != Estimated {
		f.EndPrefill(f.now, r)
	}
	f.Tick(f.now, f.ranks)
	f.now = f.now.Add(timeFor(decode*float64(output-1)*step, initialSpeed))
	f.Release(f.now, r, output)
	f.Tick(f.now, f.ranks)
}

// serial sends distinct prompts one at a time, and counts those that each rank gets.
func (f *fleet) serial(requests int, end PrefillEnd, slowdowns ...float64) []int {
	counts := make([]int, len(f.ranks))
	for range requests {
		d := demandOf(300)
		d.Hash, d.PrefillEnd = f.fleet.bookings, end
		rank := f.choose(d)
		f.serve(rank, d, 20, slowdowns[rank], slowdowns[rank])
		counts[rank]++
	}
	return counts
}

func TestPrefillAndDecodeSpeedsAreLearnedApart(t *testing.T) {
	for _, end := range []PrefillEnd{Observed, Estimated} {
		f := newFleet(Config{}, 2)
		for i := range 800 {
			d, output := demandOf(200), 300
			if i%4 < 2 {
				d, output = demandOf(8000), 5
			}
			d.PrefillEnd = end
			f.serve(i%2, d, output, []float64{4, 1}[i%2], []float64{1, 2}[i%2])
		}
		for rank, want := range []Speeds{{10000, 166}, {40000, 83}} {
			if got := f.ranks[rank].Speeds(); math.Abs(got.Prefill/want.Prefill-1) > 0.15 || math.Abs(got.Decode/want.Decode-1) > 0.15 {
				t.Errorf("prefill end %d, rank %d: %+v, want about %+v", end, rank, got, want)
			}
		}
	}
}

func TestAnExternalSchedulersTimesTeachNoSpeed(t *testing.T) {
	f := newFleet(Config{}, 1)
	if f.serial(10, Declared, 5); f.ranks[0].Speeds() != (Speeds{}) || f.fleet.speed() != initialSpeed {
		t.Errorf("learned %+v", f.ranks[0].Speeds())
	}
}

func TestSerialTrafficFollowsTheFasterWorker(t *testing.T) {
	for _, end := range []PrefillEnd{Observed, Estimated} {
		f := newFleet(Config{}, 2)
		if got := f.serial(100, end, 1, 1); min(got[0], got[1]) < 35 {
			t.Errorf("prefill end %d: equal workers got %v", end, got)
		}
		if got := f.serial(100, end, 3, 1); got[0] > 10 {
			t.Errorf("prefill end %d: once the first had slowed, they got %v", end, got)
		}
		f.serial(2000, end, 1, 1)
		if got := f.serial(100, end, 1, 1); min(got[0], got[1]) < 35 {
			t.Errorf("prefill end %d: minutes after it had recovered, they got %v", end, got)
		}
	}
}

func TestRecomputingIsCheapOnlyWhileTimeAndCacheAreBothPlenty(t *testing.T) {
	for _, c := range []struct {
		name                     string
		cacheSize, tokensASecond int
		cheap                    bool
	}{
		{"both are plenty", 4_000_000, 2000, true},
		{"the cache turns over in a minute", 120_000, 2000, false},
		{"prefill takes most of the time", 400_000_000, 20_000, false},
		{"the cache's size is unknown", 0, 2000, false},
	} {
		f := newFleet(Config{}, 1)
		f.SetUsualPause(time.Minute)
		f.ranks[0].SetCache(c.cacheSize, c.cacheSize)
		for range 200 {
			f.Release(f.now, f.bookOn(0, demandOf(c.tokensASecond)), 0)
			f.now = f.now.Add(time.Second)
			f.Tick(f.now, f.ranks)
		}
		if (f.fleet.scarcity < 0.3) != c.cheap || (f.fleet.scarcity > 0.9) == c.cheap {
			t.Errorf("%s: scarcity is %.2f", c.name, f.fleet.scarcity)
		}
	}
}

func TestOverlapCreditComesOffAllThePrefillAndNeverGoesBelowNone(t *testing.T) {
	for credit, want := range map[float64]float64{0: 2 * 1700, 1: 2 * 1300, 4: 2 * 100, 8: 0} {
		f, d := newFleet(Config{Policy: PolicyOverlap, OverlapWeight: 2, OverlapCredit: &credit}, 1), demandOf(1000)
		f.bookOn(0, demandOf(700))
		offers := f.offers(d, 400)
		if f.Scorer().Score(f.now, d, offers); offers[0].Cost.Queue+offers[0].Cost.Prefill != want {
			t.Errorf("credit %v: %+v, want %v for the prefill", credit, offers[0].Cost, want)
		}
	}
}
