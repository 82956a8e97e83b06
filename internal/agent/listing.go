package agent

import "time"

// SetDraining has every router that follows this agent send its worker no new requests, or undoes that.
func (a *Agent) SetDraining(draining bool) {
	a.locked(func(time.Time) { a.draining = draining })
	a.Notify()
}

// DownFor is the time since the engine last answered, or 0 if it answered the latest check.
func (a *Agent) DownFor(now time.Time) time.Duration {
	a.mu.Lock()
	defer a.unlock()
	if a.session != nil && !a.session.down {
		return 0
	}
	return now.Sub(a.answered)
}
