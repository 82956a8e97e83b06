package scheduler

import (
	"math"
	"time"
)

// Demand is what a request asks of whichever worker gets it.
type Demand struct {
	PromptTokens int // summed over a batch
	Prompts      int // at least 1
	Choices      int // sequences for each prompt; at least 1
	MaxTokens    int // of each sequence; 0 if unknown
	// Sharers counts the requests in flight that contain the deepest block that any worker matches.
	Sharers    int
	Senders    int    // ranks that could run its prefill leg
	Adapter    string // its engine-side name; empty for the base model
	Hash       uint64 // of the prompt; breaks ties
	PrefillEnd PrefillEnd

	// Where a Search has left ranks out, these are the totals with them. Otherwise they are nil.
	AllCandidates, AllSenders *Totals
}

// Candidate is one rank as one request sees it.
type Candidate struct {
	Rank         *Rank
	CachedTokens int
	Prefill      float64 // PrefillWork, summed over a batch
	// SlowTierTokens is what CachedTokens loses in worth by lying in host memory or on disk.
	SlowTierTokens float64
	// ActiveTokens is the request's own tokens and the distinct keyed blocks in flight on the rank, shared ones counted once.
	ActiveTokens int
	// UnkeyedTokens is the part of the request that has no keys, and so is shared with no other.
	UnkeyedTokens int
	NeedsFetch    bool // the worker has yet to load the request's adapter

	Sources *Sources // nil if it can only compute what it lacks

	// These are set by Score.
	Way  Way
	Cost Cost
	tie  uint64
}

// Cost is the price of a candidate, by cause. Its unit depends on the policy.
type Cost struct {
	Queue   float64 // prefill work ahead of the request, and a shortage of memory
	Prefill float64 // its own prefill, at the price of recomputing, and what it evicts
	Decode  float64 // the slowdown that it suffers and causes
	Adapter float64 // bringing in its adapter
	// Transfer is for moving KV to the rank. In a split, it includes the whole cost of the prefill leg.
	Transfer float64
}

// Total is what candidates are ranked by.
func (c *Cost) Total() float64 { return c.Queue + c.Prefill + c.Decode + c.Adapter + c.Transfer }

// Before reports whether c ranks ahead of other, once both are scored.
func (c *Candidate) Before(other *Candidate) bool {
	mine, theirs := c.Cost.Total(), other.Cost.Total()
	return mine < theirs || (mine == theirs && c.tie < other.tie)
}

// A Scorer prices ranks for a request. It only reads them.
type Scorer struct {
	config  Config
	fleet   *estimates
	bounder *bounder
}

// Score sets the cost of each candidate, of which there must be at least one,
// and returns the index of the one that the policy chooses.
func (s *Scorer) Score(now time.Time, demand *Demand, candidates []Candidate) int {
	load, adapter := s.surveyLoad(demand, candidates), surveyAdapter(now, demand.Adapter, candidates, demand.AllCandidates)
	best, lowest := 0, math.Inf(1)
	for i := range candidates {
		c := &candidates[i]
		c.tie = s.tie(demand, c.Rank.hash)
		if c.Sources != nil && c.Sources.Sender != nil && s.config.Policy != PolicyCost {
			c.Way = Split // the other policies have no rule for when not to
		}
		switch s.config.Policy {
		case PolicyCost:
			c.Cost = s.cost(now, demand, c, &load)
			if c.Sources != nil {
				s.chooseWay(now, demand, c, &load)
			}
			if demand.Adapter != "" {
				c.Cost.Adapter = adapter.charge(now, c)
			}
		case PolicyOverlap:
			c.Cost = s.overlapCost(demand, c)
		case PolicyLeastRequests:
			c.Cost = Cost{Decode: float64(c.Rank.sequences())}
		case PolicyRoundRobin:
			c.Cost = Cost{Queue: float64(c.Rank.lastBooking)}
		}
		if total := c.Cost.Total(); total < lowest || (total == lowest && c.tie < candidates[best].tie) {
			best, lowest = i, total
		}
	}
	if s.config.Samples() {
		return s.sample(candidates, best)
	}
	return best
}

// tie orders ranks of equal cost, differently for each prompt. Where ranks are in sets, it
// starts with the path to the rank's leaf, so that a Search can go straight to the first.
func (s *Scorer) tie(demand *Demand, rankHash uint64) uint64 {
	const belowPath = math.MaxUint64 >> setDepth
	if s.config.Policy == PolicyRoundRobin {
		return rankHash
	}
	tie := mix(demand.Hash ^ rankHash)
	if s.bounder.ranks == 0 {
		return tie
	}
	return (rankHash^s.tieTarget(demand))&^belowPath | tie&belowPath
}

// tieTarget is the path of the leaf that wins ties.
func (s *Scorer) tieTarget(demand *Demand) uint64 {
	if s.config.Policy == PolicyRoundRobin {
		return 0
	}
	return mix(demand.Hash)
}

// mix is the finalizer of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}
