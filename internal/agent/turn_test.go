package agent

import (
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// twinSet runs turns in virtual time. Each beats once a second, and at once when its turn changes.
type twinSet struct {
	now   time.Time
	turns map[string]*turn
	cut   map[string]bool
}

func (s *twinSet) start(name string) {
	s.turns[name] = &turn{self: name, heartbeat: time.Second, twins: map[string]twin{}}
}

func (s *twinSet) requireAfter(t *testing.T, seconds int, when, want string) {
	t.Helper()
	var pollers string
	for step := range 10 * seconds {
		s.now, pollers = s.now.Add(time.Second/10), ""
		for name, own := range s.turns {
			before := own.held
			own.review(s.now, !s.cut[name])
			for other := range s.turns {
				if (step%10 == 0 || own.held != before) && !s.cut[name] && !s.cut[other] {
					s.turns[other].hear(s.now, name, map[bool]worker.Poller{true: worker.ActivePoller, false: worker.StandbyPoller}[own.held])
				}
			}
		}
		for name, own := range s.turns {
			if own.held {
				pollers += name
			}
		}
		if len(pollers) > 1 {
			t.Fatalf("%s: %s all poll", when, pollers)
		}
	}
	if pollers != want {
		t.Fatalf("%s: %q polls, want %q", when, pollers, want)
	}
}

func TestOneTwinPolls(t *testing.T) {
	s := &twinSet{now: time.Unix(1, 0), turns: map[string]*turn{}}
	s.start("b")
	s.start("c")
	s.requireAfter(t, 4, "two start together", "b")
	s.start("a")
	s.requireAfter(t, 6, "a lower one joins", "b")
	s.cut = map[string]bool{"a": true, "b": true, "c": true}
	s.requireAfter(t, 60, "NATS is down", "")
	s.cut = nil
	s.requireAfter(t, 6, "NATS is back", "b")
	s.cut = map[string]bool{"b": true}
	s.requireAfter(t, 5, "the poller is cut off", "a")
	s.cut = nil
	s.requireAfter(t, 6, "it is back", "a")
	delete(s.turns, "a")
	s.requireAfter(t, 5, "the poller dies", "b")
	delete(s.turns, "c")
	s.requireAfter(t, 40, "it is alone", "b")
	s.cut = map[string]bool{"b": true}
	s.requireAfter(t, 10, "it is alone, and NATS is down", "b")
	s.cut = nil
	s.turns["b"].hear(s.now, "sidecar", worker.SolePoller)
	s.requireAfter(t, 1, "an agent that takes no turns appears", "")
}
