package scheduler

import "time"

const (
	initialOutput = 256
	averageWeight = 0.005
	// leastPrefillLeft is the share of a prefill that counts until its end is seen.
	leastPrefillLeft = 0.1
)

// The estimates are what has been learned of a model's ranks and traffic as a whole.
type estimates struct {
	bookings uint64

	prefill, decode        meter
	links                  links
	usualPause             time.Duration
	scarcity               float64
	replicas               float64 // all replicas' requests over this one's, on average
	meanOutput, meanPrompt float64
}

func newEstimates() estimates {
	initial := meter{work: initialSpeed * initialSeconds, seconds: initialSeconds}
	return estimates{scarcity: 1, replicas: 1, prefill: initial, decode: initial, meanOutput: initialOutput}
}

func (e *estimates) learnFromBooking(demand *Demand) {
	e.bookings++
	e.meanPrompt += (float64(demand.PromptTokens/demand.Prompts) - e.meanPrompt) * max(averageWeight, 1/float64(e.bookings))
}

// ownPrefillLeft assumes that the rank has worked at its usual speed since its
// last first token, but never that it has finished.
func (e *estimates) ownPrefillLeft(now time.Time, rank *Rank) float64 {
	if rank.own.Prefill == 0 {
		return 0
	}
	return max(rank.own.Prefill-e.speedOf(rank)*max(now.Sub(rank.since).Seconds(), 0), rank.own.Prefill*leastPrefillLeft)
}

// queued is the prefill work that a new request would wait behind.
func (e *estimates) queued(now time.Time, rank *Rank) float64 {
	return e.ownPrefillLeft(now, rank) + rank.peers.Prefill + rank.held
}

// context is the prompt tokens of a rank's sequences. Foreign ones are taken to be like ours.
func (e *estimates) context(rank *Rank) float64 {
	return float64(rank.own.Context+rank.peers.Context) + float64(rank.foreign)*e.meanPrompt
}
