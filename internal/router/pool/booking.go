package pool

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A response can outrun its events. Its prompt counts as in flight for at most
// this much longer, so that a quick next turn still finds it.
const eventGrace = 500 * time.Millisecond

// A Booking is one attempt to place a request: queued, then booked or refused, then released.
type Booking struct {
	Decision       // set once booked
	Err      error // set once refused

	request     *Request
	settled     func(*Booking)
	rank        *Rank
	epoch       uint64
	reservation *scheduler.Reservation
	flights     []index.Flight
	landsAt     time.Time
	released    bool
}

// Submit chooses a rank and books the request there in one step, now or when its
// turn in the queue comes. It calls settled once, from within this or a later call
// on the pool, unless the booking is released first. settled must not call the pool.
func (p *Pool) Submit(now time.Time, request *Request, settled func(*Booking)) *Booking {
	b := &Booking{request: request, settled: settled}
	best := p.score(now, b)
	switch {
	case best == nil:
	case request.SkipQueue || p.queue.Admits(now, best.Slot):
		p.book(now, b)
	default:
		leastPrefill := best.Prefill
		for i := range p.scratch.candidates {
			leastPrefill = min(leastPrefill, p.scratch.candidates[i].Prefill)
		}
		if shed, full := p.queue.Push(now, b, request.Priority, leastPrefill); full {
			shed.settle(errQueueFull(p.config.QueueLength))
		}
		p.walk(now)
	}
	return b
}

// Chosen returns the rank that the request is booked on, or nil.
func (b *Booking) Chosen() *Rank { return b.rank }

// Keys returns the first prompt's keys in the chosen worker's block size. The caller must not change them.
func (b *Booking) Keys() []block.Key { return b.keys(0) }

// EndPrefill notes that a booked request has produced its first token.
func (p *Pool) EndPrefill(now time.Time, b *Booking) {
	if b.reservation != nil && !b.released {
		p.scheduler.EndPrefill(now, b.reservation)
		p.walk(now)
	}
}

// Release ends a booking in any state; later calls do nothing. computed says that the
// engine ran the prompt, and so has cached it. outputTokens is 0 if unknown. It
// returns the prompts that it now predicts on the rank because no event will tell.
func (p *Pool) Release(now time.Time, b *Booking, computed bool, outputTokens int) (remembered [][]block.Key) {
	if b.released {
		return nil
	}
	b.released = true
	if b.reservation == nil {
		p.queue.Remove(b)
		return nil
	}
	p.scheduler.Release(b.reservation, outputTokens)
	defer p.walk(now)
	switch {
	case !computed || b.epoch != b.rank.epoch:
	case b.request.Guessed || b.rank.Mode() != worker.Exact:
		remembered = p.remember(now, b)
	case !p.isMirrored(b):
		b.landsAt = now.Add(eventGrace)
		p.landing = append(p.landing, b)
		return nil
	}
	p.land(b)
	return remembered
}

// score leaves the choice in p.scratch. If there is none, it refuses the booking and returns nil.
func (p *Pool) score(now time.Time, b *Booking) *scheduler.Candidate {
	if err := p.view().choose(now, b.request, &p.scratch); err != nil {
		b.settle(err)
		return nil
	}
	return &p.scratch.candidates[p.scratch.best]
}

// book acts on the choice in p.scratch.
func (p *Pool) book(now time.Time, b *Booking) {
	s := &p.scratch
	b.Decision, b.rank = s.decision(b.request), s.ranks[s.best]
	b.epoch = b.rank.epoch
	b.reservation = p.scheduler.Book(now, &s.demand, &s.candidates[s.best])
	for i := range b.request.scoredPrompts() {
		b.flights = append(b.flights, p.predictions.Depart(b.rank.column, b.keys(i)))
	}
	b.settle(nil)
}

func (p *Pool) walk(now time.Time) {
	if p.queue.Len() > 0 {
		p.queue.Walk(now, func(b *Booking) *scheduler.Candidate { return p.score(now, b) }, func(b *Booking) { p.book(now, b) })
	}
}

func (p *Pool) remember(now time.Time, b *Booking) (remembered [][]block.Key) {
	for i := range b.request.scoredPrompts() {
		if keys := b.keys(i); len(keys) > 0 {
			p.Remember(now, b.rank, keys, b.request.Guessed)
			remembered = append(remembered, keys)
		}
	}
	return remembered
}

func (p *Pool) land(b *Booking) {
	for i := range b.flights {
		p.predictions.Land(&b.flights[i])
	}
}

func (p *Pool) isMirrored(b *Booking) bool {
	for i := range b.request.scoredPrompts() {
		if keys := b.keys(i); !b.rank.Worker.removed && p.Held(b.rank, keys) < len(keys) {
			return false
		}
	}
	return true
}

func (b *Booking) keys(prompt int) []block.Key {
	return b.request.keys(&b.request.Prompts[prompt], b.Target.Worker.BlockSize)
}

func (b *Booking) settle(err error) {
	b.Err = err
	b.settled(b)
}
