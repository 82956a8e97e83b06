package agent

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
)

// pollEvery is the pause after a poll that brought nothing.
const pollEvery = 20 * time.Millisecond

// poll takes every rank's events from an engine that hands them out over HTTP.
// The engine keeps them until they are taken, so the sequence shows any loss or restart.
func (s *session) poll(ctx context.Context, poller engine.Poller) {
	for {
		pause := min(pollEvery, s.config.Heartbeat)
		for !s.takeTurn() {
			if !sleep(ctx, min(tickEvery, s.config.Heartbeat)) {
				return
			}
		}
		asking, cancel := context.WithTimeout(ctx, askTimeout)
		err := poller.Poll(asking, s.client, func(number int, message engine.Message) {
			pause = 0
			s.locked(func(now time.Time) {
				s.pollAnswered(now)
				if number < 0 || number >= len(s.ranks) {
					s.strayRanks = true
					return
				}
				s.ranks[number].feed.Receive(now, message)
				s.ranks[number].changed(now)
			})
		})
		cancel()
		if ctx.Err() != nil {
			return
		}
		s.locked(func(now time.Time) {
			if err == nil {
				s.pollAnswered(now)
				return
			}
			pause = s.config.Heartbeat / 4
			for _, r := range s.ranks {
				r.disconnected(now, err)
			}
		})
		if !sleep(ctx, pause) {
			return
		}
	}
}

func (s *session) pollAnswered(now time.Time) {
	for _, r := range s.ranks {
		if r.hangUp == nil {
			r.connected(now, true, func() {})
		}
	}
}
