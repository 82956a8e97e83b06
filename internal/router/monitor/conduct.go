package monitor

import (
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	// A strike is a request that the worker failed and a peer then served. Each request that the worker serves
	// takes a twentieth off its strikes, so it is ejected if it fails more than about one in six.
	strikesToEject = 4
	strikeFade     = 0.95

	// Streams that break and cannot be resumed have no second opinion. They eject a worker only if it breaks most, and its peers few.
	breakWeight, breakRateToEject, breakRatioToEject = 1.0 / 12, 0.55, 4

	firstTrialPause, maxTrialPause = time.Second, 15 * time.Second
	trialsToReturn                 = 3
	// With no traffic there are no trials, so a worker returns once one has been due for this long.
	trialWait = 30 * time.Second

	firstBusyPause, maxBusyPause = 100 * time.Millisecond, time.Second
)

// conduct judges a worker by what it does with requests.
type conduct struct {
	monitor *Monitor
	group   *Group
	open    []*Attempt

	// signs counts what shows the engine at work, from any goroutine. lifeAt is when it was last seen to grow.
	signs       atomic.Uint64
	seenSigns   uint64
	lifeAt      time.Time
	deliveredAt time.Time

	strikes   float64
	struckAt  time.Time
	breakRate float64

	refusals      int // in a row
	refusingSince time.Time
	busyUntil     time.Time
	busyPause     time.Duration

	ejectedFor *Attempt // nil unless it is ejected
	ejections  uint64
	returnedAt time.Time
	trialAt    time.Time
	trialPause time.Duration
	passes     int
}

func (c *conduct) sent(now time.Time, a *Attempt) {
	a.monitor, a.sent = c.monitor, now
	c.open = append(c.open, a)
	c.group.open++
}

func (c *conduct) startTrial(now time.Time) {
	c.trialPause = min(2*c.trialPause, maxTrialPause)
	c.trialAt = now.Add(c.trialPause)
}

// delivered takes an attempt's first output, or its whole answer if it is not streamed.
func (c *conduct) delivered(now time.Time, a *Attempt, outputTokens int) {
	a.firstOutput = now
	c.lifeAt, c.deliveredAt, c.refusals, c.busyUntil, c.busyPause = now, now, 0, time.Time{}, 0
	c.strikes *= strikeFade
	g, took := c.group, now.Sub(a.sent)
	g.noteDelivery(now, c.monitor)
	switch {
	case a.Pulls:
	case a.Streamed || a.Prefill:
		g.prefillPace.add(now, took.Seconds()/(a.Work+overheadWork))
	default:
		g.answerPace.add(now, took.Seconds()/float64(max(outputTokens, 1)))
	}
	c.outdo(now, a, func(failed *Attempt) bool { return !failed.hasOutput() })
}

// outdo blames the workers of those earlier attempts that this one has now done better than, and counts a passed trial.
func (c *conduct) outdo(now time.Time, a *Attempt, passed func(failed *Attempt) bool) {
	for _, failed := range a.Earlier {
		if failed.monitor != nil && failed.monitor != c.monitor && passed(failed) {
			delete(c.group.unanswered.entries, failed.Hash)
			if !failed.blamed && failed.isLike(a) {
				failed.blamed = true
				failed.monitor.conduct.blame(now, failed, a.firstOutput.Sub(a.sent))
			}
		}
	}
	if cause := c.ejectedFor; cause != nil && passed(cause) && a.sent.After(cause.ended) && a.Endpoint.RunsModel() == cause.Endpoint.RunsModel() {
		c.passes, c.trialAt = c.passes+1, now
		if c.passes >= trialsToReturn {
			c.readmit(now)
		}
	}
}

func (c *conduct) ended(now time.Time, a *Attempt, verdict Verdict, outputTokens int) {
	if i := slices.Index(c.open, a); i >= 0 {
		c.open = slices.Delete(c.open, i, i+1)
		c.group.open--
	}
	c.group.noteRoute(now, a)
	a.ended, a.verdict, a.signature, a.Message = now, verdict, signatureOf(a.Status, a.Message), nil
	c.noteLife(now)
	switch {
	case verdict == Served:
		if !a.hasOutput() {
			c.delivered(now, a, outputTokens)
		}
		c.breakRate *= 1 - breakWeight
		c.outdo(now, a, (*Attempt).hasOutput)
	case a.Pinned:
	case a.asksForLess():
		// A refusal frees the worker's load at once, which must not make it the cheapest.
		c.busyPause = min(max(2*c.busyPause, firstBusyPause), maxBusyPause)
		c.busyUntil = now.Add(c.busyPause)
	case verdict == Rejected:
		c.refused(now, a)
	case verdict == Abandoned && !a.hasOutput() && c.wasSilentThroughout(a):
		a.verdict = Silent
		c.group.unanswered.put(now, a.Hash, a)
	case verdict >= Failed && a.hasOutput():
		c.breakRate += breakWeight * (1 - c.breakRate)
		if c.breakRate > breakRateToEject && c.breakRate > breakRatioToEject*c.group.peersBreakRate(now, c.monitor) {
			c.eject(now, a)
		}
	}
	a.Earlier = nil
}

func (c *conduct) refused(now time.Time, a *Attempt) {
	if c.refusals == 0 {
		c.refusingSince = now
	}
	c.refusals++
	for _, earlier := range a.Earlier {
		if earlier.signature == a.signature && earlier.monitor != c.monitor {
			c.group.sharedRefusals.put(now, a.signature, struct{}{})
		}
	}
	if !c.group.peersAccept(now, c.monitor) { // so it was not retried
		c.group.unanswered.put(now, a.Hash, a)
	}
}

// mayBeOwnRefusal reports whether peers might accept what the worker has refused.
func (c *conduct) mayBeOwnRefusal(now time.Time, a *Attempt) bool {
	const suspiciousRun = 3
	g := c.group
	if _, shared := g.sharedRefusals.get(now, a.signature); shared && !a.Trial {
		return c.refusals >= suspiciousRun && g.peerDelivered(c.monitor).After(c.refusingSince)
	}
	// After a 404, our view of its models or adapters may be stale.
	return a.Trial || g.peersAccept(now, c.monitor) || a.Status == http.StatusNotFound
}

// blame takes a failure that a peer has not shared. took is how long the peer needed for its first output.
func (c *conduct) blame(now time.Time, a *Attempt, took time.Duration) {
	weight := 1.0
	c.noteLife(now)
	switch {
	case a.Pinned || a.verdict < Rejected || a.verdict == Unreachable || a.ended.Before(c.returnedAt):
		return
	case a.mayLackRoute(), a.asksForLess() && !c.isIdle(a):
		return
	case a.verdict == Silent && !a.hasOutput():
		if 2*took > a.ended.Sub(a.sent) || c.lifeAt.After(a.sent) {
			return
		}
		weight = strikesToEject // it has shown no sign of work since
	}
	if now.Sub(c.struckAt) > memoryLife {
		c.strikes = 0
	}
	c.strikes, c.struckAt, c.passes = c.strikes+weight, now, 0
	if c.strikes >= strikesToEject {
		c.eject(now, a)
	}
}

// isIdle tells a worker that refuses although it has nothing to do from one that is full.
func (c *conduct) isIdle(refused *Attempt) bool {
	const answerTime = 50 * time.Millisecond
	accepted := slices.ContainsFunc(c.open, func(a *Attempt) bool { return a.sent.Before(refused.ended.Add(answerTime)) })
	return !accepted && refused.sent.Sub(c.lifeAt) > time.Second && !c.hasOthersWork()
}

func (c *conduct) hasOthersWork() bool {
	w := c.monitor.worker
	for number, rank := range w.Ranks {
		if rank.Load().PeerRequests() > 0 || w.Status.Ranks[number].Requests > len(c.open) {
			return true
		}
	}
	return false
}

func (c *conduct) eject(now time.Time, cause *Attempt) {
	if c.ejectedFor != nil || c.monitor.left || !c.group.mayEject(c.monitor) {
		return
	}
	// A worker that fails again soon after its return keeps its longer pause.
	if now.Sub(c.returnedAt) > memoryLife {
		c.trialPause = firstTrialPause
	}
	c.ejectedFor, c.passes, c.trialAt = cause, 0, now.Add(c.trialPause)
	c.ejections, cause.Ejected = c.ejections+1, true
	c.group.ejected = append(c.group.ejected, c.monitor)
	c.monitor.Review(now)
}

func (c *conduct) readmit(now time.Time) {
	c.group.ejected = slices.DeleteFunc(c.group.ejected, func(m *Monitor) bool { return m == c.monitor })
	c.ejectedFor, c.returnedAt, c.strikes, c.breakRate = nil, now, 0, 0
	c.monitor.Review(now)
}

func (c *conduct) tick(now time.Time) {
	c.noteLife(now)
	if c.ejectedFor != nil && now.Sub(c.trialAt) > trialWait && c.monitor.health.state == pool.Healthy {
		c.readmit(now)
	}
}

// describe quotes nothing of the engine's message, which may hold a prompt.
func (c *conduct) describe() (cause, fix string) {
	const returns = "; it gets trial requests, and returns by itself once it serves them"
	switch a := c.ejectedFor; {
	case a.verdict == Silent:
		return fmt.Sprintf("it accepts requests to %s and sends no output, while its peers serve them", a.Endpoint),
			"see the engine's log for a stuck step or a lost GPU, and restart it" + returns
	case a.hasOutput() || a.Status == 0:
		return fmt.Sprintf("it breaks off its answers to %s, and its peers do not", a.Endpoint),
			"see the engine's log, and any proxy in front of it" + returns
	case a.asksForLess():
		return fmt.Sprintf("it answers %s with %d although it is idle, while its peers serve the same requests", a.Endpoint, a.Status),
			"check its limits on queued requests, and any rate limiter in front of it" + returns
	case a.verdict == Rejected:
		return fmt.Sprintf("it refuses with %d requests to %s that its peers accept", a.Status, a.Endpoint),
			"compare its flags, version and API key with its peers'; pin a request to it to read its answer" + returns
	}
	return fmt.Sprintf("it fails requests to %s with error %d, and its peers serve them", c.ejectedFor.Endpoint, c.ejectedFor.Status),
		"see the engine's log, and restart it" + returns
}
