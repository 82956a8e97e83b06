package pool

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A response can outrun its events. Its prompt counts as in flight for at most
// this much longer, so that a quick next turn still finds it.
const eventGrace = 500 * time.Millisecond

// A Reservation is one attempt to place a request: queued, then booked or refused, then released.
type Reservation struct {
	Decision       // set once booked
	Err      error // set once refused
	// PrefillLeg is booked with a split request, and must be released by itself. Each leg has its own part of the load.
	PrefillLeg *Reservation

	decodeLeg   *Reservation // of a prefill leg
	request     *Request
	settled     func(*Reservation)
	arrival     time.Time // every wait counts from here, in the queue or held
	entry       entry
	turn        Turn
	rank        *Rank
	epoch       uint64
	load        *scheduler.Reservation
	charge      scheduler.Charge
	openPrompts []index.OpenPrompt
	hitPoints   []block.Key
	graceEnds   time.Time
	isPrefilled bool
	released    bool
}

// Submit chooses a rank and books the request there in one step, now or when its
// turn in the queue comes. It calls settled once, from within this or a later call
// on the pool, unless the reservation is released first. settled must not call the pool.
func (p *Pool) Submit(now time.Time, request *Request, settled func(*Reservation)) *Reservation {
	r := &Reservation{request: request, settled: settled, arrival: now, entry: p.admission.entryOf(now, request)}
	if best := p.scoreOrHold(now, r); best != nil {
		p.enter(now, r, best)
	}
	return r
}

// enter books or queues the request that has just been scored.
func (p *Pool) enter(now time.Time, r *Reservation, best *scheduler.Candidate) {
	owner := r.request.owner()
	if r.request.SkipQueue || p.queue.Admits(now, owner, best.Rank) {
		p.book(now, r)
		return
	}
	leastPrefill := best.Work()
	for i := range p.scratch.candidates {
		leastPrefill = min(leastPrefill, p.scratch.candidates[i].Prefiller().Work())
	}
	if shed, full := p.queue.Push(r.arrival, r, owner, &p.scratch.demand, leastPrefill); full {
		shed.settle(errQueueFull(p.config.QueueLength))
	}
	p.walk(now)
}

// Displace refuses a waiting request with err, so that this one can have its place among the open reservations. It reports
// false, and does nothing, unless some request waits at a lower priority or for a tenant that has more waiting.
func (p *Pool) Displace(request *Request, err error) bool {
	shed, found := p.queue.Displace(request.owner())
	if found {
		shed.settle(err)
	}
	return found
}

// Chosen returns the rank that the request is booked on, or nil.
func (r *Reservation) Chosen() *Rank { return r.rank }

// SaltedOn is the request's.
func (r *Reservation) SaltedOn() openai.Endpoint { return r.request.SaltedOn }

// Keys returns the first prompt's keys in the chosen worker's block size. The caller must not change them.
func (r *Reservation) Keys() []block.Key { return r.keys(0) }

// StartPrefill notes that a booked request has been sent. Without it, the request counts as sent when it was booked.
func (p *Pool) StartPrefill(now time.Time, r *Reservation) {
	if r.load != nil {
		p.scheduler.StartPrefill(now, r.load)
	}
}

// EndPrefill notes that a booked request has produced its first token. The time since StartPrefill teaches the speed
// of its prefill or, if its KV came from another worker, of that transfer.
func (p *Pool) EndPrefill(now time.Time, r *Reservation) {
	if r.load != nil && !r.released {
		p.endPrefill(now, r)
		p.walk(now)
	}
}

func (p *Pool) endPrefill(now time.Time, r *Reservation) {
	p.scheduler.EndPrefill(now, r.load)
	if r.decodeLeg != nil && !r.isPrefilled && !r.decodeLeg.isPrefilled {
		p.scheduler.StartPrefill(now, r.decodeLeg.load) // no KV can move before now, even if both legs were sent at once
	}
	r.isPrefilled = true
	r.stopReceiving()
}

// Settle counts so much output against the request's tenant, in place of the prediction and of what Release is told.
// It is for a count that says nothing of the rank's speed. With 0, it does nothing.
func (r *Reservation) Settle(outputTokens int) {
	if outputTokens > 0 {
		r.charge.Settle(outputTokens)
		r.charge = scheduler.Charge{}
	}
}

// StopObserving says that the first token of a booked request will not be seen.
func (r *Reservation) StopObserving() { r.load.StopObserving() }

// Release ends a reservation in any state; later calls do nothing. computed says that the
// engine ran the prompt, and so has cached it. outputTokens is 0 if unknown. It
// returns the prompts that it now predicts on the rank because no event will tell.
func (p *Pool) Release(now time.Time, r *Reservation, computed bool, outputTokens int) (remembered [][]block.Key) {
	if r.released {
		return nil
	}
	r.released = true
	if r.load == nil {
		p.queue.Remove(r)
		p.admission.held = slices.DeleteFunc(p.admission.held, func(other *Reservation) bool { return other == r })
		return nil
	}
	if r.decodeLeg != nil {
		outputTokens = 0 // its one token says nothing of answers
		if computed {
			p.endPrefill(now, r)
		}
	}
	r.stopReceiving()
	p.scheduler.Release(now, r.load, outputTokens)
	r.charge.Settle(outputTokens)
	p.admission.endTurn(now, r, computed)
	defer p.walk(now)
	switch {
	case !computed || r.epoch != r.rank.epoch:
	case r.variant().Guessed || r.rank.Mode() != worker.Exact:
		remembered = p.remember(now, r)
	default:
		if r.HasGuessedKeys() {
			remembered = p.remember(now, r)
		}
		if !p.isMirrored(r) {
			r.graceEnds = now.Add(eventGrace)
			p.awaitingEvents = append(p.awaitingEvents, r)
			return remembered
		}
	}
	p.closePrompts(r)
	return remembered
}

// score leaves the choice in p.scratch, and returns the candidate that would compute the prompt, since that is
// the one to queue for. If there is none, it refuses the reservation and returns nil.
func (p *Pool) score(now time.Time, r *Reservation) *scheduler.Candidate {
	if err := p.choose(now, r.request, &r.entry, &p.scratch); err != nil {
		r.settle(err)
		return nil
	}
	return p.scratch.candidates[p.scratch.best].Prefiller()
}

// scoreOrHold returns nil if it has refused or held the request.
func (p *Pool) scoreOrHold(now time.Time, r *Reservation) *scheduler.Candidate {
	best := p.score(now, r)
	if best != nil && !r.entry.fits && p.admission.hold(now, r) {
		return nil
	}
	return best
}

// book acts on the choice in p.scratch.
func (p *Pool) book(now time.Time, r *Reservation) {
	s := &p.scratch
	r.Decision = s.decision(r.request)
	p.place(now, r, s.ranks[s.best], &s.demand, &s.candidates[s.best])
	if r.Prefill != nil || r.Pull != nil {
		r.rank.receiving = append(r.rank.receiving, r)
	}
	if r.Prefill != nil {
		p.bookPrefillLeg(now, r)
	}
	r.charge = p.queue.Charge(r.request.owner(), &s.demand, cmp.Or(r.PrefillLeg, r).load)
	if e := &r.entry; !e.heldAt.IsZero() {
		r.Held = cmp.Or(e.heldFor, now.Sub(e.heldAt))
	}
	p.admission.startTurn(now, r)
	r.settle(nil)
}

// place puts one leg's load and prompts on a rank.
func (p *Pool) place(now time.Time, r *Reservation, rank *Rank, demand *scheduler.Demand, chosen *scheduler.Candidate) {
	r.rank, r.epoch, r.load = rank, rank.epoch, p.scheduler.Book(now, demand, chosen)
	for i := range r.request.scoredPrompts() {
		r.openPrompts = append(r.openPrompts, p.predictions.AddOpen(rank.column, r.keys(i)))
		r.openHitPoint(i)
	}
	p.noteKeyedTokens(rank)
	if demand.Adapter != "" {
		p.adapterHolders.noteUse(demand.Adapter, rank.Worker)
	}
}

func (p *Pool) walk(now time.Time) {
	if p.queue.Len() > 0 {
		score := func(r *Reservation) *scheduler.Candidate { return p.scoreOrHold(now, r) }
		p.queue.Walk(now, score, func(r *Reservation) { p.book(now, r) })
	}
}

func (p *Pool) remember(now time.Time, r *Reservation) (remembered [][]block.Key) {
	for i := range r.request.scoredPrompts() {
		if keys := r.keys(i); len(keys) > 0 {
			p.Remember(now, r.rank, keys, r.HasGuessedKeys())
			remembered = append(remembered, keys)
		}
	}
	return remembered
}

func (p *Pool) closePrompts(r *Reservation) {
	for i := range r.openPrompts {
		p.predictions.RemoveOpen(&r.openPrompts[i])
	}
	r.closeHitPoints()
	p.noteKeyedTokens(r.rank)
}

func (p *Pool) isMirrored(r *Reservation) bool {
	for i := range r.request.scoredPrompts() {
		if keys := r.eventKeys(i); !r.rank.Worker.removed && p.Held(r.rank, keys) < len(keys) {
			return false
		}
	}
	return true
}

func (r *Reservation) keys(prompt int) []block.Key {
	return r.request.keys(r.prompt(prompt), r.Target.Worker.BlockSize)
}

func (r *Reservation) settle(err error) {
	r.Err = err
	r.settled(r)
}
