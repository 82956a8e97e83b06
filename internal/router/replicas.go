package router

import (
	"sync"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

// Replicas joins this router's workers to what the other replicas say of them.
type Replicas struct {
	*environment
	members *Members
	started func() bool
	save    func() // nil if drains are not kept

	mu    sync.Mutex // taken after any other lock
	table *peers.Table
}

func (r *Replicas) locked(step func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	step()
}

func (r *Replicas) alone() (alone bool) {
	r.locked(func() { alone = r.table.Alone() })
	return alone
}

// presence counts every worker as present until the router has met the fleet.
func (r *Replicas) presence() peers.Presence {
	started := r.started()
	return func(id string) bool { return !started || r.members.Has(id) || r.members.absent.has(id) }
}

// RollCall has the router's state shared at the next tick, for a replica that has just connected.
func (r *Replicas) RollCall() { r.locked(r.table.ShareSoon) }

// ReceiveState takes another replica's state.
func (r *Replicas) ReceiveState(state peers.State) {
	defer r.exitOnPanic()
	var changed peers.Changes
	var news bool
	r.locked(func() { changed, news = r.table.Receive(r.now(), state, r.presence()) })
	if !news {
		return
	}
	for _, id := range changed.Drains {
		if w := r.members.get(id); w != nil {
			w.model.locked(func() { r.applyTo(w) })
		}
	}
	for _, id := range changed.Loads {
		r.withRank(id, func(_ *pool.Pool, rank *pool.Rank) {
			r.locked(func() { rank.Load().SetPeers(r.table.Load(id)) })
		})
	}
	for _, turn := range state.Turns {
		r.withRank(index.RankID{Worker: turn.Worker, Rank: turn.Rank}, func(p *pool.Pool, rank *pool.Rank) { p.PeerTurn(r.now(), rank, turn) })
	}
}

// withRank runs a step under the model's lock, if this router has the rank.
func (r *Replicas) withRank(id index.RankID, step func(*pool.Pool, *pool.Rank)) {
	if w := r.members.get(id.Worker); w != nil && uint(id.Rank) < uint(len(w.Ranks)) {
		w.model.locked(func() { step(w.model.pool, w.Ranks[id.Rank]) })
	}
}

// ReceivePrediction takes a prompt that another replica sent to a worker whose events will not tell of it.
func (r *Replicas) ReceivePrediction(id index.RankID, keys []block.Key, guessed bool) {
	defer r.exitOnPanic()
	r.withRank(id, func(p *pool.Pool, rank *pool.Rank) { p.Remember(r.now(), rank, keys, guessed) })
}

// SetDraining stops or resumes new requests to a worker, here at once and on other replicas within a tick.
// The order also holds for a worker that has yet to join or to come back.
func (r *Replicas) SetDraining(id string, order peers.Drain) (err error) {
	if !r.members.Has(id) && !r.members.absent.has(id) && !r.isDrained(id) {
		return apierror.New(apierror.NotFound, "worker_not_found", "there is no worker %.300q", id)
	}
	r.locked(func() { err = r.table.Order(r.now(), id, order) })
	if w := r.members.get(id); w != nil {
		w.model.locked(func() { r.applyTo(w) })
	}
	if r.save != nil {
		r.save()
	}
	return err
}

func (r *Replicas) isDrained(id string) (drained bool) {
	r.locked(func() { drained = r.table.Draining(id) })
	return drained
}

// endDrain is for a worker whose sidecar has said goodbye.
func (r *Replicas) endDrain(id string) { r.locked(func() { r.table.Left(id) }) }

// Drains returns the latest order about each worker.
func (r *Replicas) Drains() (drains map[string]peers.Drain) {
	r.locked(func() { drains = r.table.Drains() })
	return drains
}

// KeepDrains takes the orders of an earlier run, and has SetDraining call save before it returns. Call it before any worker joins.
func (r *Replicas) KeepDrains(drains map[string]peers.Drain, save func()) {
	r.locked(func() { r.table.Restore(r.now(), drains) })
	r.save = save
}

// applyTo needs the model's lock.
func (r *Replicas) applyTo(w *member) {
	r.mu.Lock()
	defer r.mu.Unlock()
	w.Draining, w.moving = r.table.Draining(w.id) || w.Status.Draining, r.table.Moving(w.id)
	for _, rank := range w.Ranks {
		rank.Load().SetPeers(r.table.Load(index.RankID{Worker: w.id, Rank: rank.Number}))
	}
	w.model.pool.Reclassify(w.Worker)
}

func (r *Replicas) applyToAll() {
	for _, m := range r.members.models() {
		m.eachUnder(&m.mu, r.applyTo)
	}
}

func (r *Replicas) share(now time.Time) {
	var needed bool
	r.locked(func() { needed = r.table.IsDue(now) || !r.table.Alone() })
	if !needed {
		return
	}
	loads := peers.Loads{}
	r.members.each(func(w *member) {
		for _, rank := range w.Ranks {
			if rank.Load().Requests() > 0 {
				loads[index.RankID{Worker: w.id, Rank: rank.Number}] = w.model.pool.OwnLoad(now, rank)
			}
		}
	})
	// With the longest names, this many still fit in a NATS message.
	const maxTurns = 1024
	var turns []pool.Turn
	for _, m := range r.members.models() {
		m.locked(func() { turns = append(turns, m.pool.TakeTurns()...) })
	}
	var state peers.State
	r.locked(func() { state, needed = r.table.Share(now, loads, turns[:min(len(turns), maxTurns)]...) })
	if needed {
		r.config.Fleet.ShareState(state)
	}
}

func (r *Replicas) expire(now time.Time) {
	var changed bool
	r.locked(func() { changed = r.table.Expire(now, r.presence()) })
	if changed {
		r.applyToAll()
	}
}
