// Package scheduler chooses among workers and keeps account of their load.
//
// It is a deterministic state machine that is handed the time. A Scorer only reads,
// and may run in many goroutines at once; every other call needs the Scheduler to itself.
package scheduler

import "time"

// Config tunes a Scheduler.
type Config struct {
	Policy Policy // empty means PolicyCost
	// These two belong to PolicyOverlap: the weight of prefill against active
	// tokens, and how far the choice may stray from the lowest cost (0: never).
	OverlapWeight, Temperature float64
	// OverlapCredit is also PolicyOverlap's: how many tokens of prefill a cached token takes off. nil means 1.
	OverlapCredit *float64
}

const (
	initialOutput = 256
	averageWeight = 0.005
	// leastPrefillLeft is the share of a prefill that counts until its end is seen.
	leastPrefillLeft = 0.1
)

// Scheduler holds what the ranks of one model have in common.
type Scheduler struct {
	config   Config
	bookings uint64

	prefill, decode        meter // of the whole fleet
	links                  links
	usualPause             time.Duration
	scarcity               float64
	replicas               float64 // all replicas' requests over this one's, on average
	meanOutput, meanPrompt float64

	// These serve the RankSets of a large fleet.
	inSets      int            // ranks
	prefilling  []*Reservation // on those ranks, since the last tick or before
	firstBooked time.Time
	lastBooked  time.Duration // after that
	steady      means
}

// New returns a scheduler with no load.
func New(config Config) *Scheduler {
	if config.Policy == "" {
		config.Policy = PolicyCost
	}
	initial := meter{work: initialSpeed * initialSeconds, seconds: initialSeconds}
	return &Scheduler{
		config: config, scarcity: 1, replicas: 1,
		prefill: initial, decode: initial,
		meanOutput: initialOutput, steady: means{output: initialOutput},
	}
}

// Tick does what depends on time alone. It takes all of the model's ranks or, if they are in RankSets, a fair sample that comes to each in turn.
func (s *Scheduler) Tick(now time.Time, ranks []*Rank) {
	if s.inSets > 0 {
		s.reviewSteadyMeans(ranks)
	}
	s.advanceDue(now)
	for _, rank := range ranks {
		s.advance(now, rank)
		rank.prefill.compare(now, &s.prefill)
		rank.decode.compare(now, &s.decode)
	}
	if len(ranks) > 0 {
		s.surveyScarcity(now, ranks)
	}
	for _, rank := range ranks {
		rank.tickedAt = now
		rank.changed()
	}
}

// OwnLoad is this replica's load on a rank, as other replicas should count it.
func (s *Scheduler) OwnLoad(now time.Time, rank *Rank) Load {
	load := rank.own
	load.Prefill = s.ownPrefillLeft(now, rank)
	return load
}

// ownPrefillLeft assumes that the rank has worked at its usual speed since its
// last first token, but never that it has finished.
func (s *Scheduler) ownPrefillLeft(now time.Time, rank *Rank) float64 {
	if rank.own.Prefill == 0 {
		return 0
	}
	return max(rank.own.Prefill-s.speedOf(rank)*max(now.Sub(rank.since).Seconds(), 0), rank.own.Prefill*leastPrefillLeft)
}

// queued is the prefill work that a new request would wait behind.
func (s *Scheduler) queued(now time.Time, rank *Rank) float64 {
	return s.ownPrefillLeft(now, rank) + rank.peers.Prefill + rank.held
}
