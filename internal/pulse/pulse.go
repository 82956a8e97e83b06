// Package pulse makes a process's periodic work fall on the same instants.
//
// Waking from idle costs far more than most ticks do, and each worker's agent has tickers of its own.
package pulse

import (
	"context"
	"time"
)

var origin = time.Now()

// Every ticks until ctx ends, at whole periods from an instant that all callers share, so
// the first tick may come early. Like a time.Ticker, it drops ticks for a slow receiver.
func Every(ctx context.Context, period time.Duration) <-chan struct{} {
	ticks := make(chan struct{}, 1)
	var tick func()
	arm := func() { time.AfterFunc(untilNext(time.Since(origin), period), tick) }
	tick = func() {
		if ctx.Err() != nil {
			return
		}
		select {
		case ticks <- struct{}{}:
		default:
		}
		arm()
	}
	arm()
	return ticks
}

// untilNext also takes a negative age, which a test's clock can give.
func untilNext(age, period time.Duration) time.Duration {
	return period - (age%period+period)%period
}
