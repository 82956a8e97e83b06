package pool

import (
	"math"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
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
	special := len(request.Workers) + len(request.Avoid) + len(request.Exclude) + len(v.adapterHolders[request.Adapter])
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
		!slices.ContainsFunc(s.classes, func(c *class) bool { return c.sample.mostCached(&request.Prompts[0], s.holders.rest, size) > most })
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
		v.scorer.StartSearch(&s.senders.search, now, &s.demand, s.senders.candidates, true)
		if v.listOthers(s.senders, max(within.others, 1), assumed); len(s.senders.ranks) == 0 {
			return false
		}
	}
	v.scorer.StartSearch(&s.search, now, &s.demand, s.candidates, false)
	v.listOthers(s, within.others, assumed)
	return len(s.ranks) > 0
}

func (v view) findHolders(request *Request, limit int, h *holders) {
	keys := request.keys(&request.Prompts[0], v.blockSizes[0])
	h.columns, h.restMirrored = v.mirror.Holders(keys, limit, h.columns[:0])
	h.columns, h.restInFlight = v.predictions.InFlightHolders(keys, limit, h.columns)
	h.columns, h.rest = v.predictions.RememberedHolders(keys, limit, h.columns)
	h.rest = max(h.rest, h.restMirrored, h.restInFlight)
	if request.Session != 0 {
		h.columns, _ = v.predictions.RememberedHolders([]block.Key{request.Session}, math.MaxInt, h.columns)
	}
}

// gather finds the classes that pass the filter with the least drawbacks, and lists the special workers and the holders that do.
func (v view) gather(s *scratch) {
	request := s.filter.request
	s.startList(true)
	v.makeRoomForOverlaps(s)
	if s.round++; s.round == 0 || len(s.seen) < len(v.byColumn) {
		s.seen, s.round = zeroed(s.seen, len(v.byColumn)), 1
	}
	v.listSpecial(request, s)
	s.drawbacks = noWorker
	for _, w := range s.special {
		s.drawbacks = min(s.drawbacks, s.filter.drawbacksOf(w))
	}
	for i := 0; i < len(v.classes) && len(request.Workers) == 0; i++ {
		c, drawbacks := v.classes[i], s.filter.drawbacksOf(&v.classes[i].sample)
		if drawbacks == noWorker || drawbacks > s.drawbacks || c.workers == s.countSpecial(c) {
			continue
		}
		if drawbacks < s.drawbacks {
			s.drawbacks, s.classes, s.totals = drawbacks, s.classes[:0], scheduler.Totals{}
		}
		s.classes = append(s.classes, c)
		s.totals.Add(c.ranks.Totals())
	}
	for _, w := range s.special {
		isCounted := slices.Contains(s.classes, w.class)
		for _, rank := range w.Ranks {
			switch passes := s.passes(rank); {
			case passes:
				s.list(rank)
				if !isCounted {
					s.totals.Add(rank.load.Totals())
				}
			case isCounted:
				s.totals.Subtract(rank.load.Totals())
			}
		}
	}
	for _, column := range s.holders.columns {
		if rank := v.byColumn[column]; rank != nil && slices.Contains(s.classes, rank.Worker.class) && s.passes(rank) {
			s.list(rank)
		}
	}
}

// listSpecial finds the workers that a request can tell from the rest of their class.
func (v view) listSpecial(request *Request, s *scratch) {
	if len(request.Workers) > 0 {
		s.special = v.named(request.Workers, s.special[:0])
		return
	}
	s.special = v.named(request.Exclude, v.named(request.Avoid, s.special[:0]))
	for w := range v.adapterHolders[request.Adapter] {
		if !slices.Contains(request.Avoid, w.Status.ID) && !slices.Contains(request.Exclude, w.Status.ID) {
			s.special = append(s.special, w)
		}
	}
}

func (s *scratch) countSpecial(c *class) (count int) {
	for _, w := range s.special {
		count += flag(1, w.class == c)
	}
	return count
}

// passes judges a rank by its worker as it is now, and is false if the rank has been judged in this round.
func (s *scratch) passes(rank *Rank) bool {
	if s.seen[rank.column] == s.round {
		return false
	}
	s.seen[rank.column] = s.round
	return s.drawbacks != noWorker && s.filter.takesRank(rank) && s.filter.drawbacksOf(rank.Worker) <= s.drawbacks
}

func (s *scratch) hasOneProtocol() bool {
	first := s.anyWorker()
	return !slices.ContainsFunc(s.ranks, func(rank *Rank) bool { return rank.Worker.Status.Transfer != first.Status.Transfer }) &&
		!slices.ContainsFunc(s.classes, func(c *class) bool { return c.transfer != first.Status.Transfer })
}

// anyWorker has the traits of one that passes the filter, or is nil.
func (s *scratch) anyWorker() *Worker {
	switch {
	case len(s.ranks) > 0:
		return s.ranks[0].Worker
	case len(s.classes) > 0:
		return &s.classes[0].sample
	}
	return nil
}

// listOthers adds so many ranks from the classes, and at least one if none is listed.
func (v view) listOthers(s *scratch, count int, assumed terms) {
	request, size := s.filter.request, v.blockSizes[0]
	prompt := &request.Prompts[0]
	for _, c := range s.classes {
		w := &c.sample
		prospect := scheduler.Prospect{CachedTokens: w.mostCached(prompt, s.holders.rest, size), SharedTokens: s.holders.restInFlight * size}
		if s.filter.part == answeringLeg {
			if w.PeerTier && request.MayPull {
				blocks := max(v.deepestAmong(s.holders.columns, request, size).blocks, s.holders.restMirrored)
				prospect.HeldTokens = w.Addressing.Reusable(blocks*size, prompt.Length, size)
			}
			prospect.HasSender, prospect.MustSplit = s.mayHaveSender(request, w)
			prospect.HasSender, prospect.SenderCost = prospect.HasSender && s.hasSenderFor(request, w), assumed.senderCost
		}
		s.search.Add(c.ranks, prospect)
	}
	s.examiner = examiner{view: v, scratch: s, prompt: prompt, keys: request.keys(prompt, size)}
	if len(s.ranks) == 0 {
		count = max(count, 1)
	}
	for _, found := range s.search.Find(count, &s.examiner) {
		s.list(v.byColumn[found.ID])
	}
}

// examiner implements scheduler.Examiner, with columns for ids.
type examiner struct {
	view
	scratch *scratch
	prompt  *Prompt
	keys    []block.Key
	asked   int
}

func (e *examiner) Wants(column int) bool { return e.scratch.passes(e.byColumn[column]) }

func (e *examiner) Narrow(column int, prospect *scheduler.Prospect) {
	// Past this many questions about single ranks, one lookup of all is the cheaper.
	manyQuestions := 16 + len(e.ranks)/64
	s, size := e.scratch, e.blockSizes[0]
	if s.holders.rest == 0 {
		return
	}
	if e.asked++; e.asked < manyQuestions {
		e.lookUpOne(e.keys, column, s)
	} else if e.asked == manyQuestions {
		e.lookUpAll(e.prompt, s)
	}
	inFlight := s.inFlight[column][index.Device]
	// No rank is taken to have more than before, so the engine's rule for a prompt's last block still holds.
	reusable := func(blocks int32) int { return min(int(blocks)*size, prospect.CachedTokens) }
	_, cached, credit := addTiers(max(inFlight, s.remembered[column][index.Device]), &s.mirrored[column], reusable)
	prospect.CachedTokens, prospect.SlowTierTokens, prospect.SharedTokens = cached, float64(cached)-credit, int(inFlight)*size
}
