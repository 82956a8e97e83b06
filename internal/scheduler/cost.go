package scheduler

import "time"

// PrefillWork is the work of computing a prompt past its cached tokens, in tokens
// at the start of a prompt. Later tokens cost more, since they attend to more.
func PrefillWork(promptTokens int, cachedTokens float64) float64 {
	const attentionTokens = 40000
	length := float64(promptTokens)
	return (length - cachedTokens) * (1 + (length+cachedTokens)/attentionTokens)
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
