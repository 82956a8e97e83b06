package tokenizer

import (
	"encoding/binary"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"github.com/zeebo/xxh3"
)

const (
	maxInlineBytes = 15  // longer words are known by their hash
	maxCachedBytes = 256 // longer words are not cached
	inlineIDs      = 3
	maxProbes      = 16
	maxWordSlots   = 1 << 18
)

// wordKind is part of a word's key, since a model may treat whole words specially.
type wordKind uint64

// The top byte of a key holds the length of an inline word, and these.
const (
	wholeWord    wordKind = 0
	fragmentWord wordKind = 0x10 << 56
	hashedKey             = 0x20 << 56
	claimedSlot           = 0x40 << 56
)

// wordCache maps words to their ids, for all goroutines at once and without locks. Entries are only
// ever added: a writer claims an empty slot, fills it, and publishes it by storing high. When the
// cache is full the tokenizer starts an empty one.
type wordCache struct {
	slots []wordSlot
	spill []uint32 // the ids of words that have more than inlineIDs
	seed  uint64

	_             [64]byte // keeps writers off the line that readers need
	used, spilled atomic.Int64
}

// wordSlot fills half a cache line.
type wordSlot struct {
	high atomic.Uint64
	low  uint64
	ids  [inlineIDs + 1]uint32 // the ids or their offset in spill, then their number
}

type wordKey struct{ low, high uint64 }

func newWordCache(slots int) *wordCache {
	return &wordCache{slots: make([]wordSlot, slots), spill: make([]uint32, slots), seed: rand.Uint64()}
}

// keyMasks keeps the first n bytes of a key.
var keyMasks = func() (masks [maxInlineBytes + 1]wordKey) {
	for n := range masks {
		masks[n] = wordKey{low: 1<<(8*n) - 1, high: 1<<(8*max(n-8, 0)) - 1}
	}
	return masks
}()

// inlineKey returns the key of the word in the first n of 16 bytes.
func inlineKey(b *[16]byte, n uint32, kind wordKind) wordKey {
	mask := &keyMasks[n&maxInlineBytes]
	return wordKey{
		low:  binary.LittleEndian.Uint64(b[:8]) & mask.low,
		high: binary.LittleEndian.Uint64(b[8:])&mask.high | uint64(n)<<56 | uint64(kind),
	}
}

func (c *wordCache) key(word []byte, kind wordKind) wordKey {
	if len(word) <= maxInlineBytes {
		return inlineKey((*[16]byte)(word[:16]), uint32(len(word)), kind)
	}
	hash := xxh3.Hash128Seed(word, c.seed)
	return wordKey{low: hash.Lo, high: hash.Hi>>8 | hashedKey | uint64(kind)}
}

func (k wordKey) hash(seed uint64) int {
	high, low := bits.Mul64(k.low^seed, k.high^hashMultiplier)
	return int(high ^ low)
}

// find returns the ids of a word, or nil.
func (c *wordCache) find(key wordKey) []uint32 {
	home := key.hash(c.seed)
	for probe := range maxProbes {
		slot := &c.slots[(home+probe)&(len(c.slots)-1)]
		switch high := slot.high.Load(); {
		case high == 0:
			return nil
		case high != key.high || slot.low != key.low:
		case slot.ids[inlineIDs] <= inlineIDs:
			return slot.ids[:slot.ids[inlineIDs]]
		default:
			return c.spill[slot.ids[0]:][:slot.ids[inlineIDs]]
		}
	}
	return nil
}

// add stores the ids of a word. It returns false if the cache is full.
func (c *wordCache) add(key wordKey, ids []uint32) bool {
	if c.used.Add(1) > int64(len(c.slots)/2) {
		return false
	}
	value := [inlineIDs + 1]uint32{inlineIDs: uint32(len(ids))}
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
	home := key.hash(c.seed)
	for probe := range maxProbes {
		slot := &c.slots[(home+probe)&(len(c.slots)-1)]
		if slot.high.Load() == 0 && slot.high.CompareAndSwap(0, claimedSlot) {
			slot.low, slot.ids = key.low, value
			slot.high.Store(key.high)
			break
		}
	}
	return true
}

// encodeWords emits the words of text that end at ends.
func (e *encoder) encodeWords(text []byte, ends []uint32, kind wordKind) {
	for i, start := 0, uint32(0); ; i++ {
		e.out = slices.Grow(e.out, (len(ends)-i)*inlineIDs+1)
		words, ids := e.cache.copyHits(e.out[len(e.out):cap(e.out)], text[:cap(text)], start, ends[i:], kind)
		e.out = e.out[:len(e.out)+ids]
		if i += words; i == len(ends) {
			return
		}
		if i > 0 {
			start = ends[i-1]
		}
		e.encodeWord(text[start:ends[i]], kind)
		start = ends[i]
	}
}

// copyHits is the loop that most text spends its time in. It copies the ids of words for as long as
// they are short and in the first slot that they hash to, and returns how many words and ids those were.
func (c *wordCache) copyHits(out []uint32, text []byte, start uint32, ends []uint32, kind wordKind) (words, ids int) {
	slots, seed := c.slots, c.seed
	for i, end := range ends {
		if end-start > maxInlineBytes {
			return i, ids
		}
		key := inlineKey((*[16]byte)(text[start:]), end-start, kind)
		slot := &slots[key.hash(seed)&(len(slots)-1)]
		if slot.high.Load() != key.high || slot.low != key.low || slot.ids[inlineIDs] > inlineIDs {
			return i, ids
		}
		*(*[inlineIDs + 1]uint32)(out[ids:]) = slot.ids
		ids += int(slot.ids[inlineIDs])
		start = end
	}
	return len(ends), ids
}

// encodeWord emits one word of any length.
func (e *encoder) encodeWord(word []byte, kind wordKind) {
	if len(word) > maxCachedBytes || kind == wholeWord && len(word) > maxInlineBytes && !e.isPlainWord(word) {
		e.encodeUncached(word, kind)
		return
	}
	key := e.cache.key(word, kind)
	if ids := e.cache.find(key); ids != nil {
		e.out = append(e.out, ids...)
		return
	}
	start, cache := len(e.out), e.cache
	e.encodeUncached(word, kind)
	if !cache.add(key, e.out[start:]) {
		if e.words.Load() == cache {
			e.words.CompareAndSwap(cache, newWordCache(len(cache.slots)))
		}
		e.cache = e.words.Load()
	}
}

// isPlainWord guesses whether a long word will come again, as indentation and identifiers do. A
// clause of CJK text, or a whole line where nothing splits lines, would only crowd the cache.
func (e *encoder) isPlainWord(word []byte) bool {
	return e.scanner != nil && word[len(word)/2] < 0x80 || len(word) <= 2*maxInlineBytes && word[len(word)/2] < 0x80
}

func (e *encoder) encodeUncached(word []byte, kind wordKind) {
	m := e.model
	if id := m.lookup(word); id != noID && (m.regular.has(id) || m.ignoreMerges && kind == wholeWord) {
		e.out = append(e.out, id)
		return
	}
	// Where a character is dropped for want of a token, others meet that junctions knows nothing of.
	if kind == fragmentWord || len(word) <= maxInlineBytes || !m.hasBytes(word) {
		e.out = e.merger.merge(m, e.out, word)
		return
	}
	var buffer [64]uint32
	for len(word) > 0 {
		ends := m.junctions.split(buffer[:], word)
		e.encodeWords(word, ends, fragmentWord)
		word = word[ends[len(ends)-1]:]
	}
}
