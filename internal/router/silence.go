package router

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// So many prompts with new blocks, and no event for any, are no accident.
	silentMisses = 8
	// Their events, and the heartbeat that counts them, get this long to arrive.
	silenceGrace = 3 * time.Second
)

// silence notices from responses that a worker's events have stopped. An agent notices
// it too, but only where the engine has counters for it.
type silence struct {
	events    worker.EventCounts
	changedAt time.Time
	misses    int
	provenAt  time.Time // when misses reached silentMisses
}

// count takes a served request. One that was booked before the latest event may have caused that event.
func (s *silence) count(now time.Time, v *Reservation, usage openai.Usage) {
	cached := usage.Cached
	if !usage.HasCached {
		if cached = v.CachedTokens; v.PromptTokens != usage.Prompt || v.Mode != worker.Exact {
			return // what the engine computed cannot be told
		}
	}
	// One block may be the last of a prompt that was cached whole.
	if v.Mode != worker.Predicted && v.bookedAt.After(s.changedAt) && usage.Prompt-cached >= 2*v.Target.Worker.BlockSize {
		if s.misses++; s.misses == silentMisses {
			s.provenAt = now
		}
	}
}

// holds takes the agent's counts as of its latest heartbeat.
func (s *silence) holds(heard time.Time, events worker.EventCounts) bool {
	if events != s.events {
		*s = silence{events: events, changedAt: heard}
	}
	return s.misses >= silentMisses && heard.Sub(s.provenAt) > silenceGrace
}
