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
	mirror         index.Reader
	predictions    index.PredictionReader
	scorer         scheduler.Scorer
	workers        []*Worker
	columns        int
	prefillWorkers int
}

func (p *Pool) view() view {
	return view{p.tree, p.predictions, p.scheduler, p.workers, p.columns, p.prefillWorkers}
}

// scratch is the working memory of one choice. ranks, the two counts of tokens and candidates run in parallel.
type scratch struct {
	mirrored, inFlight, remembered []index.Overlap

	ranks          []*Rank
	mirroredTokens []int
	forkedTokens   []int
	candidates     []scheduler.Candidate
	order          []int
	demand         scheduler.Demand
	best           int
	mayPull        bool // some of the ranks can, and the request allows it
	drawbacks      int  // that all of the ranks have

	offers  []offer  // for each candidate, or empty if none has any
	senders *scratch // the ranks for a prefill leg; nil until some request has needed them
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// Query returns where a request would go now, and changes nothing.
func (p *Pool) Query(now time.Time, request *Request) (Decision, error) {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	if err := p.view().choose(now, request, s); err != nil {
		return Decision{}, err
	}
	if p.admission.survey.areAgents {
		p.admission.admit(now, request, new(p.admission.entryOf(now, request)), s)
	}
	return s.decision(request), nil
}

// Held counts the leading keys that events place on a rank, in any tier.
func (p *Pool) Held(rank *Rank, keys []block.Key) int {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	s.mirrored = zeroed(s.mirrored, p.columns)
	p.tree.Lookup(keys, s.mirrored)
	return int(slices.Max(s.mirrored[rank.column][:]))
}

func (v view) choose(now time.Time, request *Request, s *scratch) error {
	if err := v.listSenders(request, s); err != nil {
		return err
	}
	if err := v.shortlist(request, answeringLeg, s); err != nil {
		return err
	}
	v.priceAll(request, s)
	if s.hasSenders() {
		v.offerSenders(now, request, s)
	}
	v.favouringSession(request, s, func() { s.best = v.scorer.Score(now, &s.demand, s.candidates) })
	return nil
}

// priceAll sets the demand, and what each candidate would have to compute.
func (v view) priceAll(request *Request, s *scratch) {
	s.demand = scheduler.Demand{
		Prompts: len(request.Prompts), Choices: max(request.Choices, 1), MaxTokens: request.MaxTokens,
		Adapter: request.Adapter, Hash: request.Hash, PrefillEnd: request.PrefillEnd,
	}
	var unscoredTokens int
	var unscoredWork float64
	for i := range request.Prompts {
		prompt := &request.Prompts[i]
		s.demand.PromptTokens += prompt.Length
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
	for i, rank := range s.ranks {
		c := &s.candidates[i]
		c.Prefill += unscoredWork
		c.UnkeyedTokens += unscoredTokens
		c.ActiveTokens += unscoredTokens + v.predictions.BlocksInFlight(rank.column)*rank.Worker.Status.BlockSize
	}
}

// price adds one prompt's cached tokens and prefill to every candidate of a variant.
func (v view) price(request *Request, variant, promptIndex int, s *scratch) {
	tokens := request.variant(variant)
	prompt := &tokens.Prompts[promptIndex]
	s.mirrored, s.inFlight, s.remembered = zeroed(s.mirrored, v.columns), zeroed(s.inFlight, v.columns), zeroed(s.remembered, v.columns)
	// A rank has keys of its own block size only, so the lookups fill different columns.
	for _, keys := range prompt.Keys {
		v.mirror.Lookup(keys, s.mirrored)
		v.predictions.InFlight(keys, s.inFlight)
		v.predictions.Remembered(keys, s.remembered)
	}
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
			forked = rank.cutToHitPoints(w.reusableKeys(request.keys(prompt, size), prompt.Length), &s.mirrored[rank.column], &reusedInFlight)
		}
		held := max(reusedInFlight, predicted)
		cached := reusable(held)
		credit := float64(cached)
		if overlap := &s.mirrored[rank.column]; rank.trustsMirror() {
			for tier, blocks := range overlap {
				if blocks > held {
					more := reusable(blocks) - cached
					held, cached, credit = blocks, cached+more, credit+tierCredit[tier]*float64(more)
				}
			}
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
	if keys := request.keys(prompt, deepestSize); deepestBlocks > 0 && deepestBlocks <= len(keys) {
		s.demand.Sharers = max(s.demand.Sharers, v.predictions.Sharers(keys[:deepestBlocks]))
	}
}

func zeroed[T any](s []T, length int) []T {
	s = slices.Grow(s[:0], length)[:length]
	clear(s)
	return s
}
