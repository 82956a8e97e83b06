package router

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// WorkerState is what the router knows of one worker. Counts are summed over its ranks.
type WorkerState struct {
	worker.Info
	InstanceID        uint64
	Ranks             int
	Healthy, Draining bool
	Mode              worker.Mode
	CachedBlocks      int
	OwnRequests       int // booked by this replica
	PeerRequests      int // and by the others
	Adapters          []worker.Adapter
	Problems          []worker.Problem
	Events            worker.EventCounts
	Snapshots         uint64 // fetched since it joined
}

// Workers lists every worker, in order of id.
func (r *Router) Workers() []WorkerState {
	var states []WorkerState
	for _, m := range r.names.Load().models {
		m.mu.RLock()
		for _, w := range m.members {
			states = append(states, w.state())
		}
		m.mu.RUnlock()
	}
	slices.SortFunc(states, func(a, b WorkerState) int { return cmp.Compare(a.ID, b.ID) })
	return states
}

// Worker returns one worker's state.
func (r *Router) Worker(id string) (WorkerState, bool) {
	w := r.member(id)
	if w == nil {
		return WorkerState{}, false
	}
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return w.state(), true
}

func (w *member) state() WorkerState {
	state := WorkerState{
		Info: w.Status.Info, InstanceID: w.InstanceID, Ranks: len(w.Ranks),
		Healthy: w.Health == pool.Healthy, Draining: w.Draining, Mode: w.Mode(),
		Adapters: w.Status.Adapters, Problems: w.problems, Events: w.Status.Events,
	}
	for number, rank := range w.Ranks {
		state.CachedBlocks += w.model.pool.CachedBlocks(rank)
		state.OwnRequests += rank.Slot().Requests()
		state.PeerRequests += rank.Slot().PeerRequests()
		state.Snapshots += w.syncs[number].pulled
	}
	return state
}

// PoolState is the gauges of one model.
type PoolState struct {
	Model string
	pool.Stats
}

// Pools lists every model's gauges, in order of name.
func (r *Router) Pools() []PoolState {
	var states []PoolState
	for _, m := range r.names.Load().models {
		m.mu.RLock()
		states = append(states, PoolState{m.name, m.pool.Stats(r.now())})
		m.mu.RUnlock()
	}
	return states
}

// OpenReservations counts this replica's requests, queued ones too.
func (r *Router) OpenReservations() int { return int(r.open.Load()) }

// Record is what is left of one client request once it has ended. It holds no text of
// the prompt and no salt. Whoever observes it must not change it.
type Record struct {
	ID       string
	Endpoint openai.Endpoint
	Tenant   string
	Start    time.Time
	Status   int    // as the client saw it; 499 if it hung up first
	Code     string // of the router's own error, if it made one
	Attempts int    // 0 if it never reached a worker

	// These are zero for a request that was not placed.
	Name string // the model or adapter, as the client named it
	Decision
	Scope block.Scope
	Usage openai.Usage

	Keys       []block.Key      // of the first prompt, in the worker's block size
	Problems   []worker.Problem // the worker's, when the request was booked
	Batch      bool             // it has several prompts
	Pinned     bool             // it had no choice of worker
	SkipsCache bool             // it asks for something that the engine must compute in full

	Queued     time.Duration
	FirstToken time.Duration // since Start; 0 if none was seen
	Duration   time.Duration
}

// Describe fills in a record's account of where the request went.
func (v *Reservation) Describe(record *Record) {
	record.Decision, record.Scope, record.Queued = v.Decision, v.plan.scope, v.Queued
	record.Target.Salt = ""
	record.Keys, record.Problems = v.booking.Keys(), v.problems
	record.Batch, record.Pinned = len(v.plan.prompts) > 1, len(v.plan.request.Workers) > 0
	record.SkipsCache = v.plan.body != nil && v.plan.body.SkipsCache()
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

// Computed reports whether a worker ran the request's prompt.
func (r *Record) Computed() bool {
	return r.Attempts > 0 && r.Status == http.StatusOK && r.Endpoint.RunsModel()
}
