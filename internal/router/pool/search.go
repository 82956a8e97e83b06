package pool

import (
	"math"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// A search makes a scan's choice in a large fleet, and scores only a few ranks: those that hold the most of the prompt,
// those that the request names or that have its adapter, and those of the rest whose cost could be the lowest.
// It stops when none that it left out could rank among the best. If that takes too many, the fleet is scanned after all.

// A reach is how far one round of a search goes.
type reach struct {
	holders int // a prefix with more is taken to be held by any rank, until the rank is asked
	others  int // ranks to score
}

const fewHolders = 64

// partial is what a scratch needs to stand for ranks that it does not list.
type partial struct {
	classes  []*class
	totals   scheduler.Totals // of all ranks that pass the filter
	search   scheduler.Search
	examiner examiner
	special  []*Worker // these are judged one by one

	seen  []uint32 // by column: the round in which the rank was judged
	round uint32
}

// holders is who has how much of a request's prompt.
type holders struct {
	columns []int // may repeat
	// No other rank has more blocks than these: in all, by its events, and in flight.
	rest, restMirrored, restInFlight int
}

// The terms are what prices depend on and only scoring reveals. Each round assumes those of the round before.
type terms struct {
	sharers    int
	senderCost float64
}

// canSearch is false where the cost or fitness of a rank depends on more than its class and one prompt's overlap.
func (v view) canSearch(request *Request) bool {
	if len(v.classes) == 0 || v.samples || len(v.blockSizes) > 1 || len(request.Variants) > 0 {
		return false
	}
	isNamed := len(request.Workers) > 0
	special := len(request.Workers) + request.Avoid.len() + request.Exclude.len() + len(v.adapterHolders[request.Adapter])
	return special <= len(v.workers)/4 && (request.PrefillRank == nil || request.pinsSender()) &&
		(isNamed || (len(request.Prompts) == 1 && request.Rank == nil)) &&
		(request.Prompts[0].Stored == 0 || (isNamed && !request.maySplit()))
}

// search reports whether it has left the choice in s. admit may change a choice, and reports whether it has found one that it likes.
func (v view) search(now time.Time, request *Request, s *scratch, admit func() bool) bool {
	if !v.canSearch(request) {
		return false
	}
	// The first round is only to learn the terms.
	assumed, wanted := terms{}, max(request.Candidates, 1)
	for next := (reach{holders: fewHolders}); next.others <= len(v.ranks)/6; {
		if !v.listWithin(now, request, s, next, assumed) {
			return false
		}
		v.score(now, request, s)
		found := s.terms()
		isSettled := s.isSettled(request, wanted) && (!s.hasSenders() || s.senders.isSettled(request, wanted))
		if isSettled && (found == assumed || s.leavesNoneOut()) && admit() && s.search.IsBehind(&s.candidates[s.best]) {
			return true
		}
		if assumed = found; next.others == 0 {
			next.others = wanted + 2
		} else {
			next = reach{8 * next.holders, 4 * next.others}
		}
	}
	return false
}

func (s *scratch) terms() terms {
	t := terms{sharers: max(s.demand.Sharers, 1)}
	if s.hasSenders() {
		t.senderCost = math.Inf(1)
		for i := range s.senders.candidates {
			t.senderCost = min(t.senderCost, s.senders.candidates[i].Cost.Total())
		}
	}
	return t
}

func (s *scratch) leavesNoneOut() bool {
	return s.search.IsOver() && (!s.hasSenders() || s.senders.search.IsOver())
}

// isSettled reports whether the scored ranks include so many of the best, and one that has the most of the prompt.
func (s *scratch) isSettled(request *Request, wanted int) bool {
	if s.search.IsOver() {
		return true
	}
	most := 0
	for i := range s.candidates {
		if s.search.IsBehind(&s.candidates[i]) {
			wanted--
		}
		most = max(most, s.candidates[i].CachedTokens)
	}
	size := s.ranks[0].Worker.Status.BlockSize
	return wanted <= 0 && s.deepestBlocks >= s.holders.rest &&
		!slices.ContainsFunc(s.classes, func(c *class) bool {
			return c.representative.mostCached(&request.Prompts[0], s.holders.rest, size) > most
		})
}

// mostCached is the most tokens that a worker can reuse of so many blocks, whichever tiers have them.
func (w *Worker) mostCached(prompt *Prompt, blocks, size int) int {
	if blocks*size == prompt.Length && w.Addressing.ReloadsLastBlock() {
		return prompt.Length
	}
	return w.Addressing.Reusable(blocks*size, prompt.Length, size)
}

// listWithin lists the ranks of both legs for one round. It reports false if only a scan can tell what to do.
func (v view) listWithin(now time.Time, request *Request, s *scratch, within reach, assumed terms) bool {
	v.findHolders(request, within.holders, &s.holders)
	if v.prepareSenders(request, s) {
		s.senders.holders = s.holders
		if v.gather(s.senders); (!s.hasSenders() && request.pinsSender()) || !s.senders.hasOneProtocol() {
			return false
		}
	}
	s.filter = v.filterFor(request, answeringLeg, s)
	if v.gather(s); s.totals.Ranks == 0 {
		return false
	}
	s.setDemand(request)
	s.demand.Sharers = assumed.sharers
	if s.hasSenders() {
		s.demand.Senders, s.demand.AllSenders = s.senders.totals.Ranks, &s.senders.totals
		s.senders.search.Start(v.scorer, now, &s.demand, s.senders.candidates, true)
		if v.listOthers(s.senders, max(within.others, 1), assumed); len(s.senders.ranks) == 0 {
			return false
		}
	}
	s.search.Start(v.scorer, now, &s.demand, s.candidates, false)
	v.listOthers(s, within.others, assumed)
	return len(s.ranks) > 0
}
