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

// Scheduler books and releases the load on the ranks of one model.
type Scheduler struct {
	config     Config
	fleet      estimates
	bounder    bounder
	scorer     Scorer
	prefilling []*Reservation // on ranks in RankSets, since the last tick or before
}

// New returns a scheduler with no load.
func New(config Config) *Scheduler {
	if config.Policy == "" {
		config.Policy = PolicyCost
	}
	s := &Scheduler{config: config, fleet: newEstimates()}
	s.bounder = bounder{policy: config.Policy, fleet: &s.fleet, steady: means{output: initialOutput}}
	s.scorer = Scorer{config: config, fleet: &s.fleet, bounder: &s.bounder}
	return s
}

// Scorer returns what prices requests against this scheduler's load.
func (s *Scheduler) Scorer() *Scorer { return &s.scorer }

// Tick does what depends on time alone. It takes all of the model's ranks or, if they are in RankSets, a fair sample that comes to each in turn.
func (s *Scheduler) Tick(now time.Time, ranks []*Rank) {
	if s.bounder.ranks > 0 {
		s.bounder.reviewSteadyMeans(ranks)
	}
	s.advanceDue(now)
	for _, rank := range ranks {
		s.advance(now, rank)
		rank.prefill.compare(now, &s.fleet.prefill)
		rank.decode.compare(now, &s.fleet.decode)
	}
	if len(ranks) > 0 {
		s.fleet.surveyScarcity(now, ranks)
	}
	for _, rank := range ranks {
		rank.tickedAt = now
		rank.changed()
	}
}

// OwnLoad is this replica's load on a rank, as other replicas should count it.
func (s *Scheduler) OwnLoad(now time.Time, rank *Rank) Load {
	load := rank.own
	load.Prefill = s.fleet.ownPrefillLeft(now, rank)
	return load
}
