package app

import "github.com/kvrouter/kvrouter/internal/state"

func (r *Router) openRegistryCopy() error {
	r.adapterStore = state.OpenRegistry(r.stateDir, r.options.Cluster, r.log)
	r.run(r.adapterStore.Run)
	return nil
}

// restoreState must come before any worker joins.
func (r *Router) restoreState() error {
	if r.options.StateDir != "" {
		r.run(state.RestoreDrains(r.stateDir, r.Core.Replicas, r.log).Run)
		r.run(state.RestoreResponses(r.stateDir, r.Core.Responses, r.log).Run)
	}
	return nil
}

// ready is the router's readiness, with any loss of the registry.
func (r *Router) ready() (bool, string) {
	ready, words := r.Core.Ready()
	switch loss := r.adapterStore.Loss(); {
	case !ready || loss == "":
		return ready, words
	case words == "ready":
		return true, "degraded: " + loss
	default:
		return true, words + "; " + loss
	}
}
