package agent

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/zmq"
)

const (
	dialTimeout = 5 * time.Second
	minRedial   = 20 * time.Millisecond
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
		zmq.Recycle(frames)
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

// connected says that events now flow. HangUp ends the subscription without blocking.
func (r *rank) connected(now time.Time, sameProcess bool, hangUp func()) {
	r.connection++
	r.attempted, r.hangUp, r.linkError = true, hangUp, nil
	r.feed.Connected(now, sameProcess)
	r.changed(now)
	signal(r.session.recheck)
}

func (r *rank) disconnected(now time.Time, why error) {
	if r.hangUp != nil {
		signal(r.session.recheck)
	}
	r.attempted, r.hangUp, r.linkError = true, nil, why
	r.feed.Disconnected()
	r.changed(now)
}
