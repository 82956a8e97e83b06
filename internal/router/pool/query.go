package pool

import (
	"slices"
	"sync"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// What a block is worth in each tier, against one on the device.
var tierCredit = [index.Tiers]float64{1, 0.75, 0.25}

// view is a pool through read-only types. All choosing happens here, so that a
// query cannot write and a route cannot choose differently.
type view struct {
	mirror      index.Reader
	predictions index.PredictionReader
	scorer      *scheduler.Scorer
	samples     bool
	*roster
}

func (p *Pool) view() view {
	return view{p.tree, p.predictions, p.scheduler.Scorer(), p.config.Scheduler.Samples(), &p.roster}
}

// scratch is the working memory of one choice. ranks, the two counts of tokens and candidates run in parallel.
type scratch struct {
	mirrored, inFlight, remembered []index.Overlap

	ranks          []*Rank
	mirroredTokens []int
	forkedTokens   []int
	candidates     []scheduler.Candidate
	order          []int
	sessionColumns []int
	demand         scheduler.Demand
	best           int
	mayPull        bool // some of the ranks can, and the request allows it
	drawbacks      int  // that all of the ranks have
	deepestBlocks  int  // that any of them has of the last prompt to be priced
	filter         filter

	isPartial bool // a search has listed the ranks
	partial
	holders holders

	offers  []offer  // for each candidate, or empty if none has any
	leg     Request  // what the senders are listed for
	senders *scratch // the ranks for a prefill leg; nil until some request has needed them
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// Query returns where a request would go now, and changes nothing.
func (p *Pool) Query(now time.Time, request *Request) (Decision, error) {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	var e entry
	if p.admission.survey.areAgents {
		e = p.admission.entryOf(now, request)
	}
	if err := p.choose(now, request, &e, s); err != nil {
		return Decision{}, err
	}
	return s.decision(request), nil
}

// Held counts the leading keys that events place on a rank, in any tier.
func (p *Pool) Held(rank *Rank, keys []block.Key) int {
	overlap := p.tree.OverlapOf(rank.column, keys)
	return int(slices.Max(overlap[:]))
}

// choose leaves the choice in s, and changes nothing in the pool.
func (p *Pool) choose(now time.Time, request *Request, e *entry, s *scratch) error {
	v, admit := p.view(), func() bool { return p.admission.admit(now, request, e, s) }
	// A held turn may overflow, which goes by a rank's place among all.
	if e.heldAt.IsZero() && v.search(now, request, s, admit) {
		return nil
	}
	err := v.scan(now, request, s)
	if err == nil {
		admit()
	}
	return err
}

// scan scores every rank that passes the filter.
func (v view) scan(now time.Time, request *Request, s *scratch) error {
	if v.prepareSenders(request, s) {
		if err := v.shortlist(s.senders); err != nil && request.pinsSender() {
			return err
		}
	}
	s.filter = v.filterFor(request, answeringLeg, s)
	if err := v.shortlist(s); err != nil {
		return err
	}
	v.score(now, request, s)
	return nil
}

// score chooses among the ranks that are listed.
func (v view) score(now time.Time, request *Request, s *scratch) {
	v.priceAll(request, s)
	if s.hasSenders() {
		v.offerSenders(now, request, s)
	}
	v.favouringSession(request, s, func() { s.best = v.scorer.Score(now, &s.demand, s.candidates) })
}

func (s *scratch) setDemand(request *Request) {
	s.demand = scheduler.Demand{
		Prompts: len(request.Prompts), Choices: max(request.Choices, 1), MaxTokens: request.MaxTokens,
		Adapter: request.Adapter, Hash: request.Hash, PrefillEnd: request.PrefillEnd,
	}
	for i := range request.Prompts {
		s.demand.PromptTokens += request.Prompts[i].Length
	}
	if s.isPartial {
		s.demand.AllCandidates = &s.totals
	}
}

// priceAll sets the demand, and what each candidate would have to compute.
func (v view) priceAll(request *Request, s *scratch) {
	s.setDemand(request)
	s.mirroredTokens, s.forkedTokens = zeroed(s.mirroredTokens, len(s.ranks)), zeroed(s.forkedTokens, len(s.ranks))
	var unscoredTokens int
	var unscoredWork float64
	for i := range request.Prompts {
		prompt := &request.Prompts[i]
		if i < MaxScoredPrompts {
			for variant := -1; variant < len(request.Variants); variant++ {
				v.price(request, variant, i, s)
				if s.mayPull && len(request.Prompts) == 1 {
					v.offerPulls(request, variant, s)
				}
			}
		} else {
			unscoredTokens += prompt.Length
			unscoredWork += scheduler.PrefillWork(prompt.Length, 0)
		}
	}
	for i := range s.candidates {
		c := &s.candidates[i]
		c.Prefill += unscoredWork
		c.UnkeyedTokens += unscoredTokens
		c.ActiveTokens += unscoredTokens + c.Rank.KeyedTokens()
	}
}

// price adds one prompt's cached tokens and prefill to every candidate of a variant.
func (v view) price(request *Request, variant, promptIndex int, s *scratch) {
	tokens := request.variant(variant)
	prompt := &tokens.Prompts[promptIndex]
	v.lookUp(request, prompt, s)
	deepestBlocks, deepestSize := 0, 0
	for i, rank := range s.ranks {
		w, c := rank.Worker, &s.candidates[i]
		if request.VariantOf(w.Status.ID) != variant {
			continue
		}
		size := w.Status.BlockSize
		reusable := func(blocks int32) int {
			if blocks == 0 {
				return 0
			}
			return w.Addressing.Reusable(int(blocks)*size, prompt.Length, size)
		}
		inFlight := s.inFlight[rank.column][index.Device]
		predicted := s.predictedBlocks(request, prompt, tokens.Guessed, rank)
		reusedInFlight, forked := inFlight, int32(0)
		if inFlight > 0 && len(rank.receiving) > 0 && rank.awaits(request.keys(prompt, size), int(inFlight)) {
			reusedInFlight = 0
		}
		if rank.Follower.Windowed() {
			forked = rank.cutToHitPoints(w.reusableKeys(request.keys(prompt, size), prompt.Length), &s.mirrored[rank.column], &reusedInFlight, predicted)
		}
		overlap := &s.mirrored[rank.column]
		if !rank.trustsMirror() {
			overlap = &noOverlap
		}
		held, cached, credit := addTiers(max(reusedInFlight, predicted), overlap, reusable)
		if *overlap != noOverlap {
			s.mirroredTokens[i] += reusable(overlap[index.Device])
			if int(max(overlap[index.Host], overlap[index.Disk]))*size == prompt.Length && w.Addressing.ReloadsLastBlock() {
				cached = prompt.Length
			}
		}
		if forked > 0 {
			tokens := min(int(forked)*size, prompt.Length-cached)
			credit += forkCredit * float64(tokens)
			s.forkedTokens[i] += tokens
		}
		c.CachedTokens += cached
		c.Prefill += scheduler.PrefillWork(prompt.Length, credit)
		c.SlowTierTokens += float64(cached) - credit
		c.ActiveTokens += prompt.Length - int(inFlight)*size
		c.UnkeyedTokens += prompt.Length - len(request.keys(prompt, size))*size
		if int(held)*size > deepestBlocks*deepestSize {
			deepestBlocks, deepestSize = int(held), size
		}
	}
	s.deepestBlocks = deepestBlocks
	if keys := request.keys(prompt, deepestSize); deepestBlocks > 0 && deepestBlocks <= len(keys) {
		s.demand.Sharers = max(s.demand.Sharers, v.predictions.Sharers(keys[:deepestBlocks]))
	}
}

var noOverlap index.Overlap

// addTiers adds what each tier holds past so many blocks on the device. credit is what the cached tokens are worth.
func addTiers(held int32, overlap *index.Overlap, reusable func(blocks int32) int) (_ int32, cached int, credit float64) {
	if held > 0 {
		cached = reusable(held)
		credit = float64(cached)
	}
	for tier, blocks := range overlap {
		if blocks > held {
			more := reusable(blocks) - cached
			held, cached, credit = blocks, cached+more, credit+tierCredit[tier]*float64(more)
		}
	}
	return held, cached, credit
}

func (v view) makeRoomForOverlaps(s *scratch) {
	columns := len(v.byColumn)
	s.mirrored, s.inFlight, s.remembered = resized(s.mirrored, columns), resized(s.inFlight, columns), resized(s.remembered, columns)
}

// lookUp sets the overlaps of at least the listed ranks.
func (v view) lookUp(request *Request, prompt *Prompt, s *scratch) {
	if !s.isPartial {
		v.lookUpAll(prompt, s)
		return
	}
	for _, rank := range s.ranks {
		v.lookUpOne(request.keys(prompt, v.blockSizes[0]), rank.column, s)
	}
}

func (v view) lookUpOne(keys []block.Key, column int, s *scratch) {
	s.mirrored[column] = v.mirror.OverlapOf(column, keys)
	s.inFlight[column], s.remembered[column] = v.predictions.OverlapsOf(column, keys)
}

func (v view) lookUpAll(prompt *Prompt, s *scratch) {
	v.makeRoomForOverlaps(s)
	clear(s.mirrored)
	clear(s.inFlight)
	clear(s.remembered)
	// A rank has keys of its own block size only, so the lookups fill different columns.
	for _, keys := range prompt.Keys {
		v.mirror.Lookup(keys, s.mirrored)
		v.predictions.InFlight(keys, s.inFlight)
		v.predictions.Remembered(keys, s.remembered)
	}
}

func resized[T any](s []T, length int) []T { return slices.Grow(s[:0], length)[:length] }

func zeroed[T any](s []T, length int) []T {
	s = resized(s, length)
	clear(s)
	return s
}
