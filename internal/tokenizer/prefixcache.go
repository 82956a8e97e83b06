package tokenizer

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
)

const (
	// cachedChunkBytes is about the most old text that a follow-up turn encodes again.
	cachedChunkBytes = 2 << 10
	// entryOverhead is what an entry costs beside its ids, its share of the map included.
	entryOverhead = 160
)

// PrefixCache encodes like its Tokenizer, but remembers the ids of text that it has seen, so that
// the next turn of a conversation pays only for what is new. It knows text by a 128-bit hash, keeps
// none of it, and forgets the least recently used first.
type PrefixCache struct {
	tokenizer *Tokenizer
	maxBytes  int
	seed      uint64
	lookups   sync.Pool

	mu      sync.Mutex
	entries map[chunkKey]*chunkEntry
	recent  chunkEntry // the head of a ring: older is the newest entry, newer the oldest
	bytes   int
}

type chunkKey struct {
	hash  xxh3.Uint128
	scope uint64
	first bool
}

type chunkEntry struct {
	key          chunkKey
	ids          []uint32 // never written, so they may be read outside the lock
	newer, older *chunkEntry
}

// chunkLookup is the scratch space of one call.
type chunkLookup struct {
	chunks []chunk
	keys   []chunkKey
}

// NewPrefixCache returns an empty cache that holds up to about maxBytes.
func NewPrefixCache(t *Tokenizer, maxBytes int) *PrefixCache {
	c := &PrefixCache{tokenizer: t, maxBytes: maxBytes, seed: rand.Uint64(), entries: map[chunkKey]*chunkEntry{}}
	c.lookups.New = func() any { return new(chunkLookup) }
	c.recent.newer, c.recent.older = &c.recent, &c.recent
	return c
}

// Encode appends the same ids as Tokenizer.Encode. Text is only ever reused within one scope, so
// that how long a call takes does not tell which prompts another scope has sent.
func (c *PrefixCache) Encode(dst []uint32, scope uint64, text string, addSpecial bool) []uint32 {
	t := c.tokenizer
	if len(text) <= cachedChunkBytes || c.maxBytes <= 0 {
		return t.Encode(dst, text, addSpecial)
	}
	lookup, _ := c.lookups.Get().(*chunkLookup)
	all := t.cutIntoChunks(lookup.chunks[:0], text, cachedChunkBytes)
	// A short last chunk will have grown by the next turn, so it is not worth keeping.
	chunks, tail := all, ""
	if last := all[len(all)-1]; len(last.text) < 2*cachedChunkBytes {
		chunks, tail = all[:len(all)-1], last.text
	}
	keys := lookup.keys[:0]
	for i := range chunks {
		keys = append(keys, chunkKey{hash: xxh3.HashString128Seed(chunks[i].text, c.seed), scope: scope, first: i == 0})
	}
	if !c.find(keys, chunks) {
		t.encodeMissing(chunks)
		c.store(keys, chunks)
	}
	if addSpecial {
		dst = append(dst, t.before...)
	}
	dst = t.encodeChunk(appendChunks(dst, chunks), tail, len(chunks) == 0)
	if addSpecial {
		dst = append(dst, t.after...)
	}
	clear(all)
	lookup.chunks, lookup.keys = all, keys
	c.lookups.Put(lookup)
	return dst
}

// find fills in the ids of the chunks that are cached, and reports whether all were.
func (c *PrefixCache) find(keys []chunkKey, chunks []chunk) (all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	all = true
	for i, key := range slices.Backward(keys) {
		if entry := c.entries[key]; entry != nil {
			chunks[i].ids = entry.ids
			entry.unlink()
			c.pushNewest(entry)
		} else {
			all = false
		}
	}
	return all
}

// store adds the chunks that are not cached yet.
func (c *PrefixCache) store(keys []chunkKey, chunks []chunk) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, key := range slices.Backward(keys) {
		if c.entries[key] != nil || entrySize(chunks[i].ids) > c.maxBytes {
			continue
		}
		entry := &chunkEntry{key: key, ids: chunks[i].ids}
		c.entries[key] = entry
		c.pushNewest(entry)
		for c.bytes += entrySize(entry.ids); c.bytes > c.maxBytes; {
			oldest := c.recent.newer
			oldest.unlink()
			delete(c.entries, oldest.key)
			c.bytes -= entrySize(oldest.ids)
		}
	}
}

func entrySize(ids []uint32) int { return 4*cap(ids) + entryOverhead }

func (c *PrefixCache) pushNewest(entry *chunkEntry) {
	entry.newer, entry.older = &c.recent, c.recent.older
	entry.older.newer, c.recent.older = entry, entry
}

func (e *chunkEntry) unlink() { e.newer.older, e.older.newer = e.older, e.newer }
