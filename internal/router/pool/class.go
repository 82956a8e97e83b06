package pool

import (
	"slices"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// largeFleet is the number of ranks from which a search beats scoring them all.
const largeFleet = 256

// traits are all that a filter or an offer reads of a worker, but for its id and its adapters.
type traits struct {
	health                                  Health
	busy, draining, transfersFail, peerTier bool
	loadsAdapters, agentCutOff              bool
	role                                    worker.Role
	transfer                                worker.Transfer
	maxContext                              int
	addressing                              engine.Addressing
}

func (w *Worker) traits() traits {
	s := &w.Status
	return traits{w.Health, w.Busy, w.Draining, w.TransfersFail, w.PeerTier, s.LoadsAdapters, w.AgentCutOff, s.Role, s.Transfer, s.MaxContext, w.Addressing}
}

// A class is the workers of a large fleet that have the same traits, so that a request can take or leave them all at once.
type class struct {
	traits
	representative Worker // has the traits and nothing else
	workers        int
	ranks          *scheduler.RankSet
}

func (p *Pool) classOf(t traits) *class {
	if i := slices.IndexFunc(p.classes, func(c *class) bool { return c.traits == t }); i >= 0 {
		return p.classes[i]
	}
	c := &class{traits: t, ranks: p.scheduler.NewRankSet(), representative: Worker{
		Health: t.health, Busy: t.busy, Draining: t.draining, TransfersFail: t.transfersFail, PeerTier: t.peerTier,
		AgentCutOff: t.agentCutOff, Addressing: t.addressing,
		Status: worker.Status{Info: worker.Info{LoadsAdapters: t.loadsAdapters, Role: t.role, Transfer: t.transfer, MaxContext: t.maxContext}},
	}}
	p.classes = append(p.classes, c)
	return c
}

// Reclassify follows a change to the fields of a worker that its owner sets. In a large fleet, a worker that
// has become fit could otherwise be passed over until a tick comes to it. One that has become unfit always is.
func (p *Pool) Reclassify(w *Worker) {
	belongs := len(p.ranks) >= largeFleet && !w.removed
	if old := w.class; old != nil && (!belongs || old.traits != w.traits()) {
		for _, rank := range w.Ranks {
			old.ranks.Remove(rank.load)
		}
		if w.class, old.workers = nil, old.workers-1; old.workers == 0 {
			p.classes = slices.DeleteFunc(p.classes, func(c *class) bool { return c == old })
		}
	}
	if belongs && w.class == nil {
		w.class = p.classOf(w.traits())
		w.class.workers++
		for _, rank := range w.Ranks {
			w.class.ranks.Add(rank.load, rank.column)
		}
	}
}

// Representatives yields a worker for each class, and how many it stands for. It has only the traits. A small fleet yields each worker.
func (r *roster) Representatives(yield func(*Worker, int) bool) {
	for _, c := range r.classes {
		if !yield(&c.representative, c.workers) {
			return
		}
	}
	for i := 0; len(r.classes) == 0 && i < len(r.workers); i++ {
		if !yield(r.workers[i], 1) {
			return
		}
	}
}

// resize follows the coming or going of a worker, before which there were so many ranks.
func (p *Pool) resize(w *Worker, before int) {
	p.Reclassify(w)
	if (before >= largeFleet) != (len(p.ranks) >= largeFleet) {
		for _, other := range p.workers {
			p.Reclassify(other)
		}
	}
}
