package agent

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// describeWhileAbsent is describe for an engine that has yet to answer. It tells routers why, also while a try hangs.
// earlier is how the last try failed, if there was one.
func (a *Agent) describeWhileAbsent(ctx context.Context, earlier error) (description, error) {
	var found description
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		found, err = a.describe(ctx)
	}()
	for beats, ticks := 1, time.Tick(a.config.Heartbeat); ; beats++ {
		select {
		case <-done:
			if err != nil && ctx.Err() == nil {
				a.publishWaiting(err)
			}
			return found, err
		case <-ticks:
		}
		if earlier != nil {
			a.publishWaiting(earlier)
		} else if beats >= graceBeats {
			a.publishWaiting(fmt.Errorf("a request to %s hangs", a.client.URL))
		}
	}
}

// publishWaiting belongs to Run's goroutine. It sends at most two messages a heartbeat.
func (a *Agent) publishWaiting(cause error) {
	if time.Since(a.toldWaiting) < a.config.Heartbeat/2 {
		return
	}
	a.toldWaiting = time.Now()
	if failed, ok := errors.AsType[*url.Error](cause); ok {
		cause = failed.Err
	}
	words := cause.Error()
	if errors.Is(cause, context.DeadlineExceeded) {
		words = fmt.Sprintf("requests to %s time out", a.client.URL)
	}
	a.config.Uplink.PublishWaiting(worker.Waiting{
		ID: a.id, URL: a.config.Advertise, Model: a.config.Model, Cause: words, Agent: a.instance, InRouter: a.config.InRouter,
	})
}
