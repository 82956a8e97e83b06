package router

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const probeTimeout = 2500 * time.Millisecond

// probeInterval is for a worker that nothing is known against, in a model with so many. Probes would take most of a large fleet's idle CPU.
func (e *environment) probeInterval(workers int) time.Duration {
	const maxInAnInterval = 500
	return e.config.ProbeInterval * time.Duration(max(workers, maxInAnInterval)) / maxInAnInterval
}

func (w *member) isInDoubt(now time.Time) bool {
	return w.Health != pool.Healthy || w.monitor.AgentIsSilent(now)
}

// hastenProbe ends a long pause once there is reason to.
func (w *member) hastenProbe(now time.Time) {
	if w.probesSeldom && w.isInDoubt(now) {
		w.probesSeldom = false
		select {
		case w.probeSoon <- struct{}{}:
		default:
		}
	}
}

// probe asks a worker directly, so that its health does not depend on NATS. It takes the model's lock itself.
func (w *member) probe(url string, interval time.Duration) {
	url += w.Addressing.HealthPath()
	// The first wait spreads the probes of workers that joined together.
	timer := time.NewTimer(time.Duration(w.InstanceID % uint64(interval)))
	defer timer.Stop()
	for {
		select {
		case <-w.watched.Done():
			return
		case <-timer.C:
		case <-w.probeSoon:
		}
		verdict := w.probeOnce(url)
		w.model.mu.Lock()
		if w.watched.Err() == nil {
			w.monitor.Probed(w.now(), verdict)
			w.act()
		}
		pause := w.config.ProbeInterval
		if w.Health == pool.Down || verdict == monitor.Broken {
			pause /= 4
		} else if verdict < monitor.Failed && !w.isInDoubt(w.now()) {
			pause = w.probeInterval(len(w.model.members))
		}
		w.probesSeldom = pause > w.config.ProbeInterval
		w.model.mu.Unlock()
		timer.Reset(pause)
	}
}

func (w *member) probeOnce(url string) monitor.Verdict {
	ctx, cancel := context.WithTimeout(w.watched, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return monitor.Unreachable
	}
	response, err := w.config.HTTP.Do(request)
	if err != nil {
		return monitor.JudgeError(err)
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, 1<<16) // so that the connection is used again
	return monitor.JudgeStatus(response.StatusCode)
}
