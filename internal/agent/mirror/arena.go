package mirror

import (
	"iter"
	"math"
	"math/bits"
)

// entryID is a position in an arena.
type entryID uint32

const (
	// reservedIDs are never handed out, so 0 can mean none.
	reservedIDs = 3
	pageEntries = 512
)

// An arena holds values, each with a hash. It hands out its free positions in order, round and
// round, so the blocks of a chain lie side by side in memory. Growing moves nothing. The zero value is empty.
type arena[T any] struct {
	pages []*page[T]
	free  []uint64 // a bit for each position
	sweep int      // the word of free at which the search goes on
	used  int
}

type page[T any] struct {
	hashes [pageEntries]uint64
	values [pageEntries]T
}

func (a *arena[T]) at(id entryID) *T { return &a.pages[id/pageEntries].values[id%pageEntries] }

func (a *arena[T]) hashOf(id entryID) uint64 { return a.pages[id/pageEntries].hashes[id%pageEntries] }

func (a *arena[T]) isFree(id entryID) bool { return a.free[id/64]>>(id%64)&1 != 0 }

// holds reports whether a position is in use for a hash.
func (a *arena[T]) holds(id entryID, hash uint64) bool {
	return id >= reservedIDs && int(id/64) < len(a.free) && a.hashOf(id) == hash && !a.isFree(id)
}

// allocate returns a position whose value the caller must set.
func (a *arena[T]) allocate(hash uint64) (entryID, *T) {
	if a.sweep >= len(a.free) || a.free[a.sweep] == 0 {
		a.findFree()
	}
	word := &a.free[a.sweep]
	id := entryID(64*a.sweep + bits.TrailingZeros64(*word))
	*word &= *word - 1
	a.used++
	p := a.pages[id/pageEntries]
	p.hashes[id%pageEntries] = hash
	return id, &p.values[id%pageEntries]
}

func (a *arena[T]) findFree() {
	for ; a.sweep >= len(a.free) || a.free[a.sweep] == 0; a.sweep++ {
		if a.sweep < len(a.free) {
			continue
		}
		// With a sixteenth free, each round finds enough to pay for itself, and gaps have time to join.
		if size := len(a.pages) * pageEntries; a.used+reservedIDs >= size-size/16 {
			a.addPage()
			return
		}
		a.sweep = -1
	}
}

func (a *arena[T]) addPage() {
	a.pages = append(a.pages, new(page[T]))
	for range pageEntries / 64 {
		a.free = append(a.free, math.MaxUint64)
	}
	a.free[0] &^= 1<<reservedIDs - 1
}

func (a *arena[T]) release(id entryID) {
	a.free[id/64] |= 1 << (id % 64)
	a.used--
}

// all yields the positions in use. The caller may release the one that it is given.
func (a *arena[T]) all() iter.Seq2[entryID, *T] {
	return func(yield func(entryID, *T) bool) {
		reserved := uint64(1<<reservedIDs - 1)
		for i, free := range a.free {
			for used := ^(free | reserved); used != 0; used &= used - 1 {
				if id := entryID(64*i + bits.TrailingZeros64(used)); !yield(id, a.at(id)) {
					return
				}
			}
			reserved = 0
		}
	}
}
