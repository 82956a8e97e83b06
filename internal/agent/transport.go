package agent

import (
	"context"
	"errors"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/zmq"
)

const (
	dialTimeout = 5 * time.Second
	// replyTimeout bounds the wait for each reply of a replay. An idle engine answers in about 100 ms.
	replyTimeout = 3 * time.Second
	minRedial    = 20 * time.Millisecond
	// pollEvery is the pause after a poll that brought nothing.
	pollEvery = 20 * time.Millisecond
)

// subscribe keeps a subscription to the rank's events until ctx ends.
func (r *rank) subscribe(ctx context.Context) {
	s := r.session
	for pause := minRedial; ; pause = min(2*pause, s.config.Heartbeat/2) {
		began := time.Now()
		err := r.listen(ctx)
		if ctx.Err() != nil {
			return
		}
		s.locked(func(now time.Time) { r.disconnected(now, err) })
		if time.Since(began) > s.config.Heartbeat {
			pause = minRedial
		}
		if !sleep(ctx, pause) {
			return
		}
	}
}

func dial(ctx context.Context, connect func(context.Context, string) (*zmq.Conn, error), endpoint string) (*zmq.Conn, func(), error) {
	dialing, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	conn, err := connect(dialing, endpoint)
	if err != nil {
		return nil, nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	return conn, func() { stop(); _ = conn.Close() }, nil
}

// listen returns why one subscription ended.
func (r *rank) listen(ctx context.Context) error {
	s := r.session
	conn, hangUp, err := dial(ctx, zmq.Subscribe, r.stream.Events)
	if err != nil {
		return err
	}
	defer hangUp()
	same := r.sameProcess(ctx)
	s.locked(func(now time.Time) { r.connected(now, same, hangUp) })
	for {
		frames, err := conn.Receive()
		if err != nil {
			return err
		}
		message, err := engine.ParseFrames(frames)
		s.locked(func(now time.Time) {
			if err != nil {
				r.feed.Garbled(err)
			} else {
				r.feed.Receive(now, message)
			}
			r.changed(now)
		})
	}
}

// sameProcess reports whether the engine says that it has run since the last subscription.
func (r *rank) sameProcess(ctx context.Context) bool {
	var started float64
	r.session.locked(func(time.Time) {
		if r.connection > 0 {
			started = r.session.started
		}
	})
	if started == 0 {
		return false
	}
	vitals, err := r.session.observe(ctx)
	return err == nil && vitals.Started == started
}

// serveReplays runs the replays that the feed asks for, over one connection for as long as they end well.
func (r *rank) serveReplays(ctx context.Context) {
	var conn *zmq.Conn
	hangUp := func() {}
	defer func() { hangUp() }()
	for {
		var from uint64
		select {
		case <-ctx.Done():
			return
		case from = <-r.replay:
		}
		var err error
		if conn == nil {
			conn, hangUp, err = dial(ctx, zmq.DialDealer, r.stream.Replay)
		}
		if err == nil {
			err = r.fetch(conn, from)
		}
		if err != nil {
			if conn != nil {
				hangUp() // replies to this request must not be taken for the next one's
			}
			conn, hangUp = nil, func() {}
		}
		if ctx.Err() != nil {
			return
		}
		r.session.locked(func(now time.Time) {
			if !errors.Is(err, errAbandoned) {
				r.replayError = err
			}
			r.feed.ReplayEnded(now, err == nil)
			r.changed(now)
		})
	}
}

var errAbandoned = errors.New("the feed has no use for the rest of the replay")

func (r *rank) fetch(conn *zmq.Conn, from uint64) error {
	if err := errors.Join(conn.SetDeadline(time.Now().Add(replyTimeout)), conn.Send(engine.ReplayRequest(from)...)); err != nil {
		return err
	}
	for {
		frames, err := conn.Receive()
		if err != nil {
			return err
		}
		message, err := engine.ParseFrames(frames)
		if err != nil || message.Sequence == engine.EndOfReplay {
			return err
		}
		var useful bool
		r.session.locked(func(now time.Time) {
			useful = r.feed.Replayed(now, message)
			r.changed(now)
		})
		if !useful {
			return errAbandoned
		}
		if err := conn.SetDeadline(time.Now().Add(replyTimeout)); err != nil {
			return err
		}
	}
}

// poll takes every rank's events from an engine that hands them out over HTTP.
// The engine keeps them until they are taken, so the sequence shows any loss or restart.
func (s *session) poll(ctx context.Context, poller engine.Poller) {
	for {
		pause := min(pollEvery, s.config.Heartbeat)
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
