package mirror

import (
	"math/bits"
	"math/rand/v2"
)

// A table finds the entries of an arena by their hashes, with linear probing. The zero value is empty.
//
// Its slots are the only memory that a mirror reads at random, so each is a cache miss. They are small, and
// deleting leaves them alone: a slot is only a hint, which the arena confirms. When half are taken, all are made anew.
type table[T any] struct {
	arena[T]
	slots []slot
	taken int

	preloaded slot // keeps the compiler from dropping preload's reads
}

// A slot is an entry's position, below a tag of some bits of its hash. It is 0 while empty.
type slot uint32

const (
	minSlots      = 64
	idMask   slot = 2*DefaultMaxBlocks - 1
)

// scatter is secret, so that nobody can write prompts that pile up in one spot.
var scatter = rand.Uint64()

// home returns the first of so many slots to try for a hash. It mixes, because an engine's hashes may be mere counters.
func home(hash uint64, slots int) (position int, tag slot) {
	high, low := bits.Mul64(hash^scatter, 0x9e3779b97f4a7c15)
	mixed := high ^ low
	return int(mixed >> 32 * uint64(slots) >> 32), slot(mixed) &^ idMask
}

// preload reads the slots of hashes, so that their cache misses overlap and do not queue.
func (t *table[T]) preload(hashes []uint64) {
	slots := t.slots
	if len(slots) == 0 {
		return
	}
	var sum slot
	for _, hash := range hashes {
		position, _ := home(hash, len(slots))
		sum += slots[position]
	}
	t.preloaded = sum
}

// find returns 0 and nil if hash is absent.
func (t *table[T]) find(hash uint64) (entryID, *T) {
	if t.used == 0 {
		return 0, nil
	}
	for i, tag := home(hash, len(t.slots)); t.slots[i] != 0; i = t.after(i) {
		if id := entryID(t.slots[i] & idMask); t.slots[i]&^idMask == tag && t.holds(id, hash) {
			return id, t.at(id)
		}
	}
	return 0, nil
}

func (t *table[T]) after(position int) int {
	if position+1 == len(t.slots) {
		return 0
	}
	return position + 1
}

// claim finds the entry of a hash, or adds one, whose value the caller must set.
func (t *table[T]) claim(hash uint64) (id entryID, value *T, added bool) {
	if 2*t.taken >= len(t.slots) {
		t.rebuild()
	}
	i, tag := home(hash, len(t.slots))
	spare := -1 // so that a block that comes and goes does not leave a slot behind each time
	for ; t.slots[i] != 0; i = t.after(i) {
		switch id := entryID(t.slots[i] & idMask); {
		case t.slots[i]&^idMask != tag:
		case t.isFree(id):
			spare = i
		case t.hashOf(id) == hash:
			return id, t.at(id), false
		}
	}
	if spare < 0 {
		spare = i
		t.taken++
	}
	id, value = t.allocate(hash)
	t.slots[spare] = tag | slot(id)
	return id, value, true
}

func (t *table[T]) rebuild() {
	if want := max(minSlots, 4*t.used); 8*len(t.slots) < 7*want || len(t.slots) > 2*want {
		t.slots = make([]slot, want)
	} else {
		clear(t.slots)
	}
	for id := range t.all() {
		i, tag := home(t.hashOf(id), len(t.slots))
		for t.slots[i] != 0 {
			i = t.after(i)
		}
		t.slots[i] = tag | slot(id)
	}
	t.taken = t.used
}

// delete removes an entry that is present. Its value stays readable until the next claim.
func (t *table[T]) delete(id entryID) { t.release(id) }
