package scheduler

import (
	"slices"
	"time"
)

// PrefillEnd says how the scheduler learns that a request's prefill is over.
type PrefillEnd uint8

// The ways that a prefill ends.
const (
	Observed  PrefillEnd = iota // a streamed first token shows it
	Estimated                   // nothing shows, so the charge ends when it should have
	Declared                    // an external scheduler says so, at a time that proves nothing
)

// A Reservation is one request's load on one rank.
type Reservation struct {
	rank     *Rank // nil once released
	position int   // in rank.reservations

	load        Load // its Prefill parts are 0 once the prefill is over
	prefillEnd  PrefillEnd
	sentAt      time.Time
	estimatedAt time.Time
	lateAt      time.Time
	reading     odometer // the rank's, when it was sent or gave its first token
	adapter     string
	unkeyed     int // tokens

	way       Way
	incoming  int     // tokens that come from another rank; 0 once the prefill is over
	workAhead float64 // of prefill on the rank when it was booked, its own included
	timed     meter   // the transfer, once it has been seen to end
}

// Book puts a request's load on the candidate's rank. The sender of a split is booked by a call of its own.
func (s *Scheduler) Book(now time.Time, demand *Demand, chosen *Candidate) *Reservation {
	rank, prefill, moved := chosen.Rank, chosen.Work(), chosen.movedTokens(demand)
	r := &Reservation{
		rank: rank, position: len(rank.reservations), prefillEnd: demand.PrefillEnd, adapter: demand.Adapter,
		unkeyed: chosen.UnkeyedTokens, sentAt: now, reading: s.fleet.read(now, rank), way: chosen.Way, incoming: moved,
		load: Load{
			Requests:      1,
			Sequences:     demand.Prompts * demand.Choices,
			Context:       demand.PromptTokens * demand.Choices,
			Prefill:       prefill,
			PrefillTokens: demand.PromptTokens - chosen.CachedTokens - moved,
		},
	}
	ahead := s.fleet.queued(now, rank) + prefill
	r.workAhead = ahead
	if moved > 0 {
		ahead += s.fleet.transferWork(now, rank, r.way, moved)
	}
	r.estimatedAt, r.lateAt = now.Add(timeFor(ahead, s.fleet.speedOf(rank))), now.Add(timeFor(ahead, initialSpeed)+lateAfter)
	if rank.own.Prefill == 0 {
		rank.since = now
	}
	s.bounder.noteBooking(now)
	if rank.set != nil {
		s.prefilling = append(s.prefilling, r)
	}
	s.fleet.learnFromBooking(demand)
	rank.lastBooking = s.fleet.bookings
	work, requests := rank.recent(now)
	rank.recentWork, rank.recentCount, rank.recentAt = work+prefill, requests+1, now
	rank.usage.add(now, prefill, float64(r.load.PrefillTokens+moved))
	rank.reservations = append(rank.reservations, r)
	rank.touchAdapter(demand.Adapter)
	rank.derive()
	return r
}

// StartPrefill moves the start of a request's prefill from its booking to now, when it is sent.
// The time between, such as an adapter's download, says nothing of the rank's speed.
func (s *Scheduler) StartPrefill(now time.Time, r *Reservation) {
	if r.rank == nil {
		return
	}
	if r.rank.own.Prefill == r.load.Prefill {
		r.rank.since = now
	}
	r.estimatedAt, r.lateAt = r.estimatedAt.Add(now.Sub(r.sentAt)), r.lateAt.Add(now.Sub(r.sentAt))
	r.sentAt, r.reading = now, s.fleet.read(now, r.rank)
}

// StopObserving lets the prefill end when it should have, since its first token will not be seen.
func (r *Reservation) StopObserving() { r.prefillEnd = Estimated }

// EndPrefill lifts a request's prefill charge, and times its prefill or its transfer. Later calls do nothing.
func (s *Scheduler) EndPrefill(now time.Time, r *Reservation) {
	if r.rank == nil || (r.load.Prefill == 0 && r.incoming == 0) {
		return
	}
	reading := s.fleet.read(now, r.rank)
	if r.incoming > 0 && r.prefillEnd == Observed {
		s.fleet.timeTransfer(now, r)
		r.reading = reading
	}
	r.incoming = 0
	if r.load.Prefill == 0 {
		return
	}
	// Each prefill of ours stands for one of every other replica's, which stall the same sequences unseen.
	stall := r.load.Prefill / s.fleet.stepWork(r.rank)
	r.rank.odometer.prefill += s.fleet.replicas * stall
	r.reading.prefill += (s.fleet.replicas - 1) * stall
	if r.prefillEnd == Observed {
		if r.way == Compute {
			s.fleet.learnFromFirstToken(now, r)
		}
		r.reading = r.rank.odometer
	}
	r.load.Prefill, r.load.PrefillTokens, r.rank.since = 0, 0, now
	r.rank.derive()
	if r.prefillEnd == Observed {
		r.rank.noteFirstToken(now, r)
	}
}

// Release ends a reservation. Later calls do nothing. outputTokens is for all of its sequences, and 0 if unknown.
func (s *Scheduler) Release(now time.Time, r *Reservation, outputTokens int) {
	rank := r.rank
	if rank == nil {
		return
	}
	s.fleet.read(now, rank)
	s.fleet.learnFromTransfer(now, r)
	if outputTokens > 0 {
		if r.prefillEnd == Estimated {
			s.EndPrefill(now, r)
		}
		hasUntimedTransfer := r.way != Compute && r.prefillEnd == Estimated
		if r.prefillEnd != Declared && r.load.Prefill == 0 && r.incoming == 0 && !hasUntimedTransfer {
			s.fleet.learnFromAnswer(now, r, outputTokens)
		}
		s.fleet.meanOutput += (float64(outputTokens)/float64(r.load.Sequences) - s.fleet.meanOutput) * averageWeight
	}
	last := len(rank.reservations) - 1
	rank.reservations[r.position] = rank.reservations[last]
	rank.reservations[r.position].position = r.position
	rank.reservations[last] = nil
	rank.reservations = rank.reservations[:last]
	if last == 0 && cap(rank.reservations) > 256 {
		rank.reservations = nil
	}
	r.rank = nil
	rank.touchAdapter(r.adapter)
	rank.derive()
}

// advanceDue advances the ranks that cannot wait for their turn, once each.
func (s *Scheduler) advanceDue(now time.Time) {
	s.prefilling = slices.DeleteFunc(s.prefilling, func(r *Reservation) bool {
		isDue := (r.prefillEnd == Estimated && !r.estimatedAt.After(now)) || (r.prefillEnd == Observed && now.After(r.lateAt))
		if isDue && r.rank != nil && r.load.Prefill > 0 && !r.rank.dueAt.Equal(now) {
			r.rank.dueAt = now
			s.advance(now, r.rank)
		}
		return r.rank == nil || r.load.Prefill == 0
	})
}

// advance ends those of a rank's estimated prefills that are due, and notes the first tokens that are overdue.
func (s *Scheduler) advance(now time.Time, rank *Rank) {
	s.fleet.read(now, rank)
	if rank.own.Prefill == 0 {
		return
	}
	rank.noteLateRequests(now)
	for _, r := range rank.reservations {
		if r.prefillEnd == Estimated && !r.estimatedAt.After(now) {
			s.EndPrefill(now, r)
		}
	}
}
