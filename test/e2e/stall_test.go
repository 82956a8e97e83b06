package e2e

import (
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/test/rig"
)

// underDeadline runs a check that must keep within a span of real time. A busy machine can
// stall either side past it, so a failure is tried again if, and only if, such a stall was seen.
func underDeadline(t *testing.T, deadline time.Duration, check func() error) {
	t.Helper()
	for began := time.Now(); ; {
		longestStall := watchForStalls()
		err := check()
		stall := longestStall()
		if err == nil {
			return
		}
		if stall < deadline/3 || time.Since(began) > rig.Patience {
			t.Errorf("%v (the longest stall was %v)", err, stall)
			return
		}
	}
}

func watchForStalls() (stop func() (longest time.Duration)) {
	stopped, result, last := make(chan struct{}), make(chan time.Duration), time.Now()
	go func() {
		var longest time.Duration
		for running := true; running; last = time.Now() {
			select {
			case <-stopped:
				running = false
			case <-time.After(5 * time.Millisecond):
			}
			longest = max(longest, time.Since(last))
		}
		result <- longest
	}()
	return func() time.Duration {
		close(stopped)
		return <-result
	}
}
