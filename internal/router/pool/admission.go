package pool

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// Once agents' runs outgrow the caches, each is evicted just before it returns, and nothing hits. So a turn
// whose run is not cached needs a rank with room for it. This file says where there is room; hold.go has the waiting.

const (
	// Runs are admitted up to this share of a cache, since they grow. When they fill it, the shortest leave.
	admittedShare = 0.9

	surveyInterval = 250 * time.Millisecond
	unlimited      = 1 << 30 // tokens
)

// admission follows a pool's runs, and holds the turns that have no room.
type admission struct {
	pool   *Pool
	runs   runs
	held   []*Reservation
	survey survey
}

// A survey is what the live runs of all replicas came to, at most surveyInterval ago.
type survey struct {
	at        time.Time
	areAgents bool // if not, the rest is empty and nothing is held
	capacity  int  // tokens, of all ranks
	holdings  []holding
	// While some ranks take the overflow, the others are kept for runs of at least this length, which cost the most to compute again.
	shortestKept int
}

// A holding is the live tokens of one tenant's runs at one priority.
type holding struct {
	scheduler.Owner
	tokens int
}

// An entry is where a request stands with admission.
type entry struct {
	isTurn   bool // it is long enough to be part of a run
	previous *run // nil in a run's first turn
	pause    time.Duration
	heldAt   time.Time     // zero unless it is or was held
	heldFor  time.Duration // once it has gone on to the queue
	isLetIn  bool          // it is not to be held again

	// As last scored.
	needs int // tokens of room
	fits  bool
}

func (a *admission) entryOf(now time.Time, request *Request) entry {
	if len(request.Prompts) != 1 || request.Prompts[0].Length < minRunTokens || !a.pool.queue.IsOn() {
		return entry{}
	}
	e := entry{isTurn: true, previous: a.runs.previousOf(request), isLetIn: request.SkipQueue || request.Pinned}
	if e.previous != nil && e.previous.State == TurnAnswered {
		e.pause = now.Sub(e.previous.since)
	}
	return e
}

// cacheTokens counts a host tier as far as it has filled, since engines do not give its size.
func (r *Rank) cacheTokens() int {
	status := &r.Worker.Status
	if status.CacheBlocks == 0 {
		return unlimited
	}
	return max(status.CacheBlocks, r.Follower.HostBlocks()) * status.BlockSize
}

func (r *Rank) capacity() int { return int(admittedShare * float64(r.cacheTokens())) }

func (r *Rank) takesOverflow(now time.Time) bool { return now.Before(r.overflowUntil) }

// room is the most tokens that a run can add to a rank. An empty one takes any run, or a very long one could go nowhere.
func (r *Rank) room(now time.Time) int {
	switch {
	case r.liveTokens <= 0:
		return unlimited
	case r.takesOverflow(now):
		return min(r.capacity()-r.liveTokens, 0)
	}
	return r.capacity() - r.liveTokens
}

// admit changes the choice in s to the cheapest rank that has the request's run or has room for it,
// and notes in e whether the request may go. It reports false if there is no such rank. It changes nothing in the pool.
func (a *admission) admit(now time.Time, request *Request, e *entry, s *scratch) bool {
	e.fits = true
	if !e.isTurn || !a.survey.areAgents {
		return true
	}
	tokens, previous := s.demand.PromptTokens, e.previous
	mustGo := request.SkipQueue || request.Pinned || a.survey.owes(request.owner(), tokens)
	isShort := !mustGo && tokens < a.survey.shortestKept
	mayStay := previous != nil && (mustGo || (e.heldAt.IsZero() && !previous.isCrowdedOut(now)))
	cheapest, roomiest := -1, 0
	e.needs = tokens
	for i, rank := range s.ranks {
		c := &s.candidates[i]
		need := e.needOn(rank, tokens, c.CachedTokens)
		e.needs = min(e.needs, need)
		if rank.room(now) > s.ranks[roomiest].room(now) {
			roomiest = i
		}
		isHome := mayStay && 2*c.CachedTokens > previous.Tokens+previous.Shared // it has over half of what is the run's own
		if (isShort && !rank.takesOverflow(now)) || (!isHome && need > rank.room(now)) {
			continue
		}
		if cheapest < 0 || c.Before(&s.candidates[cheapest]) {
			cheapest = i
		}
	}
	switch {
	case cheapest >= 0:
		s.best = cheapest
	case mustGo:
		s.best = roomiest
	default:
		e.fits = false
	}
	return cheapest >= 0
}

// needOn is the room that a turn would take on a rank. A prefix that it shares with other runs is there already.
func (e *entry) needOn(rank *Rank, tokens, cached int) int {
	switch previous := e.previous; {
	case previous == nil:
		return tokens - cached
	case previous.rank == rank && previous.isLive:
		return tokens - previous.Tokens
	default:
		return tokens - min(previous.Shared, cached)
	}
}

// isCrowdedOut reports whether a run is among the shortest, which must leave a rank whose runs have outgrown it.
func (r *run) isCrowdedOut(now time.Time) bool {
	excess := r.rank.liveTokens - r.rank.cacheTokens()
	for _, other := range r.rank.runs {
		if other.isLive && other.Tokens < r.Tokens {
			excess -= other.ownTokens()
		}
	}
	return excess > 0 && !r.rank.takesOverflow(now)
}

// owes reports whether an owner would be well within its share of the caches with so
// many more tokens, or has no run at all. It is then never held, and others' runs give way.
func (s *survey) owes(owner scheduler.Owner, tokens int) bool {
	const wellWithin = 0.5
	capacity, weights, held := s.capacity, owner.Share(), 0
	for _, h := range s.holdings {
		switch {
		case h.Priority > owner.Priority:
			capacity -= h.tokens
		case h.Priority < owner.Priority:
		case h.Tenant == owner.Tenant:
			held = h.tokens
		default:
			weights += h.Share()
		}
	}
	return float64(held+tokens) <= wellWithin*float64(capacity)*owner.Share()/weights || (held == 0 && tokens < capacity)
}

// holdingOf returns the index of an owner's holding, or -1.
func (s *survey) holdingOf(owner scheduler.Owner) int {
	return slices.IndexFunc(s.holdings, func(h holding) bool { return h.Tenant == owner.Tenant && h.Priority == owner.Priority })
}

// surveyRuns counts every rank's live tokens again, so that they cannot drift.
func (a *admission) surveyRuns(now time.Time) {
	if now.Sub(a.survey.at) < surveyInterval {
		return
	}
	a.runs.expire(now)
	a.survey = survey{at: now, areAgents: a.runs.areAgents(a.survey.areAgents), holdings: a.survey.holdings[:0]}
	all := slices.Clone(a.runs.awaitingRoom(now))
	kept, overflows := 0, false // the cache tokens of the ranks that take no overflow, and whether any does
	for _, w := range a.pool.workers {
		for _, rank := range w.Ranks {
			rank.runs = slices.DeleteFunc(rank.runs, func(r *run) bool {
				r.isLive = r.isLive && !a.runs.hasLapsed(now, r)
				return !r.isLive
			})
			rank.liveTokens = 0
			if !a.survey.areAgents || w.Health == Down || w.Draining || w.onlyPrefills() {
				continue
			}
			a.survey.count(rank)
			all = append(all, rank.runs...)
			if rank.takesOverflow(now) {
				overflows = true
			} else {
				kept += rank.cacheTokens()
			}
		}
	}
	if overflows {
		a.survey.shortestKept = shortestThatFits(all, kept)
	}
}

func (s *survey) count(rank *Rank) {
	var roots []block.Key
	s.capacity += rank.capacity()
	for _, r := range rank.runs {
		tokens := r.ownTokens()
		if !slices.Contains(roots, r.Root) {
			tokens, roots = r.Tokens, append(roots, r.Root)
		}
		at := s.holdingOf(r.Owner)
		if at < 0 {
			at, s.holdings = len(s.holdings), append(s.holdings, holding{Owner: r.Owner})
		}
		rank.liveTokens, s.holdings[at].tokens = rank.liveTokens+tokens, s.holdings[at].tokens+tokens
	}
}

// shortestThatFits fills so many tokens with the longest runs, and returns the length at which they are full. It is 0 if all fit.
func shortestThatFits(runs []*run, tokens int) int {
	slices.SortFunc(runs, func(a, b *run) int { return b.Tokens - a.Tokens })
	for _, r := range runs {
		tokens -= r.ownTokens()
		if tokens < 0 {
			return r.Tokens
		}
	}
	return 0
}
