package scheduler

import (
	"math"
	"time"
)

// readRate is the work of reading one context token in a decode step.
const readRate = 0.002

// PrefillWork is the work of computing a prompt past its cached tokens, in tokens
// at the start of a prompt. Later tokens cost more, since they attend to more.
func PrefillWork(promptTokens int, cachedTokens float64) float64 {
	const attentionTokens = 40000
	length := float64(promptTokens)
	return (length - cachedTokens) * (1 + (length+cachedTokens)/attentionTokens)
}

// loadSurvey is what PolicyCost's prices depend on, across all candidates.
type loadSurvey struct {
	// recomputePrice is above 1 because a second copy of a prefix takes time and cache from
	// everyone. It falls as more requests share the prefix, which lets a hot one spread.
	recomputePrice float64
	meanContext    float64 // of the open sequences; at least 1
}

func (s *Scorer) surveyLoad(demand *Demand, candidates []Candidate) loadSurvey {
	var all counts
	if demand.AllCandidates != nil {
		all = demand.AllCandidates.counts
	} else {
		for i := range candidates {
			all = all.plus(candidates[i].Rank.counts(), 1)
		}
	}
	sequences, context := float64(all.sequences), float64(all.context)+float64(all.foreign)*s.fleet.meanPrompt
	meanSequences := sequences / float64(all.Ranks+demand.Senders)
	return loadSurvey{
		recomputePrice: 1 + s.fleet.scarcity*(8+4*meanSequences)/float64(max(demand.Sharers, 1)),
		meanContext:    max(context/max(sequences, 1), 1),
	}
}

func (s *Scorer) cost(now time.Time, demand *Demand, c *Candidate, load *loadSurvey) Cost {
	rank := c.Rank
	queued := s.fleet.queued(now, rank) * rank.prefill.slowness
	cost := Cost{
		Queue:   queued + crowding(c),
		Prefill: load.prefillCost(rank.slowness(), rank.filled(), c.Prefill, demand.PromptTokens-c.CachedTokens),
	}
	if queued > 0 || rank.sequences() > 0 || rank.peers.Context > 0 {
		cost.Decode = s.slowdownSuffered(now, demand, rank) + s.slowdownCaused(demand, c, queued, load)
	}
	return cost
}

// prefillCost also charges for what a prompt's new tokens push out of the cache. Without that, a short prefix
// that all prompts share would keep a light load on a few ranks, and the other caches would stay empty.
func (l *loadSurvey) prefillCost(slowness, filled, prefill float64, newTokens int) float64 {
	const (
		// A slow rank's own prefill counts for little, since it takes nothing from the others. That is enough to break a tie.
		ownRate      = 0.25
		evictionRate = 0.5 // not every token that is pushed out would have been used again
	)
	return (l.recomputePrice+ownRate*(slowness-1))*prefill + evictionRate*filled*float64(newTokens)
}

func (s *Rank) slowness() float64 { return (s.prefill.slowness + s.decode.slowness) / 2 }

// filled is the share of the rank's cache that holds anything; 0 if its size is unknown.
func (s *Rank) filled() float64 {
	if s.cacheSize == 0 {
		return 0
	}
	return min(float64(s.cacheHeld)/float64(s.cacheSize), 1)
}

const crowdingRate = 2

// crowding charges for the tokens in flight as they near the size of the cache. An engine
// whose running requests fill its memory admits no more, however little prefill it has.
func crowding(c *Candidate) float64 {
	if c.Rank.cacheSize == 0 {
		return 0
	}
	return crowdingRate * max(c.Rank.excessTokens(c.ActiveTokens), 0)
}

func (s *Rank) excessTokens(activeTokens int) float64 {
	const roomyShare = 0.75
	return float64(activeTokens+s.unkeyedTokens) - roomyShare*float64(s.cacheSize)
}

func (s *Scorer) slowdownSuffered(now time.Time, demand *Demand, rank *Rank) float64 {
	reads := s.fleet.meanOutput * s.fleet.context(rank) * float64(demand.Prompts*demand.Choices)
	return (readRate*reads*rank.decodeSlowness() + rank.stalls(now)) * demand.decodeWeight()
}

// decodeSlowness is more than in proportion, since a slow rank's steps are nearer to too long before anything is added to them.
func (s *Rank) decodeSlowness() float64 { return s.decode.slowness * math.Sqrt(s.decode.slowness) }

// stalls prices recent prefill: a rank that has been doing much will go on so, and stall whoever decodes on it.
func (s *Rank) stalls(now time.Time) float64 {
	const rate = 0.6
	sequences := float64(s.sequences())
	if sequences == 0 {
		return 0 // an idle rank's past does not count
	}
	recentWork, _ := s.recent(now)
	return rate * (recentWork * sequences / (sequences + 4)) * s.prefill.slowness
}

// decodeWeight grows with the prompt, whose own steps are long already. Where its prefill can go elsewhere, it is free to take the quietest rank.
func (d *Demand) decodeWeight() float64 {
	const doublingTokens = 6000
	if d.Senders == 0 {
		return 1
	}
	return 1 + float64(d.PromptTokens)/doublingTokens
}

const causedRate = 0.2

// slowdownCaused prices the stall that a prefill is to the rank's other sequences. Each counts once
// for itself and once for its length. By number alone, a rank with one long prompt would look
// nearly empty, and long prompts would gather there and stall each other.
func (s *Scorer) slowdownCaused(demand *Demand, c *Candidate, queued float64, load *loadSurvey) float64 {
	stalled := float64(c.Rank.sequences()) + s.fleet.context(c.Rank)/load.meanContext
	return causedRate*stalled*c.Prefill*c.Rank.prefill.slowness + queued*demand.waitWeight()
}

// waitWeight has a long prompt mind the prefill ahead of it more: those requests would lose the very start of their answers.
func (d *Demand) waitWeight() float64 {
	const doublingTokens = 20000
	return float64(d.PromptTokens) / doublingTokens
}
