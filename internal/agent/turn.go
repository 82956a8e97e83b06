package agent

import (
	"maps"
	"time"

	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// These are in heartbeats. An agent that lost its turn to an outage listens less long, so that its mirror stays in use.
	listenBeats, formerListenBeats = 2.5, 1.5
	twinAliveBeats                 = 3.5
	// twinMemoryBeats outlasts the time that it takes to notice a dead connection to NATS.
	twinMemoryBeats = 30
	maxTwins        = 256
)

// turn decides which of a worker's agents polls an engine that hands out each event once. The one that polls keeps
// its turn, and otherwise the lowest instance takes it. It is handed the time, and goes by the twins' heartbeats alone.
type turn struct {
	self      string
	heartbeat time.Duration
	twins     map[string]twin // the worker's other agents, by instance

	held      bool
	former    bool      // it was given up only because NATS went away
	listening time.Time // since when twins could be heard
}

type twin struct {
	poller worker.Poller
	heard  time.Time
}

func (t *turn) hear(now time.Time, instance string, poller worker.Poller) {
	t.forget(now)
	if _, known := t.twins[instance]; instance != t.self && (known || len(t.twins) < maxTwins) {
		t.twins[instance] = twin{poller, now}
	}
}

func (t *turn) forget(now time.Time) {
	maps.DeleteFunc(t.twins, func(_ string, other twin) bool { return t.beatsSince(now, other.heard) > twinMemoryBeats })
}

func (t *turn) beatsSince(now, then time.Time) float64 {
	return float64(now.Sub(then)) / float64(t.heartbeat)
}

// review sets held.
func (t *turn) review(now time.Time, connected bool) {
	if !connected || t.listening.IsZero() {
		t.listening = now
		if t.held && len(t.twins) > 0 { // one of them may still be connected, and take over
			t.held, t.former = false, true
		}
		return
	}
	t.forget(now)
	lowest := true
	for instance, other := range t.twins {
		switch {
		case t.beatsSince(now, other.heard) > twinAliveBeats:
		case other.poller == worker.StandbyPoller:
			lowest = lowest && t.self < instance
		case other.poller == worker.SolePoller || !t.held || instance < t.self:
			t.held, t.former = false, false
			return
		}
	}
	listened := t.beatsSince(now, t.listening)
	t.held = t.held || lowest && listened >= listenBeats || t.former && listened >= formerListenBeats
}

// HearTwin takes the status of any agent of this worker.
func (a *Agent) HearTwin(status *worker.Status) {
	if status.URL == a.config.Advertise {
		a.locked(func(now time.Time) { a.turn.hear(now, status.Agent, status.Poller) })
	}
}

// TwinLeft takes the goodbye of any agent of this worker.
func (a *Agent) TwinLeft(instance string) {
	a.locked(func(time.Time) { delete(a.turn.twins, instance) })
}

// poller needs the mutex.
func (s *session) poller() worker.Poller {
	switch {
	case s.config.HearsTwins == nil || !s.polled():
		return worker.SolePoller
	case s.turn.held:
		return worker.ActivePoller
	}
	return worker.StandbyPoller
}

// takeTurn reports whether this agent is to poll now.
func (s *session) takeTurn() (polls bool) {
	if s.config.HearsTwins == nil {
		return true
	}
	var changed bool
	connected := s.config.HearsTwins()
	s.locked(func(now time.Time) {
		before := s.turn.held
		s.turn.review(now, connected)
		polls, changed = s.turn.held, s.turn.held != before
		if !changed {
			return
		}
		for _, r := range s.ranks {
			// What the engine did meanwhile went to another agent, and says nothing of its events.
			r.silence, r.doubtSince = silence{}, now
			r.disconnected(now, nil)
			r.attempted = false
		}
		s.publishIfChanged(now)
	})
	if changed && polls {
		s.log.Info("polling the engine's events, since no other agent does")
	} else if changed {
		s.log.Info("leaving the engine's events to another agent")
	}
	return polls
}
