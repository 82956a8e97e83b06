package agent

import (
	"context"
	"errors"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/zmq"
)

// replyTimeout bounds the wait for each reply of a replay. An idle engine answers in about 100 ms.
const replyTimeout = 3 * time.Second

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
		zmq.Recycle(frames) // a quiet engine repeats its last batch at each probe
		if !useful {
			return errAbandoned
		}
		if err := conn.SetDeadline(time.Now().Add(replyTimeout)); err != nil {
			return err
		}
	}
}
