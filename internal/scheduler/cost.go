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

func (s *Scheduler) surveyLoad(demand *Demand, candidates []Candidate) loadSurvey {
	var sequences, context float64
	for i := range candidates {
		sequences += float64(candidates[i].Rank.sequences())
		context += s.context(candidates[i].Rank)
	}
	meanSequences := sequences / float64(len(candidates)+demand.Senders)
	return loadSurvey{
		recomputePrice: 1 + s.scarcity*(8+4*meanSequences)/float64(max(demand.Sharers, 1)),
		meanContext:    max(context/max(sequences, 1), 1),
	}
}

func (s *Scheduler) cost(now time.Time, demand *Demand, c *Candidate, load *loadSurvey) Cost {
	// A slow rank's own prefill counts for little, since it takes nothing from the others. That is enough to break a tie.
	const ownRate = 0.25
	slowness := (c.Rank.prefill.slowness + c.Rank.decode.slowness) / 2
	queued := s.queued(now, c.Rank) * c.Rank.prefill.slowness
	return Cost{
		Queue:   queued + crowding(c),
		Prefill: (load.recomputePrice+ownRate*(slowness-1))*c.Prefill + eviction(demand, c),
		Decode:  s.slowdownSuffered(now, demand, c.Rank) + s.slowdownCaused(demand, c, queued, load),
	}
}

// eviction charges for what a prompt's new tokens push out of the cache. Without it, a short prefix
// that all prompts share would keep a light load on a few ranks, and the other caches would stay empty.
func eviction(demand *Demand, c *Candidate) float64 {
	const rate = 0.5 // not every token that is pushed out would have been used again
	return rate * c.Rank.filled() * float64(demand.PromptTokens-c.CachedTokens)
}

// filled is the share of the rank's cache that holds anything; 0 if its size is unknown.
func (s *Rank) filled() float64 {
	if s.cacheSize == 0 {
		return 0
	}
	return min(float64(s.cacheHeld)/float64(s.cacheSize), 1)
}

// crowding charges for the tokens in flight as they near the size of the cache. An engine
// whose running requests fill its memory admits no more, however little prefill it has.
func crowding(c *Candidate) float64 {
	const roomyShare, rate = 0.75, 2
	if c.Rank.cacheSize == 0 {
		return 0
	}
	return rate * max(float64(c.ActiveTokens+c.Rank.unkeyedTokens)-roomyShare*float64(c.Rank.cacheSize), 0)
}

func (s *Scheduler) slowdownSuffered(now time.Time, demand *Demand, rank *Rank) float64 {
	// A rank that has been doing much prefill will go on so, and stall whoever decodes on it.
	const stallRate = 0.6
	sequences := float64(rank.sequences())
	reads := s.meanOutput * s.context(rank) * float64(demand.Prompts*demand.Choices)
	recentWork, _ := rank.recent(now)
	stalls := recentWork * sequences / (sequences + 4) // an idle rank's past does not count
	// A slow rank's steps are also nearer to too long before anything is added to them.
	decode := rank.decode.slowness * math.Sqrt(rank.decode.slowness)
	suffered := readRate*reads*decode + stallRate*stalls*rank.prefill.slowness
	if demand.Senders > 0 {
		// So are a long prompt's own. Where its prefill can go elsewhere, it is free to take the quietest rank.
		const doublingTokens = 6000
		suffered *= 1 + float64(demand.PromptTokens)/doublingTokens
	}
	return suffered
}

// slowdownCaused prices the stall that a prefill is to the rank's other sequences. Each counts once
// for itself and once for its length. By number alone, a rank with one long prompt would look
// nearly empty, and long prompts would gather there and stall each other.
func (s *Scheduler) slowdownCaused(demand *Demand, c *Candidate, queued float64, load *loadSurvey) float64 {
	const stallRate, doublingTokens = 0.2, 20000
	stalled := float64(c.Rank.sequences()) + s.context(c.Rank)/load.meanContext
	// A long prompt also minds the prefill ahead of it more: those requests would lose the very start of their answers.
	return stallRate*stalled*c.Prefill*c.Rank.prefill.slowness + queued*float64(demand.PromptTokens)/doublingTokens
}

// context is the prompt tokens of a rank's sequences. Foreign ones are taken to be like ours.
func (s *Scheduler) context(rank *Rank) float64 {
	return float64(rank.own.Context+rank.peers.Context) + float64(rank.foreign)*s.meanPrompt
}
