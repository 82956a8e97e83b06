package pool

import (
	"math"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// These list the ranks of one leg for one round of a search.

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
		c, drawbacks := v.classes[i], s.filter.drawbacksOf(&v.classes[i].representative)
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
	s.special = v.named(request.Exclude.sorted, v.named(request.Avoid.sorted, s.special[:0]))
	for w := range v.adapterHolders[request.Adapter] {
		if !request.Avoid.Has(w.Status.ID) && !request.Exclude.Has(w.Status.ID) {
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
		return &s.classes[0].representative
	}
	return nil
}

// listOthers adds so many ranks from the classes, and at least one if none is listed.
func (v view) listOthers(s *scratch, count int, assumed terms) {
	request, size := s.filter.request, v.blockSizes[0]
	prompt := &request.Prompts[0]
	for _, c := range s.classes {
		w := &c.representative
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
	misses  int
}

func (e *examiner) Wants(column int) bool { return e.scratch.passes(e.byColumn[column]) }

func (e *examiner) Narrow(column int, prospect *scheduler.Prospect) {
	// Once so many ranks have turned out to lack the prefix, few hold it, and one lookup of them all is the cheaper.
	const manyMisses = 12
	s, size := e.scratch, e.blockSizes[0]
	if s.holders.rest == 0 {
		return
	}
	if e.misses < manyMisses {
		e.lookUpOne(e.keys, column, s)
		if int(max(slices.Max(s.mirrored[column][:]), s.inFlight[column][index.Device], s.remembered[column][index.Device])) < s.holders.rest {
			e.misses++
		}
		if e.misses == manyMisses {
			e.lookUpAll(e.prompt, s)
		}
	}
	inFlight, mirrored := s.inFlight[column][index.Device], &s.mirrored[column]
	if *mirrored != noOverlap && !e.byColumn[column].trustsMirror() {
		mirrored = &noOverlap
	}
	// No rank is taken to have more than before, so the engine's rule for a prompt's last block still holds.
	reusable := func(blocks int32) int { return min(int(blocks)*size, prospect.CachedTokens) }
	_, cached, credit := addTiers(max(inFlight, s.remembered[column][index.Device]), mirrored, reusable)
	prospect.CachedTokens, prospect.SlowTierTokens, prospect.SharedTokens = cached, float64(cached)-credit, int(inFlight)*size
}
