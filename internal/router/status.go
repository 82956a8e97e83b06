package router

import (
	"cmp"
	"slices"

	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// WorkerState is what the router knows of one worker. Counts are summed over its ranks.
type WorkerState struct {
	worker.Info
	InstanceID        uint64
	Ranks             int
	Healthy, Draining bool
	Absent            bool // see the type of that name; it is then not healthy, and little else is known
	Mode              worker.Mode
	CachedBlocks      int
	OwnRequests       int              // booked by this replica
	PeerRequests      int              // and by the others
	Speeds            scheduler.Speeds // the mean of the ranks that have been seen at work
	Adapters          []worker.Adapter
	Problems          []worker.Problem
	Events            worker.EventCounts
	Snapshots         uint64 // fetched since it joined
	Ejections         uint64 // by this replica, since it joined
}

// ReadyAdapters lists the engine-side names of the adapters that the worker can serve now.
func (s *WorkerState) ReadyAdapters() (names []string) {
	for _, adapter := range s.Adapters {
		if adapter.State == worker.AdapterReady {
			names = append(names, adapter.EngineName)
		}
	}
	return names
}

// KnownWorkers lists the workers that have joined and those that are absent, in order of id.
func (r *Router) KnownWorkers() []WorkerState {
	r.Members.mu.Lock()
	defer r.Members.mu.Unlock()
	states := append(r.Workers(), r.Absent.states(r.now())...)
	slices.SortFunc(states, func(a, b WorkerState) int { return cmp.Compare(a.ID, b.ID) })
	return states
}

// Workers lists every worker that has joined, in order of id.
func (r *Router) Workers() []WorkerState {
	var states []WorkerState
	r.Members.each(func(w *member) { states = append(states, w.state()) })
	slices.SortFunc(states, func(a, b WorkerState) int { return cmp.Compare(a.ID, b.ID) })
	return states
}

// Worker returns one worker's state.
func (r *Router) Worker(id string) (WorkerState, bool) {
	w := r.Members.get(id)
	if w == nil {
		return WorkerState{}, false
	}
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return w.state(), true
}

func (w *member) state() WorkerState {
	state := WorkerState{
		Info: w.Status.Info, InstanceID: w.InstanceID, Ranks: len(w.Ranks), Speeds: w.Speeds(),
		Healthy: w.Health == pool.Healthy, Draining: w.Draining, Mode: w.Mode(),
		Adapters: w.Status.Adapters, Problems: w.monitor.Problems(), Events: w.Status.Events, Ejections: w.monitor.Ejections(),
	}
	for number, rank := range w.Ranks {
		state.CachedBlocks += w.model.pool.CachedBlocks(rank)
		state.OwnRequests += rank.Load().Requests()
		state.PeerRequests += rank.Load().PeerRequests()
		state.Snapshots += w.syncs[number].pulled
	}
	return state
}

// BaseModel is the model whose workers serve the plan.
func (p *Plan) BaseModel() string { return p.model.name }

// PoolState is the gauges of one model.
type PoolState struct {
	Model string
	pool.Stats
}

// Pools lists every model's gauges, in order of name.
func (r *Router) Pools() []PoolState {
	var states []PoolState
	for _, m := range r.Members.models() {
		m.mu.RLock()
		states = append(states, PoolState{m.name, m.pool.Stats(r.now())})
		m.mu.RUnlock()
	}
	return states
}

// OpenReservations counts this replica's requests, queued ones too.
func (r *Router) OpenReservations() int { return int(r.open.Load()) }

// Peers lists the other replicas that are alive.
func (r *Router) Peers() (names []string) {
	r.Replicas.locked(func() { names = r.Replicas.table.Names() })
	return names
}
