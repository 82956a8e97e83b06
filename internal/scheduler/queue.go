package scheduler

import (
	"slices"
	"sort"
	"time"
)

const (
	// A rank is open while no more prefill work than this is ahead of a new request.
	openBacklog = 4096
	// A walk offers so many requests of one flow, and twice as many in all.
	walkLength   = 64
	rescoreAfter = 100 * time.Millisecond
)

// Queue holds requests back while their best rank is busy, so that the choice is made as late
// as possible and tenants take turns. T is the caller's handle for a request.
type Queue[T comparable] struct {
	scheduler *Scheduler
	maxLength int
	maxWait   time.Duration
	flows     []*flow[T]
	length    int

	// These are the working memory of a walk.
	turns   []*flow[T]
	touched []*Rank
}

type waiter[T comparable] struct {
	request       T
	arrival, turn time.Time
	work          float64 // predicted, of prefill and decode

	rank     *Rank // its best when last scored
	prefill  float64
	scoredAt time.Time
}

// NewQueue returns an empty queue in front of a scheduler's ranks. With maxLength 0, nothing is held.
func NewQueue[T comparable](s *Scheduler, maxLength int, maxWait time.Duration) *Queue[T] {
	return &Queue[T]{scheduler: s, maxLength: maxLength, maxWait: maxWait}
}

// IsOn reports whether the queue ever holds a request.
func (q *Queue[T]) IsOn() bool { return q.maxLength > 0 && q.scheduler.config.Policy == PolicyCost }

// Len counts the waiting requests.
func (q *Queue[T]) Len() int { return q.length }

// LongestWait is how long the oldest request has waited.
func (q *Queue[T]) LongestWait(now time.Time) (longest time.Duration) {
	for _, f := range q.flows {
		for _, w := range f.waiters {
			longest = max(longest, now.Sub(w.arrival))
		}
	}
	return longest
}

// Admits reports whether a new request may go straight to its best rank.
func (q *Queue[T]) Admits(now time.Time, owner Owner, best *Rank) bool {
	if !q.IsOn() || q.overtakes(now, owner, best) {
		return true
	}
	return q.isOpen(now, owner, best) && !slices.ContainsFunc(q.flows, func(f *flow[T]) bool {
		return slices.ContainsFunc(f.waiters, func(w *waiter[T]) bool { return w.rank == best })
	})
}

// Push adds a request whose least prefill on any rank is leastPrefill. Its wait counts from arrival. If the queue
// is full, it returns the request to shed: the one that Displace chooses, or else this one.
func (q *Queue[T]) Push(arrival time.Time, request T, owner Owner, demand *Demand, leastPrefill float64) (shed T, full bool) {
	if q.length >= q.maxLength {
		shed, full = q.Displace(owner)
		if !full {
			return request, true
		}
	}
	// Among its tenant's requests, it queues as if it had arrived later by its own prefill, so short ones
	// go first. The cap lets the longest prompt reach the front well before its wait runs out.
	handicap := min(timeFor(leastPrefill, q.scheduler.fleet.speed()), q.maxWait/4)
	f := q.flowOf(owner)
	w := &waiter[T]{
		request: request, arrival: arrival, turn: arrival.Add(handicap),
		work: leastPrefill + f.predict(demand).work(),
	}
	at := sort.Search(len(f.waiters), func(i int) bool { return f.waiters[i].turn.After(w.turn) })
	f.waiters = slices.Insert(f.waiters, at, w)
	q.length++
	return shed, full
}

// Remove takes a request out, if it is waiting.
func (q *Queue[T]) Remove(request T) {
	q.removeIf(func(w *waiter[T]) bool { return w.request == request })
}

// Expire takes out the requests that have waited too long, and returns them.
func (q *Queue[T]) Expire(now time.Time) (expired []T) {
	q.removeIf(func(w *waiter[T]) bool {
		late := now.Sub(w.arrival) >= q.maxWait
		if late {
			expired = append(expired, w.request)
		}
		return late
	})
	return expired
}

func (q *Queue[T]) removeIf(leaves func(*waiter[T]) bool) {
	q.length = 0
	for _, f := range q.flows {
		f.waiters = slices.DeleteFunc(f.waiters, leaves)
		q.length += len(f.waiters)
	}
	q.closeIdleFlows()
}

// Walk offers the front of the queue to the ranks, the least served tenant first. score returns a
// request's best candidate, or nil to drop the request. send books it on that candidate.
func (q *Queue[T]) Walk(now time.Time, score func(T) *Candidate, send func(T)) {
	for _, f := range q.flows {
		f.offered, f.tag = 0, f.served
		if len(f.waiters) > 0 {
			q.turns = append(q.turns, f)
		}
	}
	slices.SortStableFunc(q.turns, compareTurns)
	for left := 2 * walkLength; left > 0 && len(q.turns) > 0; left-- {
		f := q.turns[0]
		w := f.waiters[f.offered]
		f.tag += w.work / f.Share()
		if q.offer(now, f, w, score, send) {
			f.offered++
		} else {
			f.waiters = slices.Delete(f.waiters, f.offered, f.offered+1)
			q.length--
		}
		q.turns = slices.Delete(q.turns, 0, 1)
		if f.offered < min(len(f.waiters), walkLength) {
			at, _ := slices.BinarySearchFunc(q.turns, f, compareTurns)
			q.turns = slices.Insert(q.turns, at, f)
		}
	}
	for _, rank := range q.touched {
		rank.held, rank.awaited = 0, false
	}
	clear(q.touched)
	clear(q.turns)
	q.touched, q.turns = q.touched[:0], q.turns[:0]
	q.closeIdleFlows()
}

// offer sends a waiter if its best rank is open. If not, that rank stays closed to those behind it.
func (q *Queue[T]) offer(now time.Time, f *flow[T], w *waiter[T], score func(T) *Candidate, send func(T)) (stays bool) {
	isOpen := func(rank *Rank) bool {
		return q.isOpen(now, f.Owner, rank) && (len(f.waiters) < floodLength || !rank.awaitsOvertaker(now))
	}
	if w.rank == nil || now.Sub(w.scoredAt) >= rescoreAfter || isOpen(w.rank) {
		best := score(w.request)
		if best == nil {
			return false
		}
		if isOpen(best.Rank) {
			send(w.request)
			return false
		}
		w.rank, w.prefill, w.scoredAt = best.Rank, best.Work(), now
	}
	w.rank.held += w.prefill
	w.rank.awaited = true
	q.touched = append(q.touched, w.rank)
	return true
}

// Without tenants there are no turns to keep, so requests may as well wait for a place in the engine's own queue.
func (q *Queue[T]) isOpen(now time.Time, owner Owner, rank *Rank) bool {
	backlog := q.scheduler.fleet.queued(now, rank) * rank.prefill.slowness
	return !rank.awaited && backlog <= openBacklog && (owner.Tenant == "" || !rank.isAtLimit(now))
}
