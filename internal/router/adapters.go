package router

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const loadCheckInterval = 250 * time.Millisecond

var (
	errAgentLost = errors.New("it stopped during the load")
	errLoaded    = errors.New("the worker's status lists the adapter")
)

// loadAdapter has the worker's agent load a version. It takes the model's lock itself.
func (w *member) loadAdapter(ctx context.Context, version lora.Version) (worker.Adapter, error) {
	adapter, err := w.awaitLoad(ctx, version)
	if err == nil {
		w.config.Finder.Loaded(version)
	}
	return adapter, err
}

func (w *member) awaitLoad(ctx context.Context, version lora.Version) (worker.Adapter, error) {
	agent, before := w.adapterState(version)
	deadline, cancel := context.WithTimeout(ctx, w.config.AdapterTimeout)
	defer cancel()
	wait, stopWaiting := context.WithCancelCause(deadline)
	defer stopWaiting(nil)
	// NATS does not tell of a reply that is lost or will never be sent, so the heartbeats are watched too.
	go func() {
		for ticks := time.Tick(loadCheckInterval); wait.Err() == nil; <-ticks {
			switch current, adapter := w.adapterState(version); {
			case current != agent || w.present.Err() != nil || w.agentIsLost():
				stopWaiting(errAgentLost)
			case adapter.State == worker.AdapterReady && before.State != worker.AdapterReady:
				stopWaiting(errLoaded)
			}
		}
	}()
	adapter, err := w.config.Fleet.LoadAdapter(wait, agent, version)
	_, explained := errors.AsType[*apierror.Error](err)
	switch cause := context.Cause(wait); {
	case err == nil || explained || ctx.Err() != nil:
		return adapter, err
	case errors.Is(cause, errLoaded):
		_, adapter = w.adapterState(version)
		return adapter, nil
	case errors.Is(cause, errAgentLost):
		err = cause
	case cause != nil:
		return adapter, apierror.New(apierror.UpstreamTimeout, "adapter_load_timeout",
			"adapter %q did not load on worker %s within %v; the load goes on, so try again", version.Name, w.id, w.config.AdapterTimeout)
	}
	return adapter, apierror.New(apierror.Unavailable, "agent_unreachable",
		"adapter %q is not on worker %s, whose agent cannot be reached: %v", version.Name, w.id, err)
}

// adapterState takes the model's lock itself.
func (w *member) adapterState(version lora.Version) (agent string, adapter worker.Adapter) {
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return w.Status.Agent, w.Adapter(version.EngineName())
}

// agentIsLost takes the model's lock itself.
func (w *member) agentIsLost() bool {
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return w.monitor.AgentIsLost(w.now())
}

func (w *member) noteAdapterUse(request *pool.Request) {
	if request.AdapterSource != pool.Registry {
		return
	}
	if w.usedAdapters == nil {
		w.usedAdapters = map[string]bool{}
	}
	w.usedAdapters[request.Adapter] = true
}

// pinAdapters tells the worker's agent what it must not unload.
func (w *member) pinAdapters() {
	// An empty list is sent too: an agent that hears nothing takes itself for cut off, and unloads nothing.
	if !w.Status.LoadsAdapters {
		return
	}
	names := slices.Collect(maps.Keys(w.usedAdapters))
	for _, rank := range w.Ranks {
		names = rank.Load().AdaptersInUse(names)
	}
	slices.Sort(names)
	w.usedAdapters = nil
	w.config.Fleet.Pin(w.id, slices.Compact(names))
}
