package mirror

import (
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
)

// Scratch space for more keys than this is handed over, and not kept.
const maxScratchKeys = 1 << 14

// changeWriter gathers changes in scratch space, so that handing them over takes two allocations.
type changeWriter struct {
	changes []draft
	keys    []block.Key
}

type draft struct {
	index.Change
	first, end int // of its keys
}

// add finishes a change whose keys were written from first on.
func (w *changeWriter) add(change index.Change, first int) {
	w.changes = append(w.changes, draft{change, first, len(w.keys)})
}

func (w *changeWriter) addHitPoints(change index.Change, keys []block.Key) {
	first := len(w.keys)
	change.HitPoints, w.keys = true, append(w.keys, keys...)
	w.add(change, first)
}

func (w *changeWriter) take() []index.Change {
	if len(w.changes) == 0 {
		return nil
	}
	keys, changes, large := w.keys, make([]index.Change, len(w.changes)), cap(w.keys) > maxScratchKeys
	if !large {
		keys = slices.Clone(keys)
	}
	for i, d := range w.changes {
		changes[i] = d.Change
		changes[i].Keys = keys[d.first:d.end:d.end]
	}
	if w.changes, w.keys = w.changes[:0], w.keys[:0]; large {
		*w = changeWriter{}
	}
	return changes
}
