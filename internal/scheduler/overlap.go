package scheduler

import "math"

// overlapCost is Dynamo's rule, in tokens.
func (s *Scheduler) overlapCost(demand *Demand, c *Candidate) Cost {
	rank, credit := c.Rank, 1.0
	if s.config.OverlapCredit != nil {
		credit = *s.config.OverlapCredit
	}
	ahead := float64(rank.own.PrefillTokens + rank.peers.PrefillTokens)
	own := float64(demand.PromptTokens) - credit*(float64(c.CachedTokens)-c.SlowTierTokens)
	if c.Way == Split {
		own = 0
	}
	// Credit beyond the request's own prefill comes off the prefill ahead of it.
	return Cost{
		Queue:   s.config.OverlapWeight * max(ahead+min(own, 0), 0),
		Prefill: s.config.OverlapWeight * max(own, 0),
		Decode:  float64(c.ActiveTokens + rank.unkeyedTokens + rank.peers.Context),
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
