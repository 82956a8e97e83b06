package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	tokenizerWait = 2 * time.Minute
	// A router that has mirrored no further cache for this long is stuck, which is a finding.
	mirrorWait = 5 * time.Second
	// Asking costs a pass over all the workers.
	readinessInterval = 100 * time.Millisecond
)

func notReady(state string) error {
	return apierror.New(apierror.Unavailable, "not_ready", "the router cannot judge its workers yet (%s); try again later", state)
}

// awaitFleet waits until a starting router has heard of its workers.
func (d *Doctor) awaitFleet(ctx context.Context) error {
	select {
	case <-d.Router.Started():
		return nil
	case <-ctx.Done():
	case <-time.After(joinWait):
	}
	_, state := d.Router.Ready()
	return notReady(state)
}

// awaitRouter waits out the router's own work, which the probes would blame on the worker.
func (x *examination) awaitRouter(ctx context.Context) error {
	start := time.Now()
	last, changed, mirrored := 0, start, false
	for {
		ready, state := x.Router.Ready()
		loading, behind := x.Router.Members.LoadingTokenizer(), x.Router.Members.Unmirrored()
		if loading != "" {
			state = "the tokenizer of " + loading + " is loading"
		}
		if behind != last {
			last, changed = behind, time.Now()
		}
		// The worker's mode recovers a moment after the router has caught up.
		mirrored = mirrored || behind > 0
		x.refresh()
		switch {
		case x.Router.Leaving():
			return apierror.New(apierror.Unavailable, "not_ready", "the router is shutting down")
		case loading != "":
			if time.Since(start) > tokenizerWait {
				return notReady(state)
			}
		case mirrored && x.state.Mode != worker.Exact && time.Since(changed) < mirrorWait:
		case !ready && time.Since(start) < joinWait: // and no longer, since it may be waiting for a dead worker
		default:
			return nil
		}
		select {
		case <-ctx.Done():
			return notReady(state)
		case <-time.After(readinessInterval):
		}
	}
}

// warnOfRouter qualifies the problems that a router which still lacks something can cause itself.
func (x *examination) warnOfRouter() {
	if !slices.ContainsFunc([]worker.ProblemKind{worker.TokensDiffer, worker.EventsSilent, worker.MirrorIncomplete}, x.has) {
		return
	}
	if _, state := x.Router.Ready(); state != "ready" {
		x.warn("the router itself is %s", state)
	}
}
