package mirror

import (
	"math"
	"math/bits"
	"math/rand/v2"
)

// A table finds the entries of an arena by their hashes. Its buckets are the only memory that a mirror reads at
// random, so they are small: a byte of each hash, and a position. The zero value is empty.
type table[T any] struct {
	arena[T]
	buckets []bucket
	shift   uint8

	preloaded uint64 // keeps the compiler from dropping preload's reads
}

// A bucket is half a cache line.
type bucket struct {
	// tags has a byte for each of ids, which is 0 where there is no entry. Its top 16 bits count the entries
	// that found the bucket full and went on to the next, so deleting leaves no tombstones.
	tags uint64
	ids  [6]entryID
}

const (
	minBuckets = 16
	eachTag    = 0x0101_0101_0101
	onePassed  = 1 << 48
	// A count that gets this far stays there.
	maxPassed = math.MaxUint16 * onePassed
)

// scatter is secret, so that nobody can write prompts that pile up in one spot.
var scatter = rand.Uint64()

// home returns the first bucket for a hash, and its tag. It mixes, because an engine's hashes may be mere counters.
func (t *table[T]) home(hash uint64) (position int, tag uint64) {
	high, low := bits.Mul64(hash^scatter, 0x9e3779b97f4a7c15)
	mixed := high ^ low
	return int(mixed >> (t.shift & 63)), max(1, mixed&0xff)
}

// matches has the top bit set in each byte whose tag is the given one.
func (b *bucket) matches(tag uint64) uint64 {
	const low = 0x7f * eachTag
	differs := b.tags ^ tag*eachTag
	return ^(differs&low + low | differs) & (0x80 * eachTag)
}

func firstMatch(matches uint64) int { return bits.TrailingZeros64(matches) / 8 }

// preload reads the buckets of hashes, so that their cache misses overlap and do not queue.
func (t *table[T]) preload(hashes []uint64) {
	if t.used == 0 {
		return
	}
	var sum uint64
	for _, hash := range hashes {
		position, _ := t.home(hash)
		sum += t.buckets[position].tags
	}
	t.preloaded = sum
}

// find returns 0 and nil if hash is absent.
func (t *table[T]) find(hash uint64) (entryID, *T) {
	position, tag := t.home(hash)
	for range t.buckets {
		b := &t.buckets[position]
		for m := b.matches(tag); m != 0; m &= m - 1 {
			if id := b.ids[firstMatch(m)]; t.hashOf(id) == hash {
				return id, t.at(id)
			}
		}
		if b.tags < onePassed {
			break
		}
		position = (position + 1) & (len(t.buckets) - 1)
	}
	return 0, nil
}

// add makes an entry for a hash that is absent. The caller must set its value.
func (t *table[T]) add(hash uint64) (entryID, *T) {
	if 2*t.used >= 7*len(t.buckets) { // beyond 3.5 in 6, too many buckets are full
		t.grow()
	}
	id, value := t.allocate(hash)
	t.list(hash, id)
	return id, value
}

func (t *table[T]) list(hash uint64, id entryID) {
	for position, tag := t.home(hash); ; position = (position + 1) & (len(t.buckets) - 1) {
		b := &t.buckets[position]
		if empty := b.matches(0); empty != 0 {
			i := firstMatch(empty)
			b.tags, b.ids[i] = b.tags|tag<<(8*i&63), id
			return
		}
		if b.tags < maxPassed {
			b.tags += onePassed
		}
	}
}

func (t *table[T]) grow() {
	t.buckets = make([]bucket, max(minBuckets, 2*len(t.buckets)))
	t.shift = uint8(64 - bits.TrailingZeros(uint(len(t.buckets))))
	for id := range t.all() {
		t.list(t.hashOf(id), id)
	}
}

// delete removes an entry that is present. Its value stays readable until the next add.
func (t *table[T]) delete(id entryID) {
	t.release(id)
	for position, tag := t.home(t.hashOf(id)); ; position = (position + 1) & (len(t.buckets) - 1) {
		b := &t.buckets[position]
		for m := b.matches(tag); m != 0; m &= m - 1 {
			if i := firstMatch(m); b.ids[i] == id {
				b.tags &^= 0xff << (8 * i & 63)
				return
			}
		}
		if b.tags < maxPassed {
			b.tags -= onePassed
		}
	}
}
