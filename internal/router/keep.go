package router

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/zeebo/xxh3"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	keepRetry        = 10 * time.Second // between two orders to one worker to load one version
	maxLoadsPerSweep = 16
)

// keeper holds adapters on as many workers as their operator asked for. It belongs to Run's goroutine.
type keeper struct {
	router  *Router
	ordered map[keptCopy]time.Time
}

type keptCopy struct{ worker, engineName string }

// sweep comes before the members', which sends the pins.
func (k *keeper) sweep(now time.Time) {
	if !k.router.readiness.isReady() { // it may not have met the workers that have them
		return
	}
	maps.DeleteFunc(k.ordered, func(_ keptCopy, at time.Time) bool { return now.Sub(at) >= keepRetry })
	limit := len(k.ordered) + maxLoadsPerSweep
	for _, adapter := range k.router.config.Catalog.Kept() {
		versions := []lora.Version{adapter.Version}
		if adapter.Canary != nil {
			versions = append(versions, adapter.Canary.Version)
		}
		for _, version := range versions {
			for _, w := range k.pin(version, adapter.MinWorkers) {
				if wanted := (keptCopy{w.id, version.EngineName()}); k.ordered[wanted].IsZero() && len(k.ordered) < limit {
					k.ordered[wanted] = now
					w.start(func() { k.load(w, version) })
				}
			}
		}
	}
}

func (k *keeper) load(w *member, version lora.Version) {
	if _, err := w.loadAdapter(w.present, version); err != nil && w.present.Err() == nil {
		w.log(zap.WarnLevel, "an adapter that is to be kept loaded did not load", "adapter", version.Name, "worker", w.id, zap.Error(err))
	}
}

// keepOrder puts first the workers that have a version, and last those that failed to load it.
var keepOrder = map[worker.AdapterState]int{worker.AdapterReady: 0, worker.AdapterLoading: 1, "": 2, worker.AdapterFailed: 3}

// pin chooses count workers as every replica does, keeps them from unloading a version, and returns those that lack it.
func (k *keeper) pin(version lora.Version, count int) (lacking []*member) {
	type candidate struct {
		*member
		state worker.AdapterState
		hash  uint64
	}
	var candidates []candidate
	table, name := k.router.Members.names.Load(), version.EngineName()
	for _, m := range table.basesOf(version) {
		m.mu.RLock()
		for _, w := range m.members {
			if w.takesRequests() && w.Status.LoadsAdapters {
				candidates = append(candidates, candidate{w, w.Adapter(name).State, xxh3.HashString(version.Name + " " + w.id)})
			}
		}
		m.mu.RUnlock()
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(keepOrder[a.state]-keepOrder[b.state], cmp.Compare(a.hash, b.hash))
	})
	for _, c := range candidates[:min(count, len(candidates))] {
		c.model.locked(func() { c.noteAdapterUse(&pool.Request{Adapter: name, AdapterSource: pool.Registry}) })
		if c.state == "" || c.state == worker.AdapterFailed {
			lacking = append(lacking, c.member)
		}
	}
	return lacking
}
