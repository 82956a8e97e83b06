package pool

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const blockSize = 16

// rig is a pool of exact workers named a, b and so on, and a clock.
type rig struct {
	*Pool
	now       time.Time
	sequences map[int]uint64
}

var queued = Config{QueueLength: DefaultQueueLength, QueueWait: DefaultQueueWait}

func newRig(config Config, workers int) *rig {
	r := &rig{Pool: New(config), now: time.Unix(1000, 0), sequences: map[int]uint64{}}
	for i := range workers {
		status := worker.Status{
			Info:  worker.Info{ID: string(rune('a' + i)), Model: "m", BlockSize: blockSize},
			Ranks: []worker.Rank{{Epoch: 1, Mode: worker.Exact}},
		}
		r.Add(status, dialects.Named("vllm")).Ranks[0].Follower.Observe(1, 0)
	}
	return r
}

// ask is a prompt of shared tokens that are the group's, and then own tokens that are the member's.
func ask(group, shared, member, own int) *Request {
	tokens := slices.Concat(slices.Repeat([]uint32{uint32(group)}, shared), slices.Repeat([]uint32{uint32(1_000_000 + member)}, own))
	keys := block.NewScope("m", "", "").AppendKeys(nil, tokens, blockSize)
	return &Request{Prompts: []Prompt{{Length: len(tokens), Keys: [][]block.Key{keys}}}, BlockSizes: []int{blockSize}, Hash: uint64(keys[len(keys)-1])}
}

func (r *rig) submit(request *Request) *Reservation {
	return r.Submit(r.now, request, func(*Reservation) {})
}

func (r *rig) wait(d time.Duration) {
	for end := r.now.Add(d); r.now.Before(end); {
		r.now = r.now.Add(TickInterval)
		r.Tick(r.now)
	}
}

// store is the event that a worker has cached a prompt.
func (r *rig) store(w int, tier index.Tier, request *Request) {
	r.sequences[w]++
	r.workers[w].Ranks[0].Follower.Apply(index.Update{
		Epoch: 1, Sequence: r.sequences[w], Changes: []index.Change{{Tier: tier, Keys: request.Prompts[0].Keys[0]}},
	})
}

func (r *rig) query(t *testing.T, request *Request) Decision {
	t.Helper()
	d, err := r.Query(r.now, request)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func (r *rig) requests() (counts []int) {
	for _, w := range r.workers {
		counts = append(counts, w.Ranks[0].Load().Requests())
	}
	return counts
}

// prefillAll gives each booked request its first token, in rounds, until none waits.
func (r *rig) prefillAll(reservations []*Reservation, round time.Duration) {
	for waiting := true; waiting; {
		r.wait(round)
		waiting = r.queue.Len() > 0
		for _, b := range slices.DeleteFunc(slices.Clone(reservations), func(b *Reservation) bool { return b.Chosen() == nil }) {
			r.EndPrefill(r.now, b)
		}
	}
}

func code(err error) string {
	if refusal, ok := errors.AsType[*apierror.Error](err); ok {
		return refusal.Code
	}
	return fmt.Sprint(err)
}

func TestUnrelatedPromptsSpreadBeforeAnyFirstToken(t *testing.T) {
	for _, config := range []Config{{}, queued} {
		r := newRig(config, 4)
		var reservations []*Reservation
		for i := range 64 {
			reservations = append(reservations, r.submit(ask(i, 500, i, 100)))
		}
		r.prefillAll(reservations, 2*time.Second)
		if got := r.requests(); slices.Min(got) < 14 || slices.Max(got) > 18 {
			t.Errorf("queue of %d: %v", config.QueueLength, got)
		}
	}
}

func TestGroupsStayTogetherBeforeTheirEventsArrive(t *testing.T) {
	for _, config := range []Config{{}, queued} {
		for _, interleaved := range []bool{true, false} {
			r, groups := newRig(config, 4), make([]int, 64)
			var reservations []*Reservation
			for i := range groups {
				if groups[i] = i / 8; interleaved {
					groups[i] = i % 8
				}
				reservations = append(reservations, r.submit(ask(groups[i], 4096, i, 64)))
			}
			r.prefillAll(reservations, 100*time.Millisecond)
			prefills := map[string]bool{}
			for i, b := range reservations {
				prefills[fmt.Sprint(groups[i], b.Worker)] = true
			}
			// Blind routing would compute each prefix on all four workers.
			if got := r.requests(); len(prefills) > 16 || slices.Max(got) > 24 {
				t.Errorf("queue of %d, interleaved %v: 8 prefixes were computed %d times, and the load is %v", config.QueueLength, interleaved, len(prefills), got)
			}
		}
	}
}

func TestMissesAvoidABusyWorkerAndAHotPrefixSpreads(t *testing.T) {
	r := newRig(Config{}, 2)
	for i := range 50 {
		request := ask(100+i, 2000, i, 0)
		request.Workers, request.PrefillEnd = []string{"a"}, scheduler.Declared
		r.EndPrefill(r.now, r.submit(request))
	}
	for i := range 10 {
		if b := r.submit(ask(200+i, 1000, i, 0)); b.Worker != "b" {
			t.Fatalf("miss %d went to the busy worker", i)
		}
	}

	r = newRig(Config{}, 4)
	r.store(0, index.Device, ask(0, 8000, 0, 0))
	hot := map[string]int{}
	for i := range 100 {
		group := 0
		if i%10 == 9 {
			group = i
		}
		b := r.submit(ask(group, 8000, i, 100))
		r.wait(200 * time.Millisecond)
		if r.EndPrefill(r.now, b); group == 0 {
			hot[b.Worker]++
		}
	}
	if len(hot) < 3 || slices.Max(r.requests()) > 40 {
		t.Errorf("the hot prefix went %v, and the load is %v", hot, r.requests())
	}
}

func TestFasterTiersWinAndAnyTierBeatsAMiss(t *testing.T) {
	for _, policy := range []scheduler.Policy{scheduler.PolicyCost, scheduler.PolicyOverlap} {
		r, request := newRig(Config{Scheduler: scheduler.Config{Policy: policy, OverlapWeight: 1}}, 4), ask(1, 1600, 0, 0)
		for tier := range index.Tier(index.Tiers) {
			r.store(3-int(tier), tier, request)
		}
		request.Candidates = 32
		got := ""
		for _, c := range r.query(t, request).Candidates {
			got += fmt.Sprint(c.Worker, c.CachedTokens, " ")
		}
		if want := "d1584 c1600 b1600 a0 "; got != want {
			t.Errorf("%s ranks %q, want %q", policy, got, want)
		}
	}
}

func TestOverlapCountsSharedBlocksOnceAndShortPromptsToo(t *testing.T) {
	r := newRig(Config{Scheduler: scheduler.Config{Policy: scheduler.PolicyOverlap, OverlapWeight: 1}}, 1)
	r.EndPrefill(r.now, r.submit(ask(1, 160, 1, 20)))
	r.submit(ask(1, 160, 2, 40))
	if got, want := r.query(t, ask(1, 160, 3, 5)).Cost, (scheduler.Cost{Queue: 40, Prefill: 5, Decode: 160 + 20 + 40 + 5}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestWhatIsPredictedOfAFinishedPrompt(t *testing.T) {
	for _, c := range []struct {
		name                      string
		mode                      worker.Mode
		computed, guessed         bool
		atOnce, later, afterAging int
	}{
		{"refused by the engine", worker.Predicted, false, false, 0, 0, 0},
		{"events will tell", worker.Exact, true, false, 320, 0, 0},
		{"no events", worker.Predicted, true, false, 320, 320, 0},
		{"not the engine's tokens", worker.Exact, true, true, 320, 320, 0},
	} {
		r, request := newRig(Config{}, 1), ask(1, 320, 0, 1)
		r.workers[0].Ceiling, request.Guessed = c.mode, c.guessed
		r.Release(r.now, r.submit(request), c.computed, 1)
		var got []int
		for _, wait := range []time.Duration{0, time.Second, PredictionLife} {
			r.wait(wait)
			got = append(got, r.query(t, request).CachedTokens)
		}
		if want := []int{c.atOnce, c.later, c.afterAging}; !slices.Equal(got, want) {
			t.Errorf("%s: cached tokens went %v, want %v", c.name, got, want)
		}
	}
}

func TestOnlyFitWorkersAreChosenEvenIfOthersHoldThePrompt(t *testing.T) {
	for name, spoil := range map[string]func(*Worker, *Request){
		"down":          func(w *Worker, _ *Request) { w.Health = Down },
		"suspect":       func(w *Worker, _ *Request) { w.Health = Suspect },
		"draining":      func(w *Worker, _ *Request) { w.Draining = true },
		"short context": func(w *Worker, r *Request) { w.Status.MaxContext, r.MaxTokens = 400, 100 },
		"avoided":       func(_ *Worker, r *Request) { r.Avoid = NewIDs("a") },
		"excluded":      func(_ *Worker, r *Request) { r.Exclude = NewIDs("a") },
		"not asked for": func(_ *Worker, r *Request) { r.Workers = []string{"b"} },
	} {
		r, request := newRig(Config{}, 2), ask(1, 320, 0, 1)
		r.store(0, index.Device, request)
		before := r.query(t, request).Worker
		spoil(r.workers[0], request)
		if after := r.query(t, request).Worker; before != "a" || after != "b" {
			t.Errorf("%s: went to %s, and then to %s", name, before, after)
		}
	}
}

func TestARefusalCountsWhyEachWorkerIsOut(t *testing.T) {
	r, request := newRig(Config{}, 3), ask(1, 32, 0, 0)
	r.workers[0].Health, r.workers[1].Draining, request.Adapter = Down, true, "x"
	if err := r.submit(request).Err; code(err) != "no_worker" || !strings.Contains(err.Error(), "1 down, 1 draining, 1 unable to serve the adapter") {
		t.Errorf("got %v", err)
	}
	request.AdapterSource = Registry
	if err := r.submit(request).Err; code(err) != "no_worker" || !strings.Contains(err.Error(), "--enable-lora") {
		t.Errorf("for a registered adapter, got %v", err)
	}
}

func TestTheQueueRefusesWhenFullOrLateAndFollowsTheFleet(t *testing.T) {
	r := newRig(Config{QueueLength: 1, QueueWait: time.Second}, 1)
	r.submit(ask(0, 100000, 0, 0))
	held, shed := r.submit(ask(1, 100, 0, 0)), r.submit(ask(2, 100, 0, 0))
	if held.Err != nil || held.Chosen() != nil || code(shed.Err) != "queue_full" {
		t.Fatalf("held: %v; shed: %v", held.Err, shed.Err)
	}
	if r.wait(time.Second); code(held.Err) != "queue_timeout" {
		t.Fatalf("after the wait: %v", held.Err)
	}
	orphan := r.submit(ask(3, 100, 0, 0))
	r.Remove(r.workers[0])
	if r.wait(200 * time.Millisecond); code(orphan.Err) != "no_worker" {
		t.Fatalf("after the last worker left: %v", orphan.Err)
	}
}

func TestATenantDisplacesOnlyOneThatHasMoreWaiting(t *testing.T) {
	r, full := newRig(queued, 1), errors.New("no place is left")
	of := func(tenant string, member int) *Request {
		request := ask(member, 10000, 0, 0)
		request.Tenant = tenant
		return request
	}
	var newest *Reservation
	for i := range 4 {
		newest = r.submit(of("flood", i))
	}
	if r.Displace(of("flood", 5), full) || !r.Displace(of("quiet", 6), full) || !errors.Is(newest.Err, full) || r.queue.Len() != 2 {
		t.Errorf("the flood's newest request got %v, and %d wait", newest.Err, r.queue.Len())
	}
}

// churn submits and aborts at random, calls between on each request, and returns where each went.
func churn(r *rig, between func(*Request)) (workers []string) {
	random := rand.New(rand.NewPCG(3, 4))
	var reservations []*Reservation
	for i := range 600 {
		request := ask(random.IntN(6), 16*(1+random.IntN(200)), i, random.IntN(3000))
		between(request)
		reservations = append(reservations, r.submit(request))
		recent := reservations[max(0, i-30):]
		r.EndPrefill(r.now, recent[random.IntN(len(recent))])
		r.Release(r.now, recent[random.IntN(len(recent))], random.IntN(2) == 0, random.IntN(300))
		r.wait(time.Duration(random.IntN(2)))
	}
	for _, b := range reservations {
		r.Release(r.now, b, false, 0)
		workers = append(workers, b.Worker)
	}
	return workers
}

func TestNothingIsLeftOnceEveryRequestHasEnded(t *testing.T) {
	r := newRig(queued, 3)
	churn(r, func(*Request) {})
	r.wait(time.Second)
	for _, w := range r.workers {
		if load := r.OwnLoad(r.now, w.Ranks[0]); load != (scheduler.Load{}) {
			t.Errorf("%s still has %+v", w.Status.ID, load)
		}
	}
	if stats := r.Stats(r.now); stats != (Stats{}) {
		t.Errorf("%+v", stats)
	}
}

func TestQueriesChangeNoLaterChoice(t *testing.T) {
	for _, policy := range scheduler.Policies {
		config := queued
		config.Scheduler = scheduler.Config{Policy: policy, OverlapWeight: 1, Temperature: 0.5}
		quiet, asked := newRig(config, 3), newRig(config, 3)
		want := churn(quiet, func(*Request) {})
		got := churn(asked, func(request *Request) {
			if first, second := asked.query(t, request), asked.query(t, request); !reflect.DeepEqual(first, second) {
				t.Fatalf("%s: asking twice gave %+v and %+v", policy, first, second)
			}
		})
		if !slices.Equal(got, want) {
			t.Errorf("%s routes differently once it is queried", policy)
		}
	}
}

func TestRequestsAvoidAWorkerWhoseMemoryIsNearlyFull(t *testing.T) {
	for small := range 2 {
		r := newRig(Config{}, 2)
		for i, w := range r.workers {
			running := ask(i, 8000, i, 0)
			running.Workers = []string{w.Status.ID}
			r.EndPrefill(r.now, r.submit(running))
		}
		w := r.workers[small]
		status := w.Status
		status.CacheBlocks = 10000 / blockSize
		r.Refresh(w, status)
		r.wait(TickInterval)
		for i := range 10 {
			if d := r.query(t, ask(2, 4000, i, 100)); d.Worker == status.ID {
				t.Fatalf("4,100 tokens went to worker %s, which has room for 2,000", d.Worker)
			}
		}
	}
}

func TestBlocksThatArePredictedToHitAreNotAlsoForked(t *testing.T) {
	r, request := newRig(queued, 1), ask(1, 512, 1, 100)
	rank, keys := r.workers[0].Ranks[0], request.Prompts[0].Keys[0][:512/blockSize]
	rank.Follower.Apply(index.Update{Epoch: 1, Sequence: 1, Changes: []index.Change{{Keys: keys}, {HitPoints: true}}})
	rank.Worker.Ceiling = worker.Partial
	r.Remember(r.now, rank, keys[:320/blockSize], false)
	if d := r.query(t, request); d.CachedTokens != 320 || d.ForkedTokens != 512-320 {
		t.Errorf("of 512 tokens that the rank holds, %d are cached and %d forked", d.CachedTokens, d.ForkedTokens)
	}
}
