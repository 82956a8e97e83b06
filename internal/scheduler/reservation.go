package scheduler

import "time"

// PrefillEnd says how the scheduler learns that a request's prefill is over.
type PrefillEnd uint8

// The ways that a prefill ends.
const (
	Observed  PrefillEnd = iota // a streamed first token, from which speed is learned
	Estimated                   // nothing shows, so the charge ends when it should have
	Declared                    // an external scheduler says so, at a time that proves nothing
)

// A Reservation is one request's load on one slot.
type Reservation struct {
	slot     *Slot // nil once released
	position int   // in slot.reservations

	load        Load // its Prefill parts are 0 once the prefill is over
	prefillEnd  PrefillEnd
	estimatedAt time.Time
	adapter     string
	unkeyed     int // tokens
}

// Book puts a request's load on the candidate's slot.
func (s *Scheduler) Book(now time.Time, demand *Demand, chosen *Candidate) *Reservation {
	slot := chosen.Slot
	r := &Reservation{
		slot: slot, position: len(slot.reservations), prefillEnd: demand.PrefillEnd, adapter: demand.Adapter,
		unkeyed: chosen.UnkeyedTokens,
		load: Load{
			Requests:      1,
			Sequences:     demand.Prompts * demand.Choices,
			Context:       demand.PromptTokens * demand.Choices,
			Prefill:       chosen.Prefill,
			PrefillTokens: demand.PromptTokens - chosen.CachedTokens,
		},
	}
	if demand.PrefillEnd == Estimated {
		seconds := (s.queued(now, slot) + chosen.Prefill) / s.speed()
		r.estimatedAt = now.Add(time.Duration(min(seconds, 3600) * float64(time.Second)))
	}
	if slot.own.Prefill == 0 {
		slot.since = now
	}
	s.bookings++
	s.meanPrompt += (float64(demand.PromptTokens/demand.Prompts) - s.meanPrompt) * max(averageWeight, 1/float64(s.bookings))
	slot.lastBooking = s.bookings
	work, requests := slot.recent(now)
	slot.recentWork, slot.recentCount, slot.recentAt = work+chosen.Prefill, requests+1, now
	slot.reservations = append(slot.reservations, r)
	slot.touchAdapter(demand.Adapter)
	slot.derive()
	return r
}

// EndPrefill lifts a request's prefill charge. Later calls do nothing.
func (s *Scheduler) EndPrefill(now time.Time, r *Reservation) {
	if r.slot == nil || r.load.Prefill == 0 {
		return
	}
	if r.prefillEnd == Observed {
		s.prefillWork = s.prefillWork*(1-averageWeight) + r.load.Prefill
		s.prefillSeconds = s.prefillSeconds*(1-averageWeight) + max(now.Sub(r.slot.since).Seconds(), 1e-6)
	}
	r.load.Prefill, r.load.PrefillTokens, r.slot.since = 0, 0, now
	r.slot.derive()
}

// Release ends a reservation. Later calls do nothing. outputTokens is for all of its sequences, and 0 if unknown.
func (s *Scheduler) Release(r *Reservation, outputTokens int) {
	slot := r.slot
	if slot == nil {
		return
	}
	if outputTokens > 0 {
		s.meanOutput += (float64(outputTokens)/float64(r.load.Sequences) - s.meanOutput) * averageWeight
	}
	last := len(slot.reservations) - 1
	slot.reservations[r.position] = slot.reservations[last]
	slot.reservations[r.position].position = r.position
	slot.reservations[last] = nil
	if slot.reservations = slot.reservations[:last]; last == 0 && cap(slot.reservations) > 256 {
		slot.reservations = nil
	}
	r.slot = nil
	slot.touchAdapter(r.adapter)
	slot.derive()
}

// Advance ends those of a slot's estimated prefills that are due.
func (s *Scheduler) Advance(now time.Time, slot *Slot) {
	if slot.own.Prefill == 0 {
		return
	}
	for _, r := range slot.reservations {
		if r.prefillEnd == Estimated && !r.estimatedAt.After(now) {
			s.EndPrefill(now, r)
		}
	}
}
