package scheduler

import "time"

// A flow with so many waiters is a flood.
const floodLength = 16

// overtakes reports whether a quiet tenant's request may pass a flood and go to a rank that is not yet open. In the
// queue, the flood would take each rank that opened while the request was waiting for another.
func (q *Queue[T]) overtakes(now time.Time, owner Owner, rank *Rank) bool {
	const slack = 2 * openBacklog
	isFlooded := false
	for _, f := range q.flows {
		if f.Tenant != owner.Tenant || f.Priority != owner.Priority {
			if f.Priority > owner.Priority && len(f.waiters) > 0 {
				return false
			}
			isFlooded = isFlooded || (len(f.waiters) >= floodLength && f.Tenant != owner.Tenant)
		} else if len(f.waiters) > 0 || f.served > q.leastServed(f.Priority)+slack/owner.Share() {
			return false
		}
	}
	if !isFlooded || rank.isAtLimit(now) {
		return false
	}
	longest := 0.0
	for _, r := range rank.reservations {
		longest = max(longest, r.load.Prefill)
	}
	return q.scheduler.fleet.queued(now, rank) <= longest+slack // so that many quiet tenants do not make a flood of their own
}

// awaitsOvertaker keeps a flood out of the step that ends a quiet tenant's prefill, which would then take a whole chunk's time.
func (s *Rank) awaitsOvertaker(now time.Time) bool {
	r := s.overtaker
	return r != nil && r.rank != nil && r.load.Prefill > 0 && now.Before(r.lateAt)
}
