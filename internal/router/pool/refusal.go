package pool

import (
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
)

func errNoWorker(format string, args ...any) error {
	refusal := openai.Refuse(http.StatusServiceUnavailable, "no_worker", format, args...)
	refusal.RetryAfter = time.Second
	return refusal
}

func errQueueTimeout(wait time.Duration) error {
	return openai.Overloaded("queue_timeout", "every worker is busy, and the request waited %v in the queue", wait)
}

func errQueueFull(length int) error {
	return openai.Overloaded("queue_full", "every worker is busy, and the queue of %d requests is full", length)
}
