package scheduler

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
)

// fleet is a scheduler with some ranks and a clock.
type fleet struct {
	*Scheduler
	ranks []*Rank
	now   time.Time
}

func newFleet(config Config, ranks int) *fleet {
	f := &fleet{Scheduler: New(config), now: time.Unix(1000, 0)}
	for i := range ranks {
		f.ranks = append(f.ranks, NewRank(mix(uint64(i+1))))
	}
	return f
}

func demandOf(tokens int) *Demand { return &Demand{PromptTokens: tokens, Prompts: 1, Choices: 1} }

// offers lists every rank. cached has the cached tokens of the first few.
func (f *fleet) offers(d *Demand, cached ...int) []Candidate {
	candidates := make([]Candidate, len(f.ranks))
	cached = append(cached, make([]int, len(f.ranks))...)
	for i, rank := range f.ranks {
		candidates[i] = Candidate{Rank: rank, CachedTokens: cached[i], Prefill: PrefillWork(d.PromptTokens, float64(cached[i])), ActiveTokens: d.PromptTokens}
	}
	return candidates
}

func (f *fleet) choose(d *Demand, cached ...int) int {
	return f.Scorer().Score(f.now, d, f.offers(d, cached...))
}

func (f *fleet) bookOn(rank int, d *Demand) *Reservation { return f.Book(f.now, d, &f.offers(d)[rank]) }

// decodeOn leaves requests on a rank that are past their prefill, without teaching a speed.
func (f *fleet) decodeOn(rank, requests, tokens int) {
	for range requests {
		d := demandOf(tokens)
		d.PrefillEnd = Declared
		f.EndPrefill(f.now, f.bookOn(rank, d))
	}
}

func (f *fleet) requests() (counts []int) {
	for _, rank := range f.ranks {
		counts = append(counts, rank.Requests())
	}
	return counts
}

func TestAnUnknownPolicyIsRefusedWithTheChoices(t *testing.T) {
	_, err := ParsePolicy("fastest")
	for _, policy := range Policies {
		if got, bad := ParsePolicy(string(policy)); got != policy || bad != nil || !strings.Contains(err.Error(), string(policy)) {
			t.Errorf("%s: parsed as %q, %v; the refusal is %q", policy, got, bad, err)
		}
	}
}

func TestSimultaneousRequestsSpreadEvenlyUnderEveryPolicy(t *testing.T) {
	for _, policy := range Policies {
		f := newFleet(Config{Policy: policy, OverlapWeight: 1}, 4)
		for i := range 64 {
			d := demandOf(1000)
			d.Hash = uint64(i)
			f.bookOn(f.choose(d), d)
		}
		if got := f.requests(); !slices.Equal(got, []int{16, 16, 16, 16}) {
			t.Errorf("%s: %v", policy, got)
		}
	}
}

func TestALongStreamCountsThroughoutAndIsReleasedOnce(t *testing.T) {
	f := newFleet(Config{}, 1)
	r, other := f.bookOn(0, demandOf(3000)), f.bookOn(0, demandOf(500))
	f.EndPrefill(f.now, r)
	f.EndPrefill(f.now, other)
	for range 20 * 60 {
		f.now = f.now.Add(time.Second)
		f.advance(f.now, f.ranks[0])
		if got := f.OwnLoad(f.now, f.ranks[0]); got != (Load{Requests: 2, Sequences: 2, Context: 3500}) {
			t.Fatalf("load at %v: %+v", f.now, got)
		}
	}
	f.Release(f.now, r, 100)
	f.Release(f.now, r, 100)
	f.EndPrefill(f.now, r)
	if got := f.OwnLoad(f.now, f.ranks[0]); got != (Load{Requests: 1, Sequences: 1, Context: 500}) {
		t.Fatalf("load after two releases of one request: %+v", got)
	}
}

func TestLoadReturnsToExactlyZeroInAnyOrder(t *testing.T) {
	random, f := rand.New(rand.NewPCG(1, 2)), newFleet(Config{}, 3)
	var all []*Reservation
	for range 3000 {
		f.now = f.now.Add(time.Duration(random.IntN(50)) * time.Millisecond)
		d := &Demand{PromptTokens: 1 + random.IntN(90000), Prompts: 1 + random.IntN(3), Choices: 1 + random.IntN(3), PrefillEnd: PrefillEnd(random.IntN(3))}
		all = append(all, f.bookOn(f.choose(d), d))
		recent := all[max(0, len(all)-20):]
		f.EndPrefill(f.now, recent[random.IntN(len(recent))])
		f.Release(f.now, recent[random.IntN(len(recent))], random.IntN(500))
		f.advance(f.now, f.ranks[random.IntN(3)])
	}
	for _, r := range all {
		f.Release(f.now, r, 0)
	}
	for _, rank := range f.ranks {
		if got := f.OwnLoad(f.now, rank); got != (Load{}) {
			t.Errorf("load left: %+v", got)
		}
	}
}

func TestCostWeighsCacheAgainstLoad(t *testing.T) {
	for _, c := range []struct {
		name                  string
		running, cached, want int
	}{
		{"a miss goes to the idle rank", 50, 0, 1},
		{"a hit is worth some company", 3, 7000, 0},
		{"a small hit is not worth a crowd", 50, 512, 1},
		{"no hit is worth an overload", 250, 7000, 1},
	} {
		f := newFleet(Config{}, 2)
		f.decodeOn(0, c.running, 8000)
		d := demandOf(8000)
		d.Sharers = c.running / 50
		if got := f.choose(d, c.cached); got != c.want {
			t.Errorf("%s: went to rank %d", c.name, got)
		}
	}
}

func TestALongPromptDoesNotStallAnotherToSpareAFewShortOnes(t *testing.T) {
	f := newFleet(Config{}, 2)
	f.decodeOn(0, 1, 60000)
	f.decodeOn(1, 4, 1000)
	if f.now = f.now.Add(time.Hour); f.choose(demandOf(120000)) != 1 {
		t.Error("it joined the other long prompt")
	}
}

func TestALongPromptMindsThePrefillAheadMoreThanAShortOne(t *testing.T) {
	f := newFleet(Config{}, 2)
	f.decodeOn(0, 1, 1000)
	f.decodeOn(1, 1, 1000)
	f.ranks[1].SetPeers(Load{Prefill: 5000})
	surcharge := func(tokens int) float64 {
		offers := f.offers(demandOf(tokens))
		f.Scorer().Score(f.now, demandOf(tokens), offers)
		return offers[1].Cost.Total() - offers[0].Cost.Total()
	}
	if short, long := surcharge(100), surcharge(100000); short < 5000 || short > 5100 || long < 3*short {
		t.Errorf("5,000 units ahead cost a short prompt %.0f, and a long one %.0f", short, long)
	}
}

func TestAnIdleSlotKeepsItsHitsHoweverMuchItHasServed(t *testing.T) {
	f := newFleet(Config{}, 2)
	for range 200 {
		f.Release(f.now, f.bookOn(0, demandOf(30000)), 10)
	}
	if f.choose(demandOf(200), 16) != 0 {
		t.Error("the rank with the cached block lost")
	}
}

func TestSharersLetAHotPrefixSpread(t *testing.T) {
	f, d := newFleet(Config{}, 2), demandOf(8000)
	f.decodeOn(0, 8, 8000)
	if f.choose(d, 7900) != 0 {
		t.Error("a prefix that nobody else uses was recomputed")
	}
	if d.Sharers = 8; f.choose(d, 7900) != 1 {
		t.Error("a prefix that eight requests share did not spread")
	}
}

func TestOtherReplicasAndForeignTrafficCountAsLoad(t *testing.T) {
	for _, policy := range []Policy{PolicyCost, PolicyOverlap, PolicyLeastRequests} {
		for busy := range 2 {
			f := newFleet(Config{Policy: policy, OverlapWeight: 1}, 2)
			f.ranks[busy].SetPeers(Load{Requests: 3, Sequences: 3, Context: 9000})
			if f.choose(demandOf(100)) == busy {
				t.Errorf("%s ignores another replica's load", policy)
			}
		}
	}
	f := newFleet(Config{}, 1)
	f.decodeOn(0, 5, 100)
	if f.ranks[0].Report(12); f.ranks[0].sequences() != 12 {
		t.Errorf("5 booked and 12 reported make %d", f.ranks[0].sequences())
	}
}

func TestALateReportOfFinishedRequestsIsNotForeignTraffic(t *testing.T) {
	f := newFleet(Config{}, 1)
	f.Release(f.now, f.bookOn(0, demandOf(100)), 1)
	if f.ranks[0].Report(1); f.ranks[0].sequences() != 0 {
		t.Error("the finished request still counts")
	}
}

func TestBatchesAndChoicesMultiplyTheCharge(t *testing.T) {
	f := newFleet(Config{}, 1)
	f.bookOn(0, &Demand{PromptTokens: 300, Prompts: 3, Choices: 4})
	if got := f.OwnLoad(f.now, f.ranks[0]); got.Sequences != 12 || got.Context != 1200 || got.PrefillTokens != 300 {
		t.Errorf("%+v", got)
	}
}

func TestTheTimeBeforeARequestIsSentIsNotLearnedAsPrefill(t *testing.T) {
	for _, otherWaits := range []bool{false, true} {
		f := newFleet(Config{}, 1)
		r := f.bookOn(0, demandOf(1000))
		if otherWaits {
			f.bookOn(0, demandOf(1000))
		}
		f.now = f.now.Add(30 * time.Second) // an adapter's download
		f.StartPrefill(f.now, r)
		f.EndPrefill(f.now.Add(32*time.Millisecond), r)
		if math.Abs(f.fleet.speed()/initialSpeed-1) > 0.1 {
			t.Errorf("another request waits: %v; speed is %.0f, want about %d", otherWaits, f.fleet.speed(), initialSpeed)
		}
	}
}

func TestOnlyAnUnstreamedPrefillEndsByEstimate(t *testing.T) {
	for end, wantOver := range map[PrefillEnd]bool{Observed: false, Estimated: true, Declared: false} {
		f, d := newFleet(Config{}, 1), demandOf(20000) // 0.75 s at the initial speed
		d.PrefillEnd = end
		f.bookOn(0, d)
		overAfter := func(wait time.Duration) bool {
			f.advance(f.now.Add(wait), f.ranks[0])
			return f.OwnLoad(f.now.Add(wait), f.ranks[0]).Prefill == 0
		}
		if early, late := overAfter(700*time.Millisecond), overAfter(800*time.Millisecond); early || late != wantOver {
			t.Errorf("prefill end %d: over early %v, over late %v", end, early, late)
		}
	}
}

func TestAdaptersGoWhereTheyAreResidentAndThenWhereThereIsRoom(t *testing.T) {
	f := newFleet(Config{}, 3)
	with := func(adapter string) *Demand {
		return &Demand{PromptTokens: 100, Prompts: 1, Choices: 1, Adapter: adapter}
	}
	for rank, adapters := range [][]string{{"old", "a", "b"}, {"c"}, {"d", "e"}} {
		f.ranks[rank].SetAdapterSlots(2)
		for _, adapter := range adapters {
			f.Release(f.now, f.bookOn(rank, with(adapter)), 1)
		}
	}
	for adapter, want := range map[string]int{"a": 0, "e": 2, "new": 1, "old": 1} {
		if got := f.choose(with(adapter)); got != want {
			t.Errorf("%s went to rank %d, want %d", adapter, got, want)
		}
	}
	offers := f.offers(with("new"))
	offers[0].NeedsFetch, offers[1].NeedsFetch = true, true
	if got := f.Scorer().Score(f.now, with("new"), offers); got != 2 {
		t.Errorf("rank %d was preferred to the only one that has the files", got)
	}
}

func TestAnAdapterAvoidsARankWhoseAdaptersAreAllBusy(t *testing.T) {
	f := newFleet(Config{}, 2)
	for rank, adapters := range [][]string{{"a", "b"}, {"c", "c", "c", "d"}} {
		f.ranks[rank].SetAdapterSlots(2)
		for _, adapter := range adapters {
			if r := f.bookOn(rank, &Demand{PromptTokens: 100, Prompts: 1, Choices: 1, Adapter: adapter}); adapter == "d" {
				f.Release(f.now, r, 1)
			}
		}
	}
	d := &Demand{PromptTokens: 100, Prompts: 1, Choices: 1, Adapter: "new"}
	if f.choose(d) != 1 {
		t.Error("the request would wait for an adapter rank, to save a little load")
	}
	if f.bookOn(1, d); !slices.Equal(f.ranks[1].adapters, []string{"c", "new"}) {
		t.Errorf("resident: %v; the idle one should have left", f.ranks[1].adapters)
	}
}

func TestRecentPrefillCountsAgainstABusySlotAndFades(t *testing.T) {
	f, d := newFleet(Config{}, 2), demandOf(100)
	f.Release(f.now, f.bookOn(0, demandOf(50000)), 0)
	f.decodeOn(0, 2, 100)
	f.decodeOn(1, 3, 100)
	soon := f.choose(d)
	if f.now = f.now.Add(5 * time.Minute); soon != 1 || f.choose(d) != 0 {
		t.Errorf("went to rank %d at once, and to %d later", soon, f.choose(d))
	}
}

func TestOverlapIsWeightedPrefillPlusActiveTokens(t *testing.T) {
	f, d := newFleet(Config{Policy: PolicyOverlap, OverlapWeight: 2}, 1), demandOf(1000)
	f.Book(f.now, demandOf(700), &Candidate{Rank: f.ranks[0], CachedTokens: 200, Prefill: 500, UnkeyedTokens: 12})
	offers := f.offers(d, 400)
	offers[0].ActiveTokens, offers[0].SlowTierTokens = 1688, 100
	f.Scorer().Score(f.now.Add(time.Minute), d, offers)
	if want := (Cost{Queue: 2 * 500, Prefill: 2 * (600 + 100), Decode: 1700}); offers[0].Cost != want {
		t.Errorf("got %+v, want %+v", offers[0].Cost, want)
	}
}

func TestTemperatureDrawsFromTheSoftmaxAndAQueryDoesNotMoveIt(t *testing.T) {
	const draws = 4000
	f, d, cheapest := newFleet(Config{Policy: PolicyOverlap, OverlapWeight: 1, Temperature: 1}, 2), demandOf(1000), 0.0
	for range draws {
		rank := f.choose(d, 900)
		if again := f.choose(d, 900); again != rank {
			t.Fatal("asking twice gave two answers")
		}
		cheapest += float64(1 - rank)
		f.Release(f.now, f.bookOn(rank, d), 1)
	}
	if want := 1 / (1 + math.Exp(-1)); math.Abs(cheapest/draws-want) > 0.03 {
		t.Errorf("the cheaper rank got %.3f of the draws, want %.3f", cheapest/draws, want)
	}
}

func TestRoundRobinAndLeastRequestsIgnoreTheCache(t *testing.T) {
	f, d := newFleet(Config{Policy: PolicyRoundRobin}, 3), demandOf(1000)
	var order []int
	for i := range 9 {
		d.Hash = uint64(i)
		order = append(order, f.choose(d, 999))
		f.Release(f.now, f.bookOn(order[i], d), 1)
	}
	if !slices.Equal(order[:6], order[3:]) || !slices.Equal(slices.Sorted(slices.Values(order[:3])), []int{0, 1, 2}) {
		t.Errorf("round-robin went %v", order)
	}
	f = newFleet(Config{Policy: PolicyLeastRequests}, 2)
	f.decodeOn(0, 2, 10)
	f.decodeOn(1, 1, 100000)
	if f.choose(d, 999) != 1 {
		t.Error("least-requests chose the rank with more requests")
	}
}

func TestTiesFollowThePromptAndNotTheOrderOfSlots(t *testing.T) {
	f, wins := newFleet(Config{}, 4), make([]int, 4)
	for i := range 1000 {
		d := demandOf(100)
		d.Hash = uint64(i)
		reversed := f.offers(d)
		slices.Reverse(reversed)
		rank := f.choose(d)
		if other := 3 - f.Scorer().Score(f.now, d, reversed); other != rank {
			t.Fatalf("prompt %d: rank %d in one order, %d in the other", i, rank, other)
		}
		wins[rank]++
	}
	if slices.Min(wins) < 200 {
		t.Errorf("ties went %v", wins)
	}
}
