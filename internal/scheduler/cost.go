package scheduler

import (
	"math"
	"time"
)

// PrefillWork is the work of computing a prompt past its cached tokens, in tokens
// at the start of a prompt. Later tokens cost more, since they attend to more.
func PrefillWork(promptTokens int, cachedTokens float64) float64 {
	const attentionTokens = 40000
	length := float64(promptTokens)
	return (length - cachedTokens) * (1 + (length+cachedTokens)/attentionTokens)
}

// Candidate is one slot as one request sees it.
type Candidate struct {
	Slot         *Slot
	CachedTokens int
	Prefill      float64 // PrefillWork, summed over a batch
	// SlowTierTokens is what CachedTokens loses in worth by lying in host memory or on disk.
	SlowTierTokens float64
	// ActiveTokens is the request's own tokens and the distinct keyed blocks in flight on the slot, shared ones counted once.
	ActiveTokens int
	// UnkeyedTokens is the part of the request that has no keys, and so is shared with no other.
	UnkeyedTokens int
	NeedsFetch    bool // the worker has yet to load the request's adapter

	Cost Cost // set by Score
	tie  uint64
}

// Cost is the price of a candidate, by cause. Its unit depends on the policy.
type Cost struct {
	Queue   float64 // prefill work ahead of the request
	Prefill float64 // its own prefill, at the price of recomputing
	Decode  float64 // the slowdown that it suffers and causes
	Adapter float64 // bringing in its adapter
}

// Total is what candidates are ranked by.
func (c *Cost) Total() float64 { return c.Queue + c.Prefill + c.Decode + c.Adapter }

// Before reports whether c ranks ahead of other, once both are scored.
func (c *Candidate) Before(other *Candidate) bool {
	mine, theirs := c.Cost.Total(), other.Cost.Total()
	return mine < theirs || (mine == theirs && c.tie < other.tie)
}

// Scorer is the read-only side of a Scheduler.
type Scorer interface {
	// Score sets the cost of each candidate, of which there must be at least one,
	// and returns the index of the one that the policy chooses.
	Score(now time.Time, demand *Demand, candidates []Candidate) int
}

// Score implements Scorer.
func (s *Scheduler) Score(now time.Time, demand *Demand, candidates []Candidate) int {
	price, adapter := recomputePrice(demand, candidates), surveyAdapter(now, demand.Adapter, candidates)
	best := 0
	for i := range candidates {
		c := &candidates[i]
		c.tie = mix(demand.Hash ^ c.Slot.hash)
		switch s.config.Policy {
		case PolicyCost:
			c.Cost = s.cost(now, demand, c, price)
			c.Cost.Adapter = adapter.charge(now, c)
		case PolicyOverlap:
			c.Cost = s.overlapCost(demand, c)
		case PolicyLeastRequests:
			c.Cost = Cost{Decode: float64(c.Slot.sequences())}
		case PolicyRoundRobin:
			c.Cost, c.tie = Cost{Queue: float64(c.Slot.lastBooking)}, c.Slot.hash
		}
		if c.Before(&candidates[best]) {
			best = i
		}
	}
	if s.config.Policy == PolicyOverlap && s.config.Temperature > 0 {
		return s.sample(candidates, best)
	}
	return best
}

// recomputePrice is above 1 because a prefill also stalls everyone who is decoding.
// It falls as more requests share the prefix, which lets a hot one spread.
func recomputePrice(demand *Demand, candidates []Candidate) float64 {
	sequences := 0
	for i := range candidates {
		sequences += candidates[i].Slot.sequences()
	}
	mean := float64(sequences) / float64(len(candidates))
	return 1 + (8+1.5*mean)/float64(max(demand.Sharers, 1))
}

func (s *Scheduler) cost(now time.Time, demand *Demand, c *Candidate, price float64) Cost {
	const (
		// Reading one context token in a decode step, against computing one in prefill.
		sufferedRate = 0.002
		// At the full rate, long prompts would herd on the slots with few sequences, and stall each other there.
		causedRate = sufferedRate / 4
		// A slot that has been doing much prefill will go on so, and stall whoever decodes on it.
		stallRate = 0.4
	)
	slot := c.Slot
	sequences := float64(slot.sequences())
	context := float64(slot.own.Context+slot.peers.Context) + float64(slot.foreign)*s.meanPrompt
	suffered := context * float64(demand.Prompts*demand.Choices)
	caused := sequences * float64(demand.PromptTokens*demand.Choices)
	recentWork, _ := slot.recent(now)
	stalls := recentWork * sequences / (sequences + 4) // an idle slot's past does not count
	return Cost{
		Queue:   s.queued(now, slot),
		Prefill: price * c.Prefill,
		Decode:  s.meanOutput*(sufferedRate*suffered+causedRate*caused) + stallRate*stalls,
	}
}

// overlapCost is Dynamo's rule, in tokens.
func (s *Scheduler) overlapCost(demand *Demand, c *Candidate) Cost {
	slot := c.Slot
	return Cost{
		Queue:   s.config.OverlapWeight * float64(slot.own.PrefillTokens+slot.peers.PrefillTokens),
		Prefill: s.config.OverlapWeight * (float64(demand.PromptTokens-c.CachedTokens) + c.SlowTierTokens),
		Decode:  float64(c.ActiveTokens + slot.unkeyedTokens + slot.peers.Context),
	}
}

// sample draws from the softmax of the costs, scaled to their range. Its noise is a
// hash of the count of bookings, so a query shows the next route and does not move it.
func (s *Scheduler) sample(candidates []Candidate, best int) int {
	lowest, highest := candidates[best].Cost.Total(), 0.0
	for i := range candidates {
		highest = max(highest, candidates[i].Cost.Total())
	}
	scale := max(highest-lowest, 1) * s.config.Temperature
	top := math.Inf(-1)
	for i := range candidates {
		uniform := (float64(mix(candidates[i].tie+s.bookings)>>11) + 0.5) / (1 << 53)
		if score := (lowest-candidates[i].Cost.Total())/scale - math.Log(-math.Log(uniform)); score > top {
			top, best = score, i
		}
	}
	return best
}

// mix is the finalizer of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}
