package scheduler

import "time"

// A Prospect is the most that some ranks have to offer a request with one prompt. None of them has its adapter.
type Prospect struct {
	CachedTokens   int
	SlowTierTokens float64 // as Candidate's
	SharedTokens   int     // with their prompts in flight
	HeldTokens     int     // by a rank that they could pull from; 0 if there is none

	HasSender, MustSplit bool
	SenderCost           float64
}

func (p *Prospect) credit() float64 { return float64(p.CachedTokens) - p.SlowTierTokens }

// A pricing is what the prices of one request depend on, across all ranks.
type pricing struct {
	scorer     *Scorer
	now        time.Time
	seconds    float64 // now, as bound.at counts it
	demand     *Demand
	load       loadSurvey
	adapter    adapterSurvey
	means      means // with the output of all of the request's sequences
	forSenders bool

	pullRate, splitRate float64 // the fleet's
}

// currentBound is true of a rank for one request, and nearly its cost.
func (p *pricing) currentBound(rank *Rank) bound {
	return p.scorer.bounder.boundOf(p.now, rank, p.scorer.fleet.queued(p.now, rank), rank.stalls(p.now), p.means)
}

// lowest returns a total that no rank under b can beat. It is exactly an idle rank's, so that ties can be told without scoring them all.
func (p *pricing) lowest(b *bound, offer *Prospect) float64 {
	switch p.scorer.config.Policy {
	case PolicyOverlap:
		active := b.excessTokens + float64(p.demand.PromptTokens-offer.SharedTokens)
		return new(p.scorer.overlapCostOf(p.demand, b.queued, offer.credit(), active, offer.HasSender)).Total()
	case PolicyLeastRequests, PolicyRoundRobin:
		return b.queued
	case PolicyCost:
	}
	tokens := p.demand.PromptTokens
	work := PrefillWork(tokens, offer.credit())
	cost := p.lowestCost(b, offer, work)
	if p.forSenders {
		cost.Queue, cost.Decode = cost.Queue*senderWaitRate, 0
		return cost.Total()
	}
	if more := max(offer.HeldTokens-offer.CachedTokens, 0); float64(offer.HeldTokens) > offer.credit() {
		work = PrefillWork(tokens, float64(offer.HeldTokens))
		if p.scorer.fleet.turnoverOf(b.churn)*rounding <= 1 {
			pull := p.lowestCost(b, offer, work)
			pull.Transfer = (1 + copyRate*b.filled) * transferWorkAt(blendRate(p.pullRate, 0, b.pulled), more)
			if pull.Total() < cost.Total() {
				cost = pull
			}
		}
	}
	if !offer.HasSender {
		return cost.Total()
	}
	split := p.lowestCost(b, offer, 0)
	split.Transfer = transferWorkAt(blendRate(p.splitRate, 0, b.received), tokens-offer.CachedTokens) + offer.SenderCost
	if offer.MustSplit {
		return split.Total()
	}
	cost.Decode += work
	return min(cost.Total(), split.Total())
}

// lowestCost is Scorer.cost for a bound, with the adapter's charge.
func (p *pricing) lowestCost(b *bound, offer *Prospect, prefill float64) Cost {
	demand := p.demand
	cost := Cost{
		Queue:   rounding*b.queued + crowdingRate*max(b.excessTokens+float64(demand.PromptTokens-offer.SharedTokens), 0),
		Prefill: p.load.prefillCost(b.slowness, b.filled, prefill, demand.PromptTokens-offer.CachedTokens),
		Decode:  rounding * (p.lowestDecode(b, prefill) + b.queued*demand.waitWeight()),
	}
	if p.adapter.name != "" {
		cost.Adapter = (b.slotCharge+fetchCharge)/float64(max(p.adapter.users, 1)) + b.busyCharge
	}
	return cost
}

// lowestDecode corrects b.decode for the time that has passed and for how the fleet's means have moved.
func (p *pricing) lowestDecode(b *bound, prefill float64) float64 {
	weight := p.demand.decodeWeight()
	prefill, step := min(prefill/weight, prefillSteps[len(prefillSteps)-1]), 1
	for prefill > prefillSteps[step] {
		step++
	}
	along := (prefill - prefillSteps[step-1]) / (prefillSteps[step] - prefillSteps[step-1])
	decode := between(b.decode[step-1], b.decode[step], along)
	if age := p.seconds - b.at; age > 0 {
		decode += (between(b.decodeLater[step-1], b.decodeLater[step], along) - decode) * min(age/laterSeconds, 1)
		decode -= b.stalls * max(age-laterSeconds, 0) / recentSeconds
	}
	decode += leastProduct(readRate*(p.means.output-b.output), b.reads, b.mostReads) +
		leastProduct(causedRate*prefill*(p.means.perContext-b.perContext), b.context, b.mostContext)
	if p.means.prompt < b.prompt {
		decode *= p.means.prompt / b.prompt
	}
	return weight * max(decode, 0)
}

func between(from, to float32, along float64) float64 {
	return float64(from)*(1-along) + float64(to)*along
}

func leastProduct(factor, least, most float64) float64 {
	if factor < 0 {
		return factor * most
	}
	return factor * least
}
