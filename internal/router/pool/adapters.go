package pool

import (
	"iter"
	"maps"
	"slices"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// adapterHolders has, for each adapter, the workers that list it or have lately run it.
type adapterHolders map[string]map[*Worker]struct{}

func (h adapterHolders) add(name string, w *Worker) {
	if h[name] == nil {
		h[name] = map[*Worker]struct{}{}
	}
	h[name][w] = struct{}{}
}

// list takes the adapters of a worker's new status.
func (h adapterHolders) list(w *Worker, adapters []worker.Adapter) {
	old := w.adapters
	w.adapters = make(map[string]worker.Adapter, len(adapters))
	for _, adapter := range adapters {
		w.adapters[adapter.EngineName] = adapter
		if !w.removed {
			h.add(adapter.EngineName, w)
		}
	}
	for name := range old {
		h.noteUse(name, w)
	}
}

// noteUse keeps a worker among the holders of an adapter that it may not list.
func (h adapterHolders) noteUse(name string, w *Worker) {
	if _, listed := w.adapters[name]; !listed && !w.removed && !slices.Contains(w.unlistedAdapters, name) {
		w.unlistedAdapters = append(w.unlistedAdapters, name)
		h.add(name, w)
	}
}

// prune drops the adapters that a worker neither lists nor has on a GPU.
func (h adapterHolders) prune(w *Worker) {
	w.unlistedAdapters = slices.DeleteFunc(w.unlistedAdapters, func(name string) bool {
		if _, listed := w.adapters[name]; listed {
			return true
		}
		isGone := !slices.ContainsFunc(w.Ranks, func(rank *Rank) bool { return rank.load.HasAdapter(name) })
		if isGone {
			h.drop(name, w)
		}
		return isGone
	})
}

func (h adapterHolders) remove(w *Worker) {
	for name := range w.adapters {
		h.drop(name, w)
	}
	for _, name := range w.unlistedAdapters {
		h.drop(name, w)
	}
}

func (h adapterHolders) drop(name string, w *Worker) {
	if delete(h[name], w); len(h[name]) == 0 {
		delete(h, name)
	}
}

// WorkersWith yields the workers that list an adapter or have lately run it, in no order.
func (p *Pool) WorkersWith(engineName string) iter.Seq[*Worker] {
	return maps.Keys(p.adapterHolders[engineName])
}

// Adapter returns an adapter's state on the worker, which is empty if it has none.
func (w *Worker) Adapter(engineName string) worker.Adapter { return w.adapters[engineName] }
