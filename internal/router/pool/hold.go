package pool

import (
	"cmp"
	"slices"
	"time"
)

// A turn for which no rank has room is held. If none comes in time, it overflows: to the first ranks
// alone, whose caches are given up so that the others keep their runs. The longer it waits, the more ranks may take it.

// A rank takes overflow while its queue cost is at most this, which is about a cache full of running requests.
const overflowBacklog = 350_000

// hold reports false for a request that has been held already or is overdue, and when too many are held.
func (a *admission) hold(now time.Time, r *Reservation) bool {
	if r.entry.isLetIn || !now.Before(a.overdueAt(r)) || len(a.held) >= a.pool.config.QueueLength {
		return false
	}
	r.entry.heldAt = now
	if r.entry.previous != nil {
		turn := r.entry.previous.Turn
		turn.State = TurnOutgrown
		a.runs.apply(now, r.entry.previous.rank, turn, false)
	}
	a.held = append(a.held, r)
	return true
}

// letIn ends the holds that it can. Those that it books pass the queue, where another could take their room.
func (a *admission) letIn(now time.Time) {
	if len(a.held) > 0 {
		a.letInWhereThereIsRoom(now)
		a.letInOverflow(now)
		a.letInOverdue(now)
	}
}

func (a *admission) letInWhereThereIsRoom(now time.Time) {
	const maxTries = 64
	slices.SortStableFunc(a.held, a.compareHeld)
	room, tries := a.mostRoom(now), 0
	a.held = slices.DeleteFunc(a.held, func(r *Reservation) bool {
		if r.entry.needs > room || tries == maxTries {
			return false
		}
		tries++
		if a.pool.score(now, r) == nil {
			return true
		}
		if r.entry.fits {
			a.pool.book(now, r)
			room = a.mostRoom(now)
		}
		return r.entry.fits
	})
}

func (a *admission) mostRoom(now time.Time) (most int) {
	for _, w := range a.pool.workers {
		for _, rank := range w.Ranks {
			if !w.onlyPrefills() {
				most = max(most, rank.room(now))
			}
		}
	}
	return most
}

// compareHeld goes by priority, and then by how little of the caches a tenant has for its weight. Of
// one tenant's, the runs that are under way go first and the longest of those, and then new ones by age.
func (a *admission) compareHeld(x, y *Reservation) int {
	used := func(r *Reservation) float64 {
		if at := a.survey.holdingOf(r.request.owner()); at >= 0 {
			return float64(a.survey.holdings[at].tokens) / r.request.owner().Share()
		}
		return 0
	}
	progress := func(r *Reservation) int {
		if r.entry.previous == nil {
			return 0
		}
		return r.entry.previous.Tokens
	}
	order := cmp.Compare(y.request.Priority, x.request.Priority)
	if order == 0 && x.request.Tenant != y.request.Tenant {
		order = cmp.Or(cmp.Compare(used(x), used(y)), cmp.Compare(x.request.Tenant, y.request.Tenant))
	}
	return cmp.Or(order, cmp.Compare(progress(y), progress(x)), x.arrival.Compare(y.arrival))
}

// patience scales the waits for overflow. A longer wait in the queue is for new runs alone.
func (a *admission) patience() time.Duration { return min(a.pool.config.QueueWait, DefaultQueueWait) }

// overflowAt is when the first rank may take a held turn.
func (a *admission) overflowAt(r *Reservation) time.Time {
	if r.entry.previous != nil {
		return r.arrival.Add(a.patience() / 3)
	}
	return a.overdueAt(r).Add(-a.patience() / 10)
}

func (a *admission) overdueAt(r *Reservation) time.Time {
	if r.entry.previous != nil {
		return r.arrival.Add(a.patience() / 10 * 9)
	}
	return r.arrival.Add(a.pool.config.QueueWait / 10 * 9)
}

func (a *admission) letInOverflow(now time.Time) {
	slices.SortStableFunc(a.held, func(x, y *Reservation) int { return a.overflowAt(x).Compare(a.overflowAt(y)) })
	done := 0
	for _, r := range a.held {
		late := now.Sub(a.overflowAt(r))
		if late < 0 || (a.pool.score(now, r) != nil && !a.overflow(now, r, late)) {
			break
		}
		done++
	}
	a.held = slices.Delete(a.held, 0, done)
}

// overflow books the turn that has just been scored on the first rank that is not far behind, among those that it has waited long enough for.
func (a *admission) overflow(now time.Time, r *Reservation, late time.Duration) bool {
	s := &a.pool.scratch
	for i := range s.candidates {
		share := float64(i) / float64(len(s.candidates))
		if late.Seconds() < share*share*a.patience().Seconds()/2 {
			break
		}
		if s.candidates[i].Cost.Queue <= overflowBacklog {
			s.best, r.entry.fits = i, false
			a.pool.book(now, r)
			return true
		}
	}
	return false
}

// letInOverdue hands the queue the turns that have waited nearly as long as any request may. They are then like any other.
func (a *admission) letInOverdue(now time.Time) {
	var overdue []*Reservation
	a.held = slices.DeleteFunc(a.held, func(r *Reservation) bool {
		r.entry.isLetIn = !now.Before(a.overdueAt(r)) || !a.survey.areAgents
		if r.entry.isLetIn {
			overdue = append(overdue, r)
		}
		return r.entry.isLetIn
	})
	for _, r := range overdue {
		r.entry.heldFor = now.Sub(r.entry.heldAt)
		if best := a.pool.score(now, r); best != nil {
			a.pool.enter(now, r, best)
		}
	}
}
