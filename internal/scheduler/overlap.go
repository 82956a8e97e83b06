package scheduler

import "math"

// overlapCost is Dynamo's rule, in tokens.
func (s *Scorer) overlapCost(demand *Demand, c *Candidate) Cost {
	active := float64(c.ActiveTokens + c.Rank.unkeyedTokens + c.Rank.peers.Context)
	return s.overlapCostOf(demand, c.Rank.prefillTokens(), float64(c.CachedTokens)-c.SlowTierTokens, active, c.Way == Split)
}

func (s *Scorer) overlapCostOf(demand *Demand, ahead, cached, active float64, isSplit bool) Cost {
	credit := 1.0
	if s.config.OverlapCredit != nil {
		credit = *s.config.OverlapCredit
	}
	own := float64(demand.PromptTokens) - credit*cached
	if isSplit {
		own = 0
	}
	// Credit beyond the request's own prefill comes off the prefill ahead of it.
	return Cost{Queue: s.config.OverlapWeight * max(ahead+min(own, 0), 0), Prefill: s.config.OverlapWeight * max(own, 0), Decode: active}
}

func (s *Rank) prefillTokens() float64 { return float64(s.own.PrefillTokens + s.peers.PrefillTokens) }

// Samples reports whether a choice is drawn at random, which takes the cost of every rank.
func (c *Config) Samples() bool { return c.Policy == PolicyOverlap && c.Temperature > 0 }

// sample draws from the softmax of the costs, scaled to their range. Its noise is a
// hash of the count of bookings, so a query shows the next route and does not move it.
func (s *Scorer) sample(candidates []Candidate, best int) int {
	lowest, highest := candidates[best].Cost.Total(), 0.0
	for i := range candidates {
		highest = max(highest, candidates[i].Cost.Total())
	}
	scale := max(highest-lowest, 1) * s.config.Temperature
	top := math.Inf(-1)
	for i := range candidates {
		uniform := (float64(mix(candidates[i].tie+s.fleet.bookings)>>11) + 0.5) / (1 << 53)
		if score := (lowest-candidates[i].Cost.Total())/scale - math.Log(-math.Log(uniform)); score > top {
			top, best = score, i
		}
	}
	return best
}
