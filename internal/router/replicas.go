package router

import (
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

const (
	// A replica shares its load at each tick while that changes, and this often otherwise.
	shareInterval = time.Second
	replicaLife   = 3 * time.Second
	maxReplicas   = 256
	// An order to drain outlives its worker, and its undoing outlives a partition, by this long.
	drainRetention = time.Hour
)

// ReplicaState is all that one replica tells the others. It is absolute, so the next repairs a lost one.
type ReplicaState struct {
	Replica string
	Version uint64
	Loads   map[index.Source]scheduler.Load // only ranks that have any
	Drains  map[string]Drain                // by worker id
}

// Drain is the latest order about one worker.
type Drain struct {
	Draining bool
	At       time.Time
}

type peer struct {
	version uint64
	heard   time.Time // by our own clock
	loads   map[index.Source]scheduler.Load
}

type replicas struct {
	peerCount atomic.Int32
	urgent    atomic.Bool // share at the next tick, even if the load is the same

	applying sync.Mutex // keeps an older sum from overwriting a newer; taken before any other lock
	mu       sync.Mutex // taken after any other lock
	peers    map[string]*peer
	drains   map[string]Drain
	sums     map[index.Source]scheduler.Load // of all peers; replaced, never changed

	// These belong to Run's goroutine.
	version  uint64
	shared   map[index.Source]scheduler.Load
	sharedAt time.Time
}

func (t *replicas) hasPeers() bool { return t.peerCount.Load() > 0 }

func (t *replicas) isDraining(id string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.drains[id].Draining
}

func (t *replicas) loadOn(source index.Source) scheduler.Load {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.sums[source]
}

// RollCall has the router's state shared at the next tick, for a replica that has just connected.
func (r *Router) RollCall() { r.replicas.urgent.Store(true) }

// Peers lists the other replicas that are alive.
func (r *Router) Peers() []string {
	r.replicas.mu.Lock()
	defer r.replicas.mu.Unlock()
	return slices.Sorted(maps.Keys(r.replicas.peers))
}

func (r *Router) shareState(now time.Time) {
	t := &r.replicas
	due := t.urgent.Swap(false) || now.Sub(t.sharedAt) >= shareInterval
	if !due && !t.hasPeers() {
		return
	}
	loads := map[index.Source]scheduler.Load{}
	for _, m := range r.names.Load().models {
		m.mu.RLock()
		for id, w := range m.members {
			for _, rank := range w.Ranks {
				if isBusy(rank) {
					loads[index.Source{Worker: id, Rank: rank.Number}] = m.pool.OwnLoad(now, rank)
				}
			}
		}
		m.mu.RUnlock()
	}
	if !due && maps.Equal(loads, t.shared) {
		return
	}
	t.version++
	t.shared, t.sharedAt = loads, now
	t.mu.Lock()
	drains := maps.Clone(t.drains)
	t.mu.Unlock()
	r.config.Fleet.ShareState(ReplicaState{Replica: r.config.Replica, Version: t.version, Loads: loads, Drains: drains})
}

// PeerState takes another replica's state.
func (r *Router) PeerState(state ReplicaState) {
	t := &r.replicas
	t.applying.Lock()
	defer t.applying.Unlock()
	t.mu.Lock()
	old := t.peers[state.Replica]
	if state.Replica == r.config.Replica || (old != nil && state.Version <= old.version) || (old == nil && len(t.peers) >= maxReplicas) {
		t.mu.Unlock()
		return
	}
	if t.peers == nil {
		t.peers = map[string]*peer{}
	}
	t.peers[state.Replica] = &peer{version: state.Version, heard: r.now(), loads: state.Loads}
	t.mu.Unlock()
	if old == nil {
		t.urgent.Store(true) // a newcomer needs our state before it turns ready
	}
	for id, drain := range state.Drains {
		r.applyDrain(id, drain)
	}
	r.sumPeerLoads()
}

func (r *Router) expireReplicas(now time.Time) {
	t := &r.replicas
	t.applying.Lock()
	defer t.applying.Unlock()
	t.mu.Lock()
	before := len(t.peers)
	maps.DeleteFunc(t.peers, func(_ string, p *peer) bool { return now.Sub(p.heard) > replicaLife })
	expired, drains := len(t.peers) < before, maps.Clone(t.drains)
	t.mu.Unlock()
	if expired {
		r.sumPeerLoads()
	}
	for id, drain := range drains {
		if r.isObsolete(now, id, drain) {
			t.mu.Lock()
			delete(t.drains, id)
			t.mu.Unlock()
		}
	}
}

func (r *Router) isObsolete(now time.Time, id string, drain Drain) bool {
	return now.Sub(drain.At) > drainRetention && (!drain.Draining || (r.member(id) == nil && r.readiness.isReady()))
}

// sumPeerLoads needs replicas.applying.
func (r *Router) sumPeerLoads() {
	t := &r.replicas
	sums := map[index.Source]scheduler.Load{}
	t.mu.Lock()
	t.peerCount.Store(int32(len(t.peers)))
	for _, p := range t.peers {
		for source, load := range p.loads {
			sum := sums[source]
			sum.Add(load)
			sums[source] = sum
		}
	}
	t.sums = sums
	t.mu.Unlock()
	for _, m := range r.names.Load().models {
		m.locked(func() {
			for id, w := range m.members {
				for _, rank := range w.Ranks {
					rank.Slot().SetPeers(sums[index.Source{Worker: id, Rank: rank.Number}])
				}
			}
		})
	}
}

// PeerPrediction takes a prompt that another replica sent to a worker whose events will not tell of it.
func (r *Router) PeerPrediction(source index.Source, keys []block.Key, guessed bool) {
	if w := r.member(source.Worker); w != nil && uint(source.Rank) < uint(len(w.Ranks)) {
		w.model.locked(func() { w.model.pool.Remember(r.now(), w.Ranks[source.Rank], keys, guessed) })
	}
}

// SetDraining stops or resumes new requests to a worker, here at once and on other replicas within a tick.
func (r *Router) SetDraining(id string, draining bool) error {
	if r.member(id) == nil {
		return openai.Refuse(http.StatusNotFound, "worker_not_found", "there is no worker %.300q", id)
	}
	t := &r.replicas
	t.applying.Lock()
	defer t.applying.Unlock()
	t.mu.Lock()
	at := r.now().Round(0)
	if last := t.drains[id].At; !at.After(last) { // another replica's clock is ahead
		at = last.Add(time.Nanosecond)
	}
	t.mu.Unlock()
	r.applyDrain(id, Drain{draining, at})
	t.urgent.Store(true)
	return nil
}

// applyDrain needs replicas.applying. The latest order wins.
func (r *Router) applyDrain(id string, drain Drain) {
	t := &r.replicas
	t.mu.Lock()
	known, exists := t.drains[id]
	newer := drain.At.After(known.At) && (exists || len(t.drains) < 2*maxWorkers)
	if newer {
		if t.drains == nil {
			t.drains = map[string]Drain{}
		}
		t.drains[id] = drain
	}
	t.mu.Unlock()
	if !newer {
		return
	}
	if w := r.member(id); w != nil {
		w.model.locked(func() { w.Draining = drain.Draining })
	}
}

// undrainIfLeft ends a drain when its worker says goodbye. A pod that drains itself
// before it stops must not find its successor of the same name drained.
func (r *Router) undrainIfLeft(id string) {
	t := &r.replicas
	t.mu.Lock()
	defer t.mu.Unlock()
	if drain := t.drains[id]; drain.Draining {
		t.drains[id] = Drain{At: drain.At.Add(time.Nanosecond)}
	}
}
