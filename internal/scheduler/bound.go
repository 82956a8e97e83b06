package scheduler

import (
	"math"
	"time"
)

// A bound has, for each part of the cost, the most favourable value among some ranks. It gives a price that none of them
// can beat. It stays true until one of them changes, and only grows looser as time passes and the fleet's means move.
//
// Whatever lowers a price in cost.go, transfer.go, adapter.go or overlap.go must lower it here too.
type bound struct {
	// These are the least. The first four include the rank's slowness.
	queued float64
	// The decode cost at each of prefillSteps, and the same laterSeconds on. Routing evens
	// out this sum and not its terms, so their least values would say little.
	decode, decodeLater [len(prefillSteps)]float32
	reads, context      float64 // the tokens that a decode step reads, and that a prefill stalls
	slowness, filled    float64
	excessTokens        float64 // in flight, over what the cache takes without crowding
	churn               float64 // recent new tokens over the size of the cache
	slotCharge          float64
	busyCharge          float64
	at                  float64 // when decode was taken, in seconds since the first booking

	// These are the greatest.
	stalls                 float64 // the part of decode that fades
	mostReads, mostContext float64
	means                          // that decode was taken with; 0 where they play no part
	pulled, received       float64 // the tokens by which the rank's own links are known
}

// A rank's decode cost is linear in the request's prefill work, and nearly so in time.
// So the least of many ranks' lies on or above the line between two steps.
var prefillSteps = [...]float64{0, 250, 500, 1000, 1500, 2000, 3000, 4000, 8000, 16_000, 32_000, 1 << 24}

const laterSeconds = 2.5

// means are those of the fleet's that a decode cost depends on.
type means struct {
	output, prompt float64
	perContext     float64 // 1 over the mean context
}

// merge widens b to cover other's ranks too.
func (b *bound) merge(other *bound) {
	for i := range b.decode {
		b.decode[i], b.decodeLater[i] = min(b.decode[i], other.decode[i]), min(b.decodeLater[i], other.decodeLater[i])
	}
	b.queued, b.reads, b.context = min(b.queued, other.queued), min(b.reads, other.reads), min(b.context, other.context)
	b.slowness, b.filled = min(b.slowness, other.slowness), min(b.filled, other.filled)
	b.excessTokens, b.churn, b.at = min(b.excessTokens, other.excessTokens), min(b.churn, other.churn), min(b.at, other.at)
	b.slotCharge, b.busyCharge = min(b.slotCharge, other.slotCharge), min(b.busyCharge, other.busyCharge)
	b.stalls, b.mostReads, b.mostContext = max(b.stalls, other.stalls), max(b.mostReads, other.mostReads), max(b.mostContext, other.mostContext)
	b.means = means{max(b.output, other.output), max(b.prompt, other.prompt), max(b.perContext, other.perContext)}
	b.pulled, b.received = max(b.pulled, other.pulled), max(b.received, other.received)
}

// lastingBound is true of a rank from now on. It is dated back to the rank's last tick, which its neighbours share.
func (s *Scheduler) lastingBound(rank *Rank) bound {
	at := rank.tickedAt
	if rank.recentAt.Sub(at) > recentSeconds*time.Second {
		at = rank.recentAt
	}
	stalls := rank.stalls(at)
	if rank.recentAt.After(at) {
		stalls *= math.Exp(rank.recentAt.Sub(at).Seconds() / recentSeconds)
	}
	return s.boundOf(at, rank, rank.own.Prefill*leastPrefillLeft+rank.peers.Prefill, stalls, s.steady)
}

// currentBound is true of a rank for one request, and nearly its cost.
func (p *pricing) currentBound(rank *Rank) bound {
	return p.boundOf(p.now, rank, p.queued(p.now, rank), rank.stalls(p.now), p.means)
}

// reviewSteadyMeans follows the fleet's means slowly, so that bounds taken at different times nearly agree on them.
func (s *Scheduler) reviewSteadyMeans(ranks []*Rank) {
	const weight = 0.02
	sequences, context := 1.0, 1.0
	for _, rank := range ranks {
		sequences, context = sequences+float64(rank.sequences()), context+s.context(rank)
	}
	s.steady.output += (s.meanOutput - s.steady.output) * weight
	if context > 1 {
		s.steady.perContext += (sequences/context - s.steady.perContext) * weight
	}
}

func (s *Scheduler) boundOf(at time.Time, rank *Rank, queued, stalls float64, fleet means) bound {
	switch s.config.Policy {
	case PolicyOverlap:
		return bound{queued: rank.prefillTokens(), excessTokens: float64(rank.keyedTokens + rank.unkeyedTokens + rank.peers.Context)}
	case PolicyLeastRequests:
		return bound{queued: float64(rank.sequences())}
	case PolicyRoundRobin:
		return bound{queued: float64(rank.lastBooking)}
	case PolicyCost:
	}
	slowness, context := rank.prefill.slowness, s.context(rank)
	b := bound{
		queued: queued * slowness, reads: context * rank.decodeSlowness(), context: context * slowness, stalls: stalls,
		slowness: rank.slowness(), filled: rank.filled(), excessTokens: math.Inf(-1), churn: math.Inf(1), at: math.Inf(1),
		slotCharge: rank.slotCharge(), busyCharge: rank.busyCharge(),
	}
	b.mostReads, b.mostContext = b.reads, b.context
	suffered, caused := readRate*fleet.output*b.reads+b.stalls, causedRate*(float64(rank.sequences())*slowness+b.context*fleet.perContext)
	for i := 0; i < len(prefillSteps) && suffered+caused > 0; i++ {
		decode := rounding * (suffered + caused*prefillSteps[i])
		b.decode[i], b.decodeLater[i] = float32(decode), float32(decode-stalls*laterSeconds/recentSeconds)
	}
	if rank.cacheSize > 0 {
		b.excessTokens, b.churn = rank.excessTokens(rank.keyedTokens), rank.usage.newTokens/float64(rank.cacheSize)
	}
	if b.stalls > 0 {
		b.at = at.Sub(s.firstBooked).Seconds()
	}
	if context > 0 {
		b.output, b.perContext = fleet.output, fleet.perContext
	}
	if rank.foreign > 0 {
		b.prompt = s.meanPrompt
	}
	if links := &rank.links; links.pull.work+links.split.work > 0 {
		earlier := at.Add(-time.Second) // a query may have read the clock before the tick did
		b.pulled, b.received = links.pull.work*links.pull.left(earlier), links.split.work*links.split.left(earlier)
	}
	return b
}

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
	*Scheduler
	now        time.Time
	seconds    float64 // now, as bound.at counts it, or the latest booking if that has read the clock later
	demand     *Demand
	load       loadSurvey
	adapter    adapterSurvey
	means      means // with the output of all of the request's sequences
	forSenders bool

	pullRate, splitRate float64 // the fleet's
}

// lowest returns a total that no rank under b can beat. It is exactly an idle rank's, so that ties can be told without scoring them all.
func (p *pricing) lowest(b *bound, offer *Prospect) float64 {
	switch p.config.Policy {
	case PolicyOverlap:
		active := b.excessTokens + float64(p.demand.PromptTokens-offer.SharedTokens)
		return new(p.overlapCostOf(p.demand, b.queued, offer.credit(), active, offer.HasSender)).Total()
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
		if p.turnoverOf(b.churn)*rounding <= 1 {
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

// rounding shrinks the terms that a bound keeps less precisely than a cost, or sums in another order.
const rounding = 1 - 1e-6

// lowestCost is Scheduler.cost for a bound, with the adapter's charge.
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
