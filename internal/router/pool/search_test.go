package pool

import (
	flags "flag" // the package has a function of that name
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

var searchSteps = flags.Int("search-steps", 120, "random requests for each fleet on which a search is compared with a scan")

// largeRig is a large fleet with random traffic. Each prompt is a system prompt, maybe a document, and a conversation.
type largeRig struct {
	*rig
	*rand.Rand
	transfer   worker.Transfer // empty without roles
	peerTier   bool
	isOnDevice bool // if not, some prompts are in host memory alone
	isHybrid   bool
	joined     int
	updates    map[*Rank]uint64
	open       []*Reservation
}

const (
	systemTokens = 512
	adapterNames = 6
)

func newLargeRig(config Config, seed int) *largeRig {
	return &largeRig{rig: newRig(config, 0), Rand: rand.New(rand.NewPCG(uint64(seed), 1)), updates: map[*Rank]uint64{}}
}

func (r *largeRig) oneIn(n int) bool { return r.IntN(n) == 0 }

func (r *largeRig) anyWorker() *Worker { return r.workers[r.IntN(len(r.workers))] }

func (r *largeRig) anyAdapter() string { return fmt.Sprint("adapter-", r.IntN(adapterNames)) }

func (r *largeRig) join() {
	status := worker.Status{Info: worker.Info{CacheBlocks: 2000, AdapterSlots: 2, LoadsAdapters: !r.oneIn(8)}}
	if r.oneIn(10) {
		status.MaxContext, status.CacheBlocks = 4096, 500*r.IntN(2)
	}
	if r.transfer != "" {
		status.Transfer, status.Role = r.transfer, []worker.Role{worker.Prefill, worker.Decode, worker.Decode}[r.IntN(3)]
	}
	if r.oneIn(8) {
		states := []worker.AdapterState{worker.AdapterReady, worker.AdapterReady, worker.AdapterLoading, worker.AdapterFailed}
		status.Adapters = []worker.Adapter{{EngineName: r.anyAdapter(), State: states[r.IntN(len(states))]}}
	}
	for range 1 + flag(1, r.oneIn(8)) {
		status.Ranks = append(status.Ranks, worker.Rank{Epoch: 1, Mode: worker.Exact})
	}
	r.joinAs(status, []string{"vllm", "sglang"}[flag(1, r.oneIn(10))])
}

func (r *largeRig) joinAs(status worker.Status, engine string) {
	r.joined++
	status.ID, status.BlockSize = fmt.Sprint("worker-", r.joined), blockSize
	w := r.Add(status, dialects.Named(engine))
	w.PeerTier, w.AgentCutOff, w.Stale = r.peerTier && !r.oneIn(10), r.oneIn(6), r.oneIn(20)
	if r.oneIn(10) {
		w.Ceiling = worker.Predicted
	}
	r.Reclassify(w)
	for _, rank := range w.Ranks {
		rank.Follower.Observe(1, 0)
		// Every rank has the first system prompt, and a third of them the second.
		for system := range 1 + flag(1, r.oneIn(3)) {
			r.store(rank, promptOf(system, 0, 0, -r.joined, 40))
		}
	}
}

func promptOf(system, document, documentTokens, conversation, ownTokens int) Prompt {
	tokens := slices.Concat(slices.Repeat([]uint32{uint32(system)}, systemTokens),
		slices.Repeat([]uint32{uint32(document)}, documentTokens), slices.Repeat([]uint32{uint32(1000 + conversation)}, ownTokens))
	return Prompt{Length: len(tokens), Keys: [][]block.Key{block.NewScope("m", "", "").AppendKeys(nil, tokens, blockSize)}}
}

func (r *largeRig) store(rank *Rank, prompt Prompt) {
	keys := prompt.Keys[0]
	changes := []index.Change{{Tier: index.Host, Keys: keys}, {Keys: keys}}[:2-flag(1, !r.isOnDevice && r.oneIn(8))]
	if r.isHybrid {
		for _, tier := range []index.Tier{index.Device, index.Host} {
			changes = append(changes, index.Change{HitPoints: true, Tier: tier, Keys: []block.Key{keys[systemTokens/blockSize-1], keys[len(keys)-1]}})
		}
	}
	r.updates[rank]++
	rank.Follower.Apply(index.Update{Epoch: 1, Sequence: r.updates[rank], Changes: changes})
}

func (r *largeRig) request() *Request {
	prompt := promptOf(r.IntN(3), r.IntN(2), 1600*flag(1, r.oneIn(3)), r.IntN(200), r.IntN(1<<r.IntN(14)))
	q := &Request{
		Prompts: []Prompt{prompt}, BlockSizes: []int{blockSize}, Hash: r.Uint64(), Candidates: []int{0, 2, 8}[r.IntN(3)], MayPull: !r.oneIn(4),
		PrefillEnd: scheduler.PrefillEnd(r.IntN(2)), SkipQueue: r.oneIn(2), Choices: 1 + flag(2, r.oneIn(10)), Guessed: r.oneIn(10), AnyRole: r.oneIn(20),
		Split: []scheduler.SplitMode{scheduler.SplitAuto, scheduler.SplitAuto, scheduler.SplitAlways, scheduler.SplitNever}[r.IntN(4)],
	}
	ids := func() []string { return []string{r.anyWorker().Status.ID, r.anyWorker().Status.ID} }
	for _, vary := range []func(){
		func() { q.Adapter, q.AdapterSource = r.anyAdapter(), AdapterSource(r.IntN(3)) },
		func() { q.Adapter, q.AdapterSource = r.anyAdapter(), Registry },
		func() { q.Session = block.Key(1 + r.IntN(10)) },
		func() { q.Avoid = NewIDs(ids()...) },
		func() { q.Exclude, q.AvoidSources = NewIDs(ids()...), ids() },
		func() { q.Workers = ids() },
		func() { q.Workers, q.Pinned, q.Rank = ids()[:1], true, new(r.IntN(2)) },
		func() { q.PrefillWorker = ids()[0] },
		func() { q.Route, q.SaltedOn = openai.Pooling, []openai.Endpoint{"", openai.Pooling}[r.IntN(2)] },
		func() { q.Prompts[0].StandIns = r.IntN(prompt.Length) },
	} {
		if r.oneIn(12) {
			vary()
		}
	}
	return q
}

// step changes one thing, and keeps about so many requests open.
func (r *largeRig) step(request *Request, load int) {
	r.now = r.now.Add(time.Duration(r.IntN(20)) * time.Millisecond)
	r.open = append(r.open, r.submit(request))
	r.EndPrefill(r.now, r.open[max(len(r.open)-1-r.IntN(20), 0)])
	if len(r.open) > load {
		at := r.IntN(len(r.open))
		ended := r.open[at]
		r.open = slices.Delete(r.open, at, at+1)
		for _, leg := range []*Reservation{ended.PrefillLeg, ended} {
			if leg != nil && leg.rank != nil {
				r.store(leg.rank, leg.request.Prompts[0])
				r.RememberSession(r.now, leg)
			}
			if leg != nil {
				r.Release(r.now, leg, true, r.IntN(1<<r.IntN(14)))
			}
		}
	}
	switch w := r.anyWorker(); r.IntN(30) {
	case 0:
		w.Health, w.Busy, w.Draining, w.TransfersFail, w.AgentCutOff = Health(r.IntN(4)), r.oneIn(3), r.oneIn(3), r.oneIn(3), r.oneIn(3)
		r.Reclassify(w)
	case 1:
		r.Remove(w)
		w.Close()
		r.Recycle(w)
		r.join()
	case 2, 3:
		sequences := r.IntN(4)
		w.Ranks[0].load.SetPeers(scheduler.Load{Sequences: sequences, Context: 900 * sequences, Prefill: float64(r.IntN(3) * 500), PrefillTokens: 500})
	case 4:
		w.Ranks[0].load.Report(r.IntN(4))
	case 5:
		status := w.Status
		status.Adapters = []worker.Adapter{{EngineName: r.anyAdapter(), State: worker.AdapterReady}}[:r.IntN(2)]
		r.Refresh(w, status)
	case 6, 7, 8:
		r.Tick(r.now)
	}
}

// rounded drops the last digits of costs, since a search sums the fleet's recent requests in another order.
func rounded(d Decision) Decision {
	round := func(c *Candidate) {
		c.Cost.Adapter, c.Cost.Transfer = math.Round(c.Cost.Adapter*1e3), math.Round(c.Cost.Transfer*1e3)
	}
	round(&d.Candidate)
	for i := range d.Candidates {
		round(&d.Candidates[i])
	}
	if d.Prefill != nil {
		d.Prefill = new(rounded(*d.Prefill))
	}
	return d
}

func TestASearchDecidesAsAScanDoes(t *testing.T) {
	steps := *searchSteps
	for seed, c := range []struct {
		policy           scheduler.Policy
		transfer         worker.Transfer
		peerTier, hybrid bool
		agents           bool
		load             int // open requests
	}{
		{load: 0}, {load: 30}, {load: 400},
		{load: 400, hybrid: true}, {load: 400, agents: true},
		{load: 30, peerTier: true}, {load: 400, peerTier: true},
		{load: 30, transfer: worker.NIXL}, {load: 400, transfer: worker.NIXL, peerTier: true},
		{load: 400, transfer: worker.Bootstrap},
		{load: 400, policy: scheduler.PolicyOverlap}, {load: 30, policy: scheduler.PolicyOverlap, transfer: worker.NIXL},
		{load: 400, policy: scheduler.PolicyLeastRequests}, {load: 30, policy: scheduler.PolicyRoundRobin},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			config := queued
			config.Scheduler = scheduler.Config{Policy: c.policy, OverlapWeight: 1}
			r := newLargeRig(config, seed)
			r.transfer, r.peerTier, r.isHybrid = c.transfer, c.peerTier, c.hybrid
			for len(r.ranks) < largeFleet+60 {
				r.join()
			}
			var searched, scanned scratch
			solved := 0
			for step := range steps {
				if c.agents {
					r.admission.runs.continued = math.MaxFloat32
				}
				request := r.request()
				got, want := r.admission.entryOf(r.now, request), r.admission.entryOf(r.now, request)
				err, wantErr := r.choose(r.now, request, &got, &searched), r.view().scan(r.now, request, &scanned)
				if fmt.Sprint(err) != fmt.Sprint(wantErr) {
					t.Fatalf("step %d: %v, want %v", step, err, wantErr)
				}
				if err == nil {
					r.admission.admit(r.now, request, &want, &scanned)
					d, wantD := rounded(searched.decision(request)), rounded(scanned.decision(request))
					if !reflect.DeepEqual(d, wantD) || got.fits != want.fits {
						request.Prompts[0].Keys = nil
						t.Fatalf("step %d: %+v\n got %+v\nwant %+v", step, request, d, wantD)
					}
					solved += flag(1, searched.isPartial)
				}
				r.step(request, c.load)
			}
			if solved < steps/2 {
				t.Errorf("only %d requests of %d needed no scan", solved, steps)
			}
		})
	}
}

func TestWorkersWhoseMirrorIsNotTrustedAreNotAllScored(t *testing.T) {
	r := newLargeRig(queued, 1)
	r.isOnDevice = true
	for range 2 * largeFleet {
		r.joinAs(worker.Status{Ranks: []worker.Rank{{Epoch: 1, Mode: worker.Exact}}}, "vllm")
	}
	for i, w := range r.workers {
		w.Stale = i > 0
	}
	request := &Request{Prompts: []Prompt{promptOf(0, 0, 0, 1, 100)}, BlockSizes: []int{blockSize}}
	if booked := r.submit(request); booked.rank.Worker != r.workers[0] || len(r.scratch.ranks) > fewHolders {
		t.Errorf("it went to %s, after %d ranks were scored", booked.Worker, len(r.scratch.ranks))
	}
}

func TestAFleetThatShrinksAndGrowsIsSearchedOnlyWhileItIsLarge(t *testing.T) {
	r := newLargeRig(queued, 1)
	for _, size := range []int{largeFleet + 5, largeFleet - 5, largeFleet + 5, 1} {
		for len(r.ranks) < size {
			r.join()
		}
		for len(r.ranks) > size+1 {
			r.Remove(r.anyWorker())
		}
		booked := r.submit(ask(1, 100, size, 100))
		if booked.Err != nil || booked.rank.Worker.removed || r.scratch.isPartial != (size > largeFleet) {
			t.Errorf("with %d ranks: %v; searched: %v", size, booked.Err, r.scratch.isPartial)
		}
	}
}

func TestAnUnstreamedPrefillEndsOnTimeAlthoughRanksTakeTurnsToTick(t *testing.T) {
	r := newLargeRig(queued, 1)
	for len(r.ranks) < 4*maxRanksInATick {
		r.join()
	}
	for i := range 8 {
		request := ask(i, 0, i, 1000)
		request.PrefillEnd = scheduler.Estimated
		booked := r.submit(request)
		if r.wait(TickInterval); r.OwnLoad(r.now, booked.rank).Prefill != 0 {
			t.Errorf("request %d is still charged for its prefill", i)
		}
	}
}
