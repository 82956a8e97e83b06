package tokenizer

import (
	"encoding/binary"
	"math/bits"
	"sync/atomic"
	"unicode/utf8"

	"github.com/zeebo/xxh3"
)

const (
	maxInlineBytes = 15 // longer words are known by their hash
	inlineIDs      = 3
	maxProbes      = 32
	maxWordSlots   = 1 << 18

	// The top byte of a key is the length of an inline word, or one of these.
	hashedTag   = 0x20 << 56
	claimedSlot = 0x40 << 56
	unknownKey  = 0x80 << 56 // in no slot

	// lastingMark follows the id of a word that every cache starts with.
	lastingMark = noID

	// hashMultiplier is 2^64 divided by the golden ratio, which spreads consecutive keys.
	hashMultiplier = 0x9E3779B97F4A7C15
)

// wordCache maps words to the ids that merging gives, for all goroutines at once and without locks.
// Entries are only ever added: a writer claims an empty slot, fills it, and publishes it by storing
// high. When the cache is full the tokenizer starts a new one, with only the
// vocabulary's own words.
type wordCache struct {
	slots []wordSlot
	spill []uint32 // the ids of words that have more than inlineIDs
	seed  uint64

	_             [64]byte // keeps writers off the line that readers need
	used, spilled atomic.Int64
	retired       atomic.Bool
}

// wordSlot fills half a cache line.
type wordSlot struct {
	high atomic.Uint64
	low  uint64
	ids  [inlineIDs + 1]uint32 // the ids or their offset in spill, then their number
}

type wordKey struct{ low, high uint64 }

// newWordCache returns an empty cache of a size that suits so many tokens.
func newWordCache(tokens int, seed uint64) *wordCache {
	size := min(tableSize(max(4*tokens, 1<<14)), maxWordSlots)
	return &wordCache{slots: newSlots(size), spill: make([]uint32, size), seed: seed}
}

// addToken stores a word that is one token for good, if it is short, ends in ASCII and there is room. The words of
// all other scripts would crowd the table, though a fleet sees few of those scripts. It must come before any add.
// The common words have low ids, and going first gets them the slot that is looked at first.
func (c *wordCache) addToken(word []byte, id uint32) {
	if len(word) <= maxInlineBytes && word[len(word)-1] < utf8.RuneSelf && c.used.Load() < int64(len(c.slots)/2) {
		c.used.Add(1)
		c.insert(inlineKey(word), [...]uint32{id, lastingMark, inlineIDs: 1})
	}
}

// emptied returns a new cache with only what addToken stored.
func (c *wordCache) emptied() *wordCache {
	fresh, used := newWordCache(len(c.slots)/4, c.seed), int64(0)
	for i := range c.slots {
		if from, to := &c.slots[i], &fresh.slots[i]; from.high.Load()&^claimedSlot != 0 && from.ids[1] == lastingMark {
			to.low, to.ids = from.low, from.ids
			to.high.Store(from.high.Load())
			used++
		}
	}
	fresh.used.Store(used)
	return fresh
}

func (c *wordCache) slot(i int) *wordSlot { return &c.slots[i&(len(c.slots)-1)] }

// keyShape turns the 16 bytes at the start of a word into its key.
type keyShape struct{ lowMask, highMask, tag, _ uint64 }

// keyShapes has a shape for each inline length, and a last one for all longer words.
var keyShapes = func() (shapes [maxInlineBytes + 2]keyShape) {
	for n := range maxInlineBytes + 1 {
		shapes[n] = keyShape{lowMask: 1<<(8*n) - 1, highMask: 1<<(8*max(n-8, 0)) - 1, tag: uint64(n) << 56}
	}
	shapes[0].tag, shapes[maxInlineBytes+1].tag = unknownKey, unknownKey
	return shapes
}()

// inlineKey returns the key of a short word, and for an empty or longer one a key that is never found.
func inlineKey(word []byte) wordKey {
	b, shape := (*[16]byte)(word[:16]), &keyShapes[min(len(word), maxInlineBytes+1)]
	return wordKey{
		low:  binary.LittleEndian.Uint64(b[:8]) & shape.lowMask,
		high: binary.LittleEndian.Uint64(b[8:])&shape.highMask | shape.tag,
	}
}

func (c *wordCache) hashedKey(word []byte) wordKey {
	hash := xxh3.Hash128Seed(word, c.seed)
	return wordKey{low: hash.Lo, high: hash.Hi>>8 | hashedTag}
}

func (k wordKey) hash(seed uint64) int {
	high, low := bits.Mul64(k.low^seed, k.high^hashMultiplier)
	return int(high ^ low)
}

// find returns the ids of a word, or nil.
func (c *wordCache) find(p probe) []uint32 {
	key, home := p.key, p.slot
	for i := range maxProbes {
		switch slot := c.slot(home + i); slot.high.Load() {
		case 0:
			return nil
		case key.high:
			if count := slot.ids[inlineIDs]; slot.low == key.low && count <= inlineIDs {
				return slot.ids[:count]
			} else if slot.low == key.low {
				return c.spill[slot.ids[0]:][:count]
			}
		}
	}
	return nil
}

// add stores the ids of a word. It returns false if the cache is full.
func (c *wordCache) add(key wordKey, ids []uint32) bool {
	if c.used.Add(1) > int64(len(c.slots)*3/4) {
		return false
	}
	value := [...]uint32{inlineIDs: uint32(len(ids))}
	if len(ids) <= inlineIDs {
		copy(value[:], ids)
	} else {
		end := c.spilled.Add(int64(len(ids)))
		if end > int64(len(c.spill)) {
			return false
		}
		value[0] = uint32(int(end) - len(ids))
		copy(c.spill[value[0]:], ids)
	}
	c.insert(key, value)
	return true
}

// insert gives up if the slots near the key's own are taken.
func (c *wordCache) insert(key wordKey, value [inlineIDs + 1]uint32) {
	home := c.probe(key).slot
	for i := range maxProbes {
		if slot := c.slot(home + i); slot.high.Load() == 0 && slot.high.CompareAndSwap(0, claimedSlot) {
			slot.low, slot.ids = key.low, value
			slot.high.Store(key.high)
			return
		}
	}
}

// probe is a word on its way through the cache. Most text spends its time in two loops over a batch
// of them, which the assembly has too: the first makes the processor fetch every slot, so that the
// second finds them at hand.
type probe struct {
	key  wordKey
	slot int // the first that the key could be in; it is even, so the next is in the same cache line
}

func (c *wordCache) probe(key wordKey) probe {
	return probe{key, key.hash(c.seed) & (len(c.slots) - 2)}
}

type probeBatch struct {
	probes [maxBatch]probe
	long   [maxBatch]uint16
}

// aimPortably fills in a probe for the word between each two bounds, and returns the indexes of the
// words that are too long for an inline key.
func (c *wordCache) aimPortably(b *probeBatch, text []byte, bounds []uint32) []uint16 {
	long := b.long[:0]
	for i, end := range bounds[1:] {
		word := text[bounds[i]:end]
		if b.probes[i] = c.probe(inlineKey(word)); len(word) > maxInlineBytes {
			long = append(long, uint16(i))
		}
	}
	return long
}

// copyHitsPortably copies the ids of words for as long as they are inline in one of their first two
// slots, and returns how many words and ids those were. It may write one id more than inlineIDs a word.
func (c *wordCache) copyHitsPortably(out []uint32, probes []probe) (words, ids int) {
	for i := range probes {
		key, slot := probes[i].key, &c.slots[probes[i].slot]
		if !slot.holds(key) {
			if slot = &c.slots[probes[i].slot+1]; !slot.holds(key) {
				return i, ids
			}
		}
		if slot.ids[inlineIDs] > inlineIDs {
			return i, ids
		}
		*(*[inlineIDs + 1]uint32)(out[ids:]) = slot.ids
		ids += int(slot.ids[inlineIDs])
	}
	return len(probes), ids
}

func (s *wordSlot) holds(key wordKey) bool { return s.high.Load() == key.high && s.low == key.low }
