package router

import (
	"context"
	"io"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	probeTimeout = 3 * time.Second
	// It takes a run of each to change a worker's health, so that one blip does not.
	probeFailuresToEject   = 3
	requestFailuresToEject = 5
	successesToReturn      = 2
	// A worker that fails requests and passes probes sits out this many probes.
	probesAfterRequestFailures = 10
)

// health is the hysteresis between what is seen of a worker and its pool.Health.
type health struct {
	state           pool.Health
	since           time.Time
	probeFailures   int
	requestFailures int
	owed            int // successes still needed to return
}

func (h *health) afterProbe(verdict Verdict) pool.Health {
	if verdict < Failed {
		h.probeFailures = 0
		return h.succeed()
	}
	h.owed = max(h.owed, successesToReturn)
	switch h.probeFailures++; {
	case h.probeFailures < probeFailuresToEject:
		return h.state
	case verdict == Broken:
		return max(h.state, pool.Suspect)
	}
	return pool.Down
}

func (h *health) afterRequest(verdict Verdict) pool.Health {
	switch verdict {
	case Served:
		h.probeFailures, h.requestFailures = 0, 0
		return h.succeed()
	case Unreachable:
		h.owed = successesToReturn
		return pool.Down
	case Failed, Broken:
		if h.requestFailures++; h.requestFailures >= requestFailuresToEject && h.state == pool.Healthy {
			h.owed = probesAfterRequestFailures
			return pool.Suspect
		}
	}
	return h.state
}

func (h *health) succeed() pool.Health {
	if h.owed = max(h.owed-1, 0); h.owed > 0 {
		return h.state
	}
	return pool.Healthy
}

// setHealth needs the model's lock.
func (r *Router) setHealth(w *member, state pool.Health) {
	if state == w.health.state {
		return
	}
	w.Health, w.health.state, w.health.since = state, state, r.now()
	if state == pool.Healthy {
		r.log.Info("worker is healthy again", zap.String("worker", w.Status.ID))
	} else {
		r.log.Warn("worker is unhealthy", zap.String("worker", w.Status.ID), zap.Bool("down", state == pool.Down))
	}
}

// probe asks a worker directly, so that its health does not depend on NATS.
func (r *Router) probe(w *member, url string) {
	url += w.Addressing.HealthPath()
	// The first wait spreads the probes of workers that joined together.
	timer := time.NewTimer(time.Duration(w.InstanceID % uint64(r.config.ProbeInterval)))
	defer timer.Stop()
	for {
		select {
		case <-w.background.Done():
			return
		case <-timer.C:
		}
		verdict := r.probeOnce(w.background, url)
		w.model.mu.Lock()
		if w.background.Err() == nil {
			r.setHealth(w, w.health.afterProbe(verdict))
		}
		pause := r.config.ProbeInterval
		if w.Health == pool.Down {
			pause /= 4
		}
		w.model.mu.Unlock()
		timer.Reset(pause)
	}
}

func (r *Router) probeOnce(ctx context.Context, url string) Verdict {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return Unreachable
	}
	response, err := r.config.HTTP.Do(request)
	if err != nil {
		return JudgeError(err)
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, 1<<16) // so that the connection is used again
	return JudgeStatus(response.StatusCode)
}
