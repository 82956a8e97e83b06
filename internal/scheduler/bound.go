package scheduler

import (
	"math"
	"time"
)

// A bound has, for each part of the cost, the most favourable value among some ranks. It gives a price that none of them
// can beat. It stays true until one of them changes, and only grows looser as time passes and the fleet's means move.
//
// Whatever lowers a price in cost.go, transfer.go, adapter.go or overlap.go must lower it here and in pricing.go too.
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

// rounding shrinks the terms that a bound keeps less precisely than a cost, or sums in another order.
const rounding = 1 - 1e-6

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

// A bounder takes the bounds of the ranks that are in RankSets.
type bounder struct {
	policy      Policy
	fleet       *estimates
	ranks       int // in all sets
	steady      means
	firstBooked time.Time
	lastBooked  time.Duration // after that
}

// noteBooking comes before the estimates count the booking.
func (d *bounder) noteBooking(now time.Time) {
	if d.fleet.bookings == 0 {
		d.firstBooked = now
	}
	d.lastBooked = max(d.lastBooked, now.Sub(d.firstBooked))
}

// secondsAt is now as bound.at counts it, or the latest booking if that has read the clock later.
func (d *bounder) secondsAt(now time.Time) float64 {
	return max(now.Sub(d.firstBooked), d.lastBooked).Seconds()
}

// lastingBound is true of a rank from now on. It is dated back to the rank's last tick, which its neighbours share.
func (d *bounder) lastingBound(rank *Rank) bound {
	at := rank.tickedAt
	if rank.recentAt.Sub(at) > recentSeconds*time.Second {
		at = rank.recentAt
	}
	stalls := rank.stalls(at)
	if rank.recentAt.After(at) {
		stalls *= math.Exp(rank.recentAt.Sub(at).Seconds() / recentSeconds)
	}
	return d.boundOf(at, rank, rank.own.Prefill*leastPrefillLeft+rank.peers.Prefill, stalls, d.steady)
}

// reviewSteadyMeans follows the fleet's means slowly, so that bounds taken at different times nearly agree on them.
func (d *bounder) reviewSteadyMeans(ranks []*Rank) {
	const weight = 0.02
	sequences, context := 1.0, 1.0
	for _, rank := range ranks {
		sequences, context = sequences+float64(rank.sequences()), context+d.fleet.context(rank)
	}
	d.steady.output += (d.fleet.meanOutput - d.steady.output) * weight
	if context > 1 {
		d.steady.perContext += (sequences/context - d.steady.perContext) * weight
	}
}

func (d *bounder) boundOf(at time.Time, rank *Rank, queued, stalls float64, mean means) bound {
	switch d.policy {
	case PolicyOverlap:
		return bound{queued: rank.prefillTokens(), excessTokens: float64(rank.keyedTokens + rank.unkeyedTokens + rank.peers.Context)}
	case PolicyLeastRequests:
		return bound{queued: float64(rank.sequences())}
	case PolicyRoundRobin:
		return bound{queued: float64(rank.lastBooking)}
	case PolicyCost:
	}
	slowness, context := rank.prefill.slowness, d.fleet.context(rank)
	b := bound{
		queued: queued * slowness, reads: context * rank.decodeSlowness(), context: context * slowness, stalls: stalls,
		slowness: rank.slowness(), filled: rank.filled(), excessTokens: math.Inf(-1), churn: math.Inf(1), at: math.Inf(1),
		slotCharge: rank.slotCharge(), busyCharge: rank.busyCharge(),
	}
	b.mostReads, b.mostContext = b.reads, b.context
	suffered, caused := readRate*mean.output*b.reads+b.stalls, causedRate*(float64(rank.sequences())*slowness+b.context*mean.perContext)
	for i := 0; i < len(prefillSteps) && suffered+caused > 0; i++ {
		decode := rounding * (suffered + caused*prefillSteps[i])
		b.decode[i], b.decodeLater[i] = float32(decode), float32(decode-stalls*laterSeconds/recentSeconds)
	}
	if rank.cacheSize > 0 {
		b.excessTokens, b.churn = rank.excessTokens(rank.keyedTokens), rank.usage.newTokens/float64(rank.cacheSize)
	}
	if b.stalls > 0 {
		b.at = at.Sub(d.firstBooked).Seconds()
	}
	if context > 0 {
		b.output, b.perContext = mean.output, mean.perContext
	}
	if rank.foreign > 0 {
		b.prompt = d.fleet.meanPrompt
	}
	if links := &rank.links; links.pull.work+links.split.work > 0 {
		earlier := at.Add(-time.Second) // a query may have read the clock before the tick did
		b.pulled, b.received = links.pull.work*links.pull.left(earlier), links.split.work*links.split.left(earlier)
	}
	return b
}
