package prompt

import (
	"crypto/sha256"
	"maps"
	"slices"
	"sync"
	"weak"

	"github.com/kvrouter/kvrouter/internal/tokenizer"
)

const prefixCacheBytes = 64 << 20

type digest = [sha256.Size]byte

// sharedTokenizer is the large part of an Encoder. Scopes keep its users apart in the cache.
type sharedTokenizer struct {
	digest    digest // of its tokenizer.json
	tokenizer *tokenizer.Tokenizer
	cache     *tokenizer.PrefixCache
	// leading and trailing count the special tokens that the tokenizer adds around a text.
	leading, trailing int

	origin origin // of its latest load; inUse guards it
}

// An origin is all that decides which tokenizer a model's files make.
type origin struct {
	files  digest
	sglang bool
}

func newSharedTokenizer(t *tokenizer.Tokenizer, file digest) *sharedTokenizer {
	bare, wrapped := t.Encode(nil, "a", false), t.Encode(nil, "a", true)
	s := &sharedTokenizer{digest: file, tokenizer: t, cache: tokenizer.NewPrefixCache(t, prefixCacheBytes)}
	if len(bare) > 0 {
		s.leading = max(0, slices.Index(wrapped, bare[0]))
	}
	s.trailing = len(wrapped) - len(bare) - s.leading
	return s
}

// inUse finds the tokenizers that some Encoder still has, and keeps none of them alive.
var inUse = struct {
	sync.Mutex
	byDigest map[digest]weak.Pointer[sharedTokenizer]
}{byDigest: map[digest]weak.Pointer[sharedTokenizer]{}}

// lastMadeFrom returns nil unless a tokenizer in use was last loaded from this origin. It needs inUse's lock.
func lastMadeFrom(from origin) *sharedTokenizer {
	for _, p := range inUse.byDigest {
		if s := p.Value(); s != nil && s.origin == from {
			return s
		}
	}
	return nil
}

// shareTokenizer parses a tokenizer.json, unless the process already has that tokenizer. It needs inUse's lock.
func shareTokenizer(file []byte, from origin) (*sharedTokenizer, error) {
	key := sha256.Sum256(file)
	s := inUse.byDigest[key].Value()
	if s == nil {
		t, err := tokenizer.Parse(file)
		if err != nil {
			return nil, err
		}
		s = newSharedTokenizer(t, key)
		maps.DeleteFunc(inUse.byDigest, func(_ digest, p weak.Pointer[sharedTokenizer]) bool { return p.Value() == nil })
		inUse.byDigest[key] = weak.Make(s)
	}
	s.origin = from
	return s, nil
}
