package replay

import (
	"context"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/sim/core"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	model = "replay"
	epoch = 1
	never = time.Duration(math.MaxInt64)
)

// Setup is all that a simulation depends on, but for the rate.
type Setup struct {
	Trace    *Trace
	Fleet    Fleet
	Router   pool.Config
	Replicas int // routers that take the requests in turn; 0 means 1
	Goal     Goal
	// Clients makes a closed loop: each takes one run after another, and waits for every answer. With 0, requests keep their times.
	Clients    int
	Unstreamed bool // the router sees no first token
	Split      scheduler.SplitMode
}

// Simulate replays the trace at rate requests a second; 0 keeps its own pace. A closed loop has no use for a rate.
func (s *Setup) Simulate(ctx context.Context, rate float64) (Result, error) {
	run := s.start(rate, math.MaxInt)
	if err := run.finish(ctx); err != nil {
		return Result{}, err
	}
	return run.result(), nil
}

// simulation is one run. Time is a duration since the first request, and a request's id is its place in the order of arrival.
type simulation struct {
	*Setup
	rate      float64
	missLimit int // the run is given up after more misses than this

	now       time.Duration
	nextTick  time.Duration
	replicas  []*pool.Pool
	workers   []*simWorker
	byID      map[string]*simWorker
	inbound   []delivery // events on their way, in order of arrival
	transfers []transfer // likewise

	due       []dueTurn     // in order of time
	untaken   [][]turn      // runs that no client has started
	drainedAt time.Duration // when a client first found none

	open, missed int
	turns        []openTurn
	outcomes     []outcome
	settled      []int // requests that a pool has just booked or refused
}

// A dueTurn is what is left of a run, and when the first of that is sent.
type dueTurn struct {
	at    time.Duration
	turns []turn
}

type openTurn struct {
	reservation *pool.Reservation
	rest        []turn
}

type delivery struct {
	at     time.Duration
	worker *simWorker
	events []core.Event
}

func (s *Setup) start(rate float64, missLimit int) *simulation {
	count := len(s.Trace.Requests)
	run := &simulation{
		Setup: s, missLimit: missLimit, byID: map[string]*simWorker{}, drainedAt: never,
		turns: make([]openTurn, 0, count), outcomes: make([]outcome, 0, count),
	}
	for range max(s.Replicas, 1) {
		run.replicas = append(run.replicas, pool.New(s.Router))
	}
	var adapters []worker.Adapter
	for _, name := range s.Trace.adapters() {
		adapters = append(adapters, worker.Adapter{EngineName: name, State: worker.AdapterReady})
	}
	for number := range s.Fleet.Workers {
		run.add(s.Fleet.newWorker(number, s.Trace.BlockTokens, adapters, run.replicas))
	}
	if s.Clients > 0 {
		run.untaken = s.Trace.runs()
		for range min(s.Clients, count) {
			run.scheduleNext(nil)
		}
		return run
	}
	var stretch float64
	run.rate, stretch = s.Trace.pace(rate)
	for i := range s.Trace.Requests {
		r := &s.Trace.Requests[i]
		run.due = append(run.due, dueTurn{time.Duration(float64(r.At) * stretch), []turn{{Request: r}}})
	}
	return run
}

func (s *simulation) add(w *simWorker) {
	s.workers, s.byID[w.ranks[0].Worker.Status.ID] = append(s.workers, w), w
}

// scheduleNext has a client of a closed loop go on with the rest of its run, or else with a new one.
func (s *simulation) scheduleNext(rest []turn) {
	if len(rest) == 0 && len(s.untaken) == 0 {
		s.drainedAt = min(s.drainedAt, s.now)
		return
	}
	if len(rest) == 0 {
		rest, s.untaken = s.untaken[0], s.untaken[1:]
	}
	at := s.now + rest[0].pause
	s.due = slices.Insert(s.due, sort.Search(len(s.due), func(i int) bool { return s.due[i].at > at }), dueTurn{at, rest})
}

func (s *simulation) clock() time.Time { return time.Time{}.Add(s.now) }

func (s *simulation) replicaOf(id int) *pool.Pool { return s.replicas[id%len(s.replicas)] }

// finish runs until every request has ended, or too many have missed the goal.
func (s *simulation) finish(ctx context.Context) error {
	for step := 0; (len(s.due) > 0 || s.open > 0) && s.missed <= s.missLimit; step++ {
		if step%4096 == 0 && ctx.Err() != nil {
			return ctx.Err()
		}
		s.step()
	}
	return nil
}

// step does the one thing that happens next.
func (s *simulation) step() {
	arrival, events, moved := never, never, never
	if len(s.transfers) > 0 {
		moved = s.transfers[0].at
	}
	if len(s.due) > 0 {
		arrival = s.due[0].at
	}
	if len(s.inbound) > 0 {
		events = s.inbound[0].at
	}
	first := s.workers[0]
	for _, w := range s.workers {
		if w.next < first.next {
			first = w
		}
	}
	s.now = min(arrival, events, moved, first.next)
	if s.open == 0 { // one tick makes up for all those of an idle stretch
		s.nextTick = max(s.nextTick, s.now.Truncate(pool.TickInterval))
	}
	switch s.now = min(s.now, s.nextTick); s.now {
	case s.nextTick:
		s.tick()
	case events:
		s.inbound[0].worker.follow(s.inbound[0].events)
		s.inbound[0], s.inbound = delivery{}, s.inbound[1:]
	case first.next:
		s.advance(first)
	case moved:
		s.endTransfer()
	default:
		s.arrive()
	}
	s.relay()
}

func (s *simulation) tick() {
	s.nextTick += pool.TickInterval
	if s.now%time.Second == 0 {
		for _, w := range s.workers {
			w.reportQueue(s.clock())
		}
	}
	if len(s.replicas) > 1 {
		s.shareState()
	}
	for _, replica := range s.replicas {
		replica.Tick(s.clock())
	}
}

// shareState has the replicas tell each other what they would over NATS.
func (s *simulation) shareState() {
	for _, w := range s.workers {
		for listener, rank := range w.ranks {
			var peers scheduler.Load
			for speaker, replica := range s.replicas {
				if speaker != listener {
					peers.Add(replica.OwnLoad(s.clock(), w.ranks[speaker]))
				}
			}
			rank.Load().SetPeers(peers)
		}
	}
	for speaker, replica := range s.replicas {
		for _, turn := range replica.TakeTurns() {
			for listener, rank := range s.byID[turn.Worker].ranks {
				if listener != speaker {
					s.replicas[listener].PeerTurn(s.clock(), rank, turn)
				}
			}
		}
	}
}

func (s *simulation) arrive() {
	id, size, turns := len(s.outcomes), s.Trace.BlockTokens, s.due[0].turns
	r := turns[0].Request
	s.due, s.open = s.due[1:], s.open+1
	s.outcomes = append(s.outcomes, outcome{turn: turns[0], arrival: s.now})
	// Each id is one token to the hash, both here and in the engines' events.
	keys := block.NewScope(model, r.Adapter, "").AppendKeys(nil, r.Blocks, 1)
	request := &pool.Request{
		Prompts:    []pool.Prompt{{Length: r.Input, Keys: [][]block.Key{keys[:r.Input/size]}}},
		BlockSizes: s.replicaOf(id).BlockSizes(), Hash: uint64(keys[len(keys)-1]),
		Adapter: r.Adapter, PrefillEnd: scheduler.Observed, Tenant: r.Tenant, Weight: r.Weight,
		Split: s.Split, MayPull: true,
	}
	if s.Unstreamed {
		request.PrefillEnd = scheduler.Estimated
	}
	reservation := s.replicaOf(id).Submit(s.clock(), request, func(*pool.Reservation) { s.settled = append(s.settled, id) })
	s.turns = append(s.turns, openTurn{reservation, turns[1:]})
}

// relay hands the requests that a pool has just booked to their engines.
func (s *simulation) relay() {
	for i := 0; i < len(s.settled); i++ { // ending one may settle others
		id := s.settled[i]
		if err := s.turns[id].reservation.Err; err != nil {
			s.outcomes[id].err = err
			s.end(id)
		} else {
			s.send(id)
		}
	}
	s.settled = s.settled[:0]
}

func (s *simulation) advance(w *simWorker) {
	out := w.engine.Advance(s.now)
	w.plan()
	for _, batch := range out.Batches {
		s.inbound = append(s.inbound, delivery{s.now + s.Fleet.EventDelay, w, batch.Events})
	}
	for _, progress := range out.Progress {
		id := int(progress.ID)
		o := &s.outcomes[id]
		if s.turns[id].reservation.Prefill != nil && !o.isSplit {
			s.handOver(w, progress)
			continue
		}
		o.output = progress.Generated
		if o.output == 1 {
			o.firstToken, o.input = s.now, o.Input
			if !o.isSplit {
				o.cached = progress.CachedTokens
			}
			if !s.Unstreamed {
				s.replicaOf(id).EndPrefill(s.clock(), s.turns[id].reservation)
			}
		}
		if progress.Done {
			s.end(id)
		}
	}
}

func (s *simulation) end(id int) {
	o := &s.outcomes[id]
	o.end = s.now
	if leg := s.turns[id].reservation.PrefillLeg; leg != nil {
		s.replicaOf(id).Release(s.clock(), leg, false, 0)
	}
	s.replicaOf(id).Release(s.clock(), s.turns[id].reservation, o.err == nil, o.output)
	if s.Clients > 0 {
		s.scheduleNext(s.turns[id].rest)
	}
	s.turns[id] = openTurn{}
	s.open--
	if id >= s.Goal.warmUp(s.Trace) && !s.Goal.met(o, s.Fleet.timing()) {
		s.missed++
	}
}

func (s *simulation) result() Result {
	warmUp := s.Goal.warmUp(s.Trace)
	result := summarize(s.Goal, s.Fleet.timing(), s.outcomes, warmUp)
	result.Rate, result.Clients = s.rate, s.Clients
	if s.Clients > 0 {
		result.Rate = throughput(s.outcomes, warmUp, s.drainedAt)
	}
	var most, all int64
	for _, w := range s.workers {
		stats := w.engine.Stats()
		most, all = max(most, stats.Finished), all+stats.Finished
		result.AdapterLoads += int(stats.AdapterLoads)
	}
	result.BusiestWorker = share(float64(most)*float64(len(s.workers)), float64(all))
	return result
}
