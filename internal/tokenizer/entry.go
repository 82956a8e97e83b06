package tokenizer

import (
	"sync"
	"sync/atomic"
)

// chunkEntry holds the ids of a chunk for the calls that use them, and for a PrefixCache. When the
// last lets go, its memory goes to another chunk, so that a full cache makes no garbage.
type chunkEntry struct {
	ids     []uint32 // not written while it has holders
	holders atomic.Int32

	// These belong to the cache that has it, under that cache's lock.
	key          chunkKey
	sameBucket   *chunkEntry
	newer, older *chunkEntry
}

// idsPerStep is what an entry's capacity is a multiple of.
const idsPerStep = 64

// spareEntries has a pool for each capacity, in steps. Larger entries are rare.
var spareEntries [64]sync.Pool

// newEntry returns an entry with a copy of ids, which the caller holds.
func newEntry(ids []uint32) (e *chunkEntry) {
	steps := (len(ids) + idsPerStep - 1) / idsPerStep
	if steps < len(spareEntries) {
		e, _ = spareEntries[steps].Get().(*chunkEntry)
	}
	if e == nil {
		e = &chunkEntry{ids: make([]uint32, 0, steps*idsPerStep)}
	}
	e.ids = append(e.ids[:0], ids...)
	return e.hold()
}

func (e *chunkEntry) hold() *chunkEntry {
	e.holders.Add(1)
	return e
}

func (e *chunkEntry) release() {
	if steps := cap(e.ids) / idsPerStep; e.holders.Add(-1) == 0 && steps < len(spareEntries) {
		spareEntries[steps].Put(e)
	}
}

// size is what the entry costs a cache, in bytes.
func (e *chunkEntry) size() int {
	const overhead = 112
	return 4*cap(e.ids) + overhead
}
