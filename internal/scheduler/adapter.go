package scheduler

import (
	"slices"
	"time"
)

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
	meanRequests float64 // that a slot has had lately
}

func surveyAdapter(now time.Time, name string, candidates []Candidate) adapterSurvey {
	survey := adapterSurvey{name: name}
	for i := 0; name != "" && i < len(candidates); i++ {
		slot := candidates[i].Slot
		_, requests := slot.recent(now)
		survey.users += slot.usersOf(name)
		survey.meanRequests += requests / float64(len(candidates))
	}
	return survey
}

func (a *adapterSurvey) charge(now time.Time, c *Candidate) float64 {
	// With fewer recent requests than about this, a slot's share of them says little.
	const fewRequests = 8
	slot := c.Slot
	if a.name == "" || slot.isBusyWith(a.name) || slices.Contains(slot.adapters, a.name) {
		return 0 // it is there, or a request just before this one is bringing it
	}
	charge := float64(freeSlotCharge)
	if slot.adaptersFull() {
		charge = fullSlotCharge
	} else if c.CachedTokens > 0 && !c.NeedsFetch {
		charge = 0 // it has run there, for another replica or client, and nothing has pushed it out
	}
	if c.NeedsFetch {
		// A new copy draws requests for a long time, so it should not go where most go already.
		_, requests := slot.recent(now)
		share := max((requests+fewRequests)/(a.meanRequests+fewRequests), 1)
		charge += fetchCharge * share * share
	}
	// Its users share the cost of one more copy, which lets a hot adapter spread.
	charge /= float64(max(a.users, 1))
	if slot.adapterSlots > 0 {
		charge += busySlotCharge * float64(max(len(slot.busyAdapters)+1-slot.adapterSlots, 0))
	}
	return charge
}
