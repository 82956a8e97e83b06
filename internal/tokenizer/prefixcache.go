package tokenizer

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
)

// cachedChunkBytes is about the most old text that a follow-up turn encodes again.
const cachedChunkBytes = 4 << 10

// PrefixCache encodes like its Tokenizer, but remembers the ids of text that it has seen, so that
// the next turn of a conversation pays only for what is new. It knows text by a 128-bit hash, keeps
// none of it, and forgets first what has not been used for long.
type PrefixCache struct {
	tokenizer *Tokenizer
	seed      uint64
	scratch   sync.Pool // of *[]chunk

	mu  sync.Mutex
	log chunkLog
}

// NewPrefixCache returns an empty cache that holds up to about maxBytes. It takes more than the
// first few MiB of that only as text comes again that it had no room to keep.
func NewPrefixCache(t *Tokenizer, maxBytes int) *PrefixCache {
	c := &PrefixCache{tokenizer: t, seed: rand.Uint64(), log: newChunkLog(maxBytes)}
	c.scratch.New = func() any { return new([]chunk) }
	return c
}

// Cap lowers what the cache may hold. It lets go of any excess when it next stores something.
func (c *PrefixCache) Cap(maxBytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.log.maxBytes = min(c.log.maxBytes, maxBytes)
}

// Encode returns the same ids as Tokenizer.Encode, in a new slice. Text is only ever reused within one
// scope, so that how long a call takes does not tell which prompts another scope has sent.
func (c *PrefixCache) Encode(scope uint64, text string, addSpecial bool) []uint32 {
	t := c.tokenizer
	if text == "" {
		return t.Encode(nil, text, addSpecial)
	}
	scratch, _ := c.scratch.Get().(*[]chunk)
	all := t.cutIntoChunks((*scratch)[:0], text, cachedChunkBytes)
	// A short last chunk will have grown by the next turn, so it is not worth keeping.
	kept := all
	if last := len(all) - 1; len(all[last].text) < 2*cachedChunkBytes {
		kept = all[:last]
	}
	for i := range kept {
		// With the scope in the seed, one text under many salts cannot crowd a bucket.
		kept[i].key = chunkKey{hash: xxh3.HashString128Seed(kept[i].text, c.seed^scope), scope: scope, first: i == 0}
	}
	c.find(kept)
	t.encodeMissing(all, c.store)
	ids := t.joinChunks(nil, all, addSpecial)
	clear(all)
	*scratch = all
	c.scratch.Put(scratch)
	return ids
}

// find gives the chunks that are cached their ids.
func (c *PrefixCache) find(chunks []chunk) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range chunks {
		chunks[i].ids = c.log.find(chunks[i].key)
	}
}

// store returns a copy of ids, which is the cache's own if the chunk has a key.
func (c *PrefixCache) store(key chunkKey, ids []uint32) []uint32 {
	if key == (chunkKey{}) {
		return slices.Clone(ids)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.log.add(key, ids)
}
