package monitor

import (
	"math"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	// overheadWork is what any request costs before its first token, in units of prefill work.
	overheadWork = 1000
	// leastPrefillPace is an 8B model's on an H100, in seconds for each unit.
	leastPrefillPace = 1.0 / 40000

	// A worker is stalled once it has shown no sign of work for this long, and this many times what its peers would need.
	leastStall, stallFactor = 1500 * time.Millisecond, 3
	// An engine's count of tokens reaches us through a scrape and a heartbeat.
	counterLag = 3 * time.Second
	// trialTokens is the output that a trial is given time for, if it sets no limit.
	trialTokens = 256
)

func (c *conduct) noteLife(now time.Time) {
	if signs := c.signs.Load(); signs != c.seenSigns {
		c.seenSigns, c.lifeAt = signs, now
	}
}

// wasSilentThroughout is true of an attempt that waited long, while its worker showed no sign of work.
func (c *conduct) wasSilentThroughout(a *Attempt) bool {
	return a.listenedFor(a.ended) >= time.Second && !c.lifeAt.After(a.sent)
}

// stalled returns the open attempts that would do better on another worker.
func (c *conduct) stalled(now time.Time) (stalled []*Attempt) {
	m, quiet := c.monitor, now.Sub(c.lifeAt)
	// A worker that has closed its port to shut down still finishes what it has, and shows that.
	lost := m.health.state != pool.Healthy || (c.ejectedFor != nil && c.ejectedFor.verdict == Silent && !c.lifeAt.After(c.ejectedFor.sent))
	if len(c.open) == 0 || (!m.worker.Status.Asleep && quiet < time.Second) {
		return nil
	}
	patience, known := c.patience(now)
	for _, a := range c.open {
		overdue := known && !a.hasOutput() && min(quiet, a.listenedFor(now)) > patience
		if overdue || m.worker.Status.Asleep || (lost && !a.Trial && a.sent.Before(m.judgedAt)) {
			stalled = append(stalled, a)
		}
	}
	return stalled
}

// patience is how long a working engine could show no sign, if it did its open attempts one after another.
func (c *conduct) patience(now time.Time) (_ time.Duration, known bool) {
	m, g := c.monitor, c.group
	if now.Sub(g.peerDelivered(m)) > evidenceLife {
		return 0, false
	}
	var prefill, answers float64 // seconds
	for _, a := range c.open {
		if !a.hasOutput() {
			prefill += (a.Work + overheadWork) * max(g.prefillPace.value, leastPrefillPace)
		}
		if !a.Streamed && !a.Prefill {
			answers += g.answerSeconds(a)
		}
	}
	if counted := m.worker.Status.TokensDone > 0 && !m.AgentIsSilent(now); counted {
		answers = min(answers, counterLag.Seconds()/stallFactor)
	}
	patience := leastStall.Seconds() + stallFactor*(prefill+answers)
	if c.hasOthersWork() { // of which less shows
		patience *= 3
	}
	return time.Duration(min(patience, evidenceLife.Seconds()) * float64(time.Second)), !math.IsInf(answers, 1)
}

// answerSeconds is how long an unstreamed answer may take, of which nothing shows until its end. It is infinite if unknown.
func (g *Group) answerSeconds(a *Attempt) float64 {
	tokens := a.MaxTokens
	if tokens == 0 && a.Trial {
		tokens = trialTokens
	}
	if tokens == 0 || g.answerPace.value == 0 {
		return math.Inf(1)
	}
	return float64(tokens) * g.answerPace.value
}
