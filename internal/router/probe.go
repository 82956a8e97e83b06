package router

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const probeTimeout = 3 * time.Second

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
