// Package index knows which workers hold which prefixes.
//
// A Tree mirrors what agents report, and each Follower writes one source into it.
// Both are safe for concurrent use: writers take the tree's lock for one Change at
// a time, so a lookup never waits for a snapshot or a burst. A lookup that races
// with an Update may see only some of its changes. Predictions hold what events
// cannot tell, and are for one goroutine at a time. Nothing here does I/O or reads
// a clock.
package index

import (
	"fmt"
	"sync"

	"github.com/kvrouter/kvrouter/internal/block"
)

// Overlap is how many leading blocks of a prompt one column holds, by tier.
// A tier that its worker does not use reads 0.
type Overlap [Tiers]int32

// Reader is the read-only side of an index.
type Reader interface {
	// Lookup fills in overlaps, indexed by column, for the columns that hold any of
	// keys. It leaves the others alone, and allocates nothing.
	Lookup(keys []block.Key, overlaps []Overlap)
	// Holders appends the columns that hold the most of keys, once for each tier and not many more than limit.
	// No other column holds more than rest blocks.
	Holders(keys []block.Key, limit int, columns []int) (_ []int, rest int)
	// OverlapOf is Lookup for one column.
	OverlapOf(column int, keys []block.Key) Overlap
}

// Tree is the radix tree of what workers hold. Callers number the workers' ranks
// with small dense integers, the columns.
type Tree struct {
	mu    sync.RWMutex
	radix radix
	shown []*view // by column
}

// NewTree returns an empty tree.
func NewTree() *Tree { return &Tree{} }

// Lookup implements Reader.
func (t *Tree) Lookup(keys []block.Key, overlaps []Overlap) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	t.radix.lookup(keys, overlaps)
}

// Nodes counts the tree's runs.
func (t *Tree) Nodes() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.radix.nodes
}

// A view is the holders of one source, by tier.
type view [Tiers]*holder

func (t *Tree) newView() *view {
	t.mu.Lock()
	defer t.mu.Unlock()
	var v view
	for tier := range v {
		v[tier] = t.radix.newHolder(hidden, Tier(tier))
	}
	return &v
}

// maxHeldBlocks bounds one tier of one rank, far above any real cache.
const maxHeldBlocks = 1 << 26

func (t *Tree) apply(v *view, changes []Change) error {
	for i := range changes {
		if err := t.applyOne(v, &changes[i]); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tree) applyOne(v *view, c *Change) error {
	if c.HitPoints && c.Tier < Tiers {
		return t.applyHitPoints(v, c)
	}
	if len(c.Keys) == 0 || c.Tier >= Tiers || c.Depth < 0 || c.Depth%AnchorStride != 0 || c.Keep < 0 {
		return fmt.Errorf("a change of %d keys at depth %d in tier %d is malformed", len(c.Keys), c.Depth, c.Tier)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	h := v[c.Tier]
	if c.Remove {
		return t.radix.remove(h, c.Depth, c.Keys, c.Keep)
	}
	if h.blocks+len(c.Keys) > maxHeldBlocks {
		return fmt.Errorf("the worker reports more than %d blocks", maxHeldBlocks)
	}
	_, err := t.radix.store(h, c.Depth, c.Keys)
	return err
}

// swap shows one view in place of another, in one step. Either may be nil.
func (t *Tree) swap(column int, old, next *view) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.shown) <= column {
		t.shown = append(t.shown, nil)
	}
	t.shown[column] = next
	for tier := range Tiers {
		if old != nil {
			old[tier].column = hidden
		}
		if next != nil {
			next[tier].column = int32(column)
		}
	}
}

// discard empties a hidden view, a few chains at a time.
func (t *Tree) discard(v *view) {
	for _, h := range v {
		for cursor, more := 0, true; more; {
			t.mu.Lock()
			for step := 0; step < 16 && len(h.nodes) > 0; step++ {
				cursor = t.radix.shed(h, cursor)
			}
			more = len(h.nodes) > 0
			t.mu.Unlock()
		}
	}
}
