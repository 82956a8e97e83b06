package scheduler

import (
	"math"
	"time"
)

// A usage is what this replica has booked on a rank in the last minute or so.
type usage struct {
	work, newTokens float64 // both fade by a factor of e in usageSeconds
	at              time.Time
}

const usageSeconds = 60

func (u *usage) add(now time.Time, work, newTokens float64) {
	left := math.Exp(-max(now.Sub(u.at).Seconds(), 0) / usageSeconds)
	*u = usage{u.work*left + work, u.newTokens*left + newTokens, now}
}

// SetUsualPause says how long conversations pause between turns, which is how long a cache must keep them; 0 if unknown.
func (s *Scheduler) SetUsualPause(pause time.Duration) { s.fleet.usualPause = pause }

// surveyScarcity sets how far a second copy of a prefix hurts others, from 0.1 to 1. That is little
// while the fleet has time to spare for prefill, and its caches keep a prompt for well over the usual pause.
func (e *estimates) surveyScarcity(now time.Time, ranks []*Rank) {
	const busyShare, least = 0.7, 0.1
	var own, all float64
	for _, rank := range ranks {
		own, all = own+float64(rank.own.Requests), all+float64(rank.own.Requests+rank.peers.Requests)
	}
	e.replicas += ((all+1)/(own+1) - e.replicas) * averageWeight
	var busy, churn float64
	for _, rank := range ranks {
		rank.usage.add(now, 0, 0)
		busy += e.replicas * rank.usage.work / usageSeconds / e.speedOf(rank)
		if rank.cacheSize == 0 || e.usualPause == 0 {
			churn++ // for all that is known
			continue
		}
		turnover := e.turnover(rank)
		churn += min(turnover*turnover, 1)
	}
	count := float64(len(ranks))
	load := busy / count / busyShare
	e.scarcity = min(max(load*load, churn/count, least), 1)
}

// turnover is how many times over new tokens fill a rank's cache, whose size must be known, in the time that a prefix stays live.
func (e *estimates) turnover(rank *Rank) float64 {
	return e.turnoverOf(rank.usage.newTokens / float64(rank.cacheSize))
}

func (e *estimates) turnoverOf(churn float64) float64 {
	longLife := max(2*e.usualPause.Seconds(), 45)
	return e.replicas * churn / usageSeconds * longLife
}

// hasRoomFor reports whether a request would push only prefixes that are no longer live out of the candidate's cache.
func (e *estimates) hasRoomFor(c *Candidate) bool {
	rank := c.Rank
	return rank.cacheSize > 0 && e.turnover(rank)+float64(c.ActiveTokens+rank.peers.Context)/float64(rank.cacheSize) <= 1
}
