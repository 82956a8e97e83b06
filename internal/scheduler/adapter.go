package scheduler

import "time"

// Charges for an adapter, in units of prefill work.
const (
	freeSlotCharge = 4096  // it must be copied to the GPU
	fullSlotCharge = 16384 // it must also push another out
	busySlotCharge = 65536 // on top, for each adapter whose requests must all finish first
	fetchCharge    = 16384 // on top, when the worker must first fetch and load it
)

// adapterSurvey is what the charge for a request's adapter depends on, across all candidates.
type adapterSurvey struct {
	name         string
	users        int     // its requests in flight
	meanRequests float64 // that a rank has had lately
}

// surveyAdapter takes all for the candidates' totals, or nil if none is left out.
func surveyAdapter(now time.Time, name string, candidates []Candidate, all *Totals) adapterSurvey {
	survey := adapterSurvey{name: name}
	if name == "" {
		return survey
	}
	for i := range candidates {
		rank := candidates[i].Rank
		_, requests := rank.recent(now)
		survey.users += rank.usersOf(name)
		survey.meanRequests += requests / float64(len(candidates))
	}
	if all != nil {
		survey.meanRequests = all.recent(now) / float64(all.Ranks)
	}
	return survey
}

func (a *adapterSurvey) charge(now time.Time, c *Candidate) float64 {
	// With fewer recent requests than about this, a rank's share of them says little.
	const fewRequests = 8
	rank := c.Rank
	if rank.HasAdapter(a.name) {
		return 0 // it is there, or a request just before this one is bringing it
	}
	charge := rank.slotCharge()
	if !rank.adaptersFull() && c.CachedTokens > 0 && !c.NeedsFetch {
		charge = 0 // it has run there, for another replica or client, and nothing has pushed it out
	}
	if c.NeedsFetch {
		// A new copy draws requests for a long time, so it should not go where most go already.
		_, requests := rank.recent(now)
		share := max((requests+fewRequests)/(a.meanRequests+fewRequests), 1)
		charge += fetchCharge * share * share
	}
	// Its users share the cost of one more copy, which lets a hot adapter spread.
	return charge/float64(max(a.users, 1)) + rank.busyCharge()
}

func (s *Rank) slotCharge() float64 {
	if s.adaptersFull() {
		return fullSlotCharge
	}
	return freeSlotCharge
}

func (s *Rank) busyCharge() float64 {
	if s.adapterSlots == 0 {
		return 0
	}
	return busySlotCharge * float64(max(len(s.busyAdapters)+1-s.adapterSlots, 0))
}
