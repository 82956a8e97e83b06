// Package monitor judges the workers of one model: their health, their conduct against each other,
// their problems, and how far their events can be trusted.
//
// A Monitor takes observations and the time, and sets its pool.Worker's Health, Busy, Ceiling, Stale, PeerTier and TransfersFail.
// Whatever else must be done comes out as Actions. It does no I/O, and needs its pool and its Group to itself.
package monitor

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// SilenceLimit is how long an agent, which beats once a second, may be unheard before its events count as cut off.
const SilenceLimit = 3500 * time.Millisecond

// Surroundings is what a Monitor must ask of the router.
type Surroundings struct {
	// LastEviction returns when any worker last lost one of these blocks, or the zero time.
	LastEviction func(keys []block.Key) time.Time
	// MayRender reports whether engines can tokenize for the router.
	MayRender func(now time.Time) bool
}

// Actions is what the owner must do after a call on a Monitor.
type Actions struct {
	Distrust []*pool.Rank // their mirrors are wrong, and their agents must drop them
	TrySalts *SaltTrial
	Log      []LogLine
}

// LogLine is a message about the worker, with names and values in turn.
type LogLine struct {
	Warning bool
	Message string
	Fields  []any
}

// Monitor is the judgement of one worker.
type Monitor struct {
	worker       *pool.Worker
	surroundings Surroundings
	joined       time.Time
	heard        time.Time // the last status over NATS
	behindSince  time.Time // zero while the router's mirror is level with the agent's
	modeLogged   bool
	left         bool
	judgedAt     time.Time // when its pool.Health last changed
	tokensDone   uint64

	health      health
	conduct     conduct
	predictions predictions
	salts       salts
	transfers   transfers
	pulls       pulls
	problems    []worker.Problem
	actions     Actions
}

// New starts to judge a worker that has just joined.
func New(now time.Time, w *pool.Worker, group *Group, surroundings Surroundings) *Monitor {
	m := &Monitor{worker: w, surroundings: surroundings, joined: now, health: health{since: now}}
	m.conduct.monitor, m.conduct.group = m, group
	group.monitors = append(group.monitors, m)
	return m
}

// Leave takes a worker out of its group. Its open attempts must still be ended.
func (m *Monitor) Leave() {
	g, isThis := m.conduct.group, func(other *Monitor) bool { return other == m }
	m.left, g.monitors, g.ejected = true, slices.DeleteFunc(g.monitors, isThis), slices.DeleteFunc(g.ejected, isThis)
}

// WorkerID is the worker that is judged.
func (m *Monitor) WorkerID() string { return m.worker.Status.ID }

// TakeActions returns what has come up since it was last called.
func (m *Monitor) TakeActions() Actions {
	actions := m.actions
	m.actions = Actions{}
	return actions
}

func (m *Monitor) log(warning bool, message string, fields ...any) {
	m.actions.Log = append(m.actions.Log, LogLine{warning, message, fields})
}

// Heard notes a status that came over NATS.
func (m *Monitor) Heard(now time.Time) {
	if done := m.worker.Status.TokensDone; done != m.tokensDone {
		if done > 0 && m.tokensDone > 0 {
			m.Working()
		}
		m.tokensDone = done
	}
	m.heard = now
}

// Working notes a sign that the engine computes, such as output or an event. Any goroutine may call it, without the lock.
func (m *Monitor) Working() { m.conduct.signs.Add(1) }

// Times returns when the worker joined, and when its agent was last heard.
func (m *Monitor) Times() (joined, heard time.Time) { return m.joined, m.heard }

// AgentIsSilent is true while the agent is unheard, also before its first heartbeat.
func (m *Monitor) AgentIsSilent(now time.Time) bool { return now.Sub(m.heard) > SilenceLimit }

// AgentIsLost is AgentIsSilent for an agent that has had time to be heard.
func (m *Monitor) AgentIsLost(now time.Time) bool {
	return m.AgentIsSilent(now) && now.Sub(m.joined) > SilenceLimit
}

// IsGone tells a dead worker from one that is only cut off from NATS.
func (m *Monitor) IsGone(now time.Time) bool {
	patience := 10 * time.Second
	if m.health.state == pool.Suspect {
		patience = time.Minute
	}
	return m.health.state != pool.Healthy && now.Sub(m.health.since) > patience && now.Sub(m.heard) > patience
}

// Problems lists the worker's problems as of the last review. The slice never changes.
func (m *Monitor) Problems() []worker.Problem { return m.problems }

// Probed takes the result of a health probe.
func (m *Monitor) Probed(now time.Time, verdict Verdict) {
	m.setHealth(now, m.health.afterProbe(verdict))
}

// Ejections counts how often the worker has been ejected.
func (m *Monitor) Ejections() uint64 { return m.conduct.ejections }

// StartTrial notes that a request has been booked to try the ejected worker.
func (m *Monitor) StartTrial(now time.Time) { m.conduct.startTrial(now) }

// Sent opens an attempt.
func (m *Monitor) Sent(now time.Time, a *Attempt) { m.conduct.sent(now, a) }

// FirstOutput notes that a streamed attempt has begun to answer.
func (m *Monitor) FirstOutput(now time.Time, a *Attempt) {
	if a.monitor != nil && !a.hasOutput() {
		m.conduct.delivered(now, a, 0)
		m.worker.Busy = false
	}
}

// Ended takes the end of an attempt, with what had been predicted of it and what the engine reported.
// Of a refusal, it reports whether another worker might accept the request.
func (m *Monitor) Ended(now time.Time, a *Attempt, verdict Verdict, result *Result) (worthRetrying bool) {
	if a.monitor != nil {
		m.conduct.ended(now, a, verdict, result.Usage.Output)
	}
	if m.left {
		return true
	}
	m.worker.Busy = now.Before(m.conduct.busyUntil)
	m.setHealth(now, m.health.afterRequest(verdict))
	m.suspectSalts(now, result)
	if m.predictions.compare(now, result) {
		m.Review(now)
	}
	return verdict == Rejected && m.conduct.mayBeOwnRefusal(now, a)
}

// Tick does what depends on time alone, and returns the open attempts that would do better on another worker.
func (m *Monitor) Tick(now time.Time) (stalled []*Attempt) {
	m.conduct.tick(now)
	stalled = m.conduct.stalled(now)
	m.worker.Busy = now.Before(m.conduct.busyUntil) || len(stalled) > 0
	return stalled
}

func (m *Monitor) setHealth(now time.Time, state pool.Health) {
	if state != m.health.state {
		m.health.state, m.health.since, m.judgedAt = state, now, now
		m.Review(now)
	}
}

// reviewHealth sets the worker's health, and raises the problem that explains it.
func (m *Monitor) reviewHealth(now time.Time, raise raiser) {
	state := m.health.state
	if state != pool.Healthy {
		cause, fix := m.health.describe()
		raise(worker.Down, worker.Exact, cause, fix)
	}
	if m.worker.Status.Asleep {
		state = max(state, pool.Ejected)
		raise(worker.Asleep, worker.Exact, "the engine says that it is asleep, so it would hold every request", "wake it with POST /wake_up")
	}
	if m.conduct.ejectedFor != nil {
		state = max(state, pool.Ejected)
		cause, fix := m.conduct.describe()
		raise(worker.Ejected, worker.Exact, cause, fix)
	}
	if state == m.worker.Health {
		return
	}
	m.worker.Health, m.judgedAt = state, now
	if state == pool.Healthy {
		m.log(false, "worker is healthy again")
	} else {
		m.log(true, "worker is unhealthy", "down", state == pool.Down)
	}
}
