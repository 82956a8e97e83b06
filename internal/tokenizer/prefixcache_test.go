package tokenizer

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"
	"weak"
)

// tokenFragments are the added tokens of the golden pipelines, and parts of them.
var tokenFragments = []string{
	"<s>", "</s>", "<a>", "<a><b>", "a><", "<b>", "<c>", "<d>", "cat", "[w]", "of the", "of", "e\u0301e", "\n\n", "<|user|>", "[INST]", "<|", "e ",
}

// checkEveryCut encodes text in pieces, cut wherever that is allowed, and returns the number of cuts.
func checkEveryCut(t *testing.T, name string, tok *Tokenizer, text string) int {
	t.Helper()
	chunks := tok.cutIntoChunks(nil, text, 1)
	var pieces []string
	for _, c := range chunks {
		pieces = append(pieces, c.text)
	}
	tok.encodeMissing(chunks)
	if got, want := tok.joinChunks(nil, chunks, false), tok.encodeChunk(nil, text, true); !slices.Equal(got, want) {
		t.Fatalf("%s: %+q\n got %v\nwant %v", name, pieces, got, want)
	}
	return len(chunks) - 1
}

func TestNoCutChangesTheIDs(t *testing.T) {
	fragments := slices.Concat(allFragments, tokenFragments)
	for _, p := range golden().Pipelines {
		rng, cuts := rand.New(rand.NewPCG(8, 8)), 0
		for range 10 {
			cuts += checkEveryCut(t, p.Name, p.tokenizer, jumble(rng, fragments, 100))
		}
		if cuts < 5 {
			t.Errorf("%s: only %d cuts", p.Name, cuts)
		}
	}
}

func TestConversationsGetTheSameIDsWithTheCache(t *testing.T) {
	fragments := slices.Concat(allFragments, tokenFragments)
	for _, name := range []string{"qwen3", "llama2", "added tokens", "mistral-v0.3-style"} {
		tok := family(name)
		cache := NewPrefixCache(tok, 32<<10) // small enough to evict
		var wg sync.WaitGroup
		for user := range uint64(2) {
			wg.Go(func() {
				rng, text := rand.New(rand.NewPCG(user, 9)), ""
				for turn := range 8 {
					// A template may rewrite the end of the last turn, and may cut a character or a token in two.
					text = text[:len(text)-rng.IntN(1+len(text)/8)] + jumble(rng, fragments, 700)
					special := turn%2 == 0
					if !slices.Equal(cache.Encode(0, text, special), tok.Encode(nil, text, special)) {
						t.Errorf("%s: the ids of turn %d differ", name, turn)
					}
				}
			})
		}
		wg.Wait()
		if cache.bytes == 0 || cache.bytes > cache.maxBytes {
			t.Errorf("%s: the cache holds %d bytes of %d", name, cache.bytes, cache.maxBytes)
		}
	}
}

func prose(seed uint64, words int) string {
	return jumble(rand.New(rand.NewPCG(seed, 10)), []string{" the", " cache", " holds", " every", " block", ".", "\n"}, words)
}

// markEntries overwrites the cached ids, so that whatever is served from the cache shows.
func markEntries(c *PrefixCache) {
	for entry := c.recent.older; entry != &c.recent; entry = entry.older {
		for i := range entry.ids {
			entry.ids[i] = noID
		}
	}
}

func freshIDs(ids []uint32) int {
	return len(slices.DeleteFunc(ids, func(id uint32) bool { return id == noID }))
}

func TestAFollowUpTurnEncodesLittleMoreThanItsNewText(t *testing.T) {
	cache, history := NewPrefixCache(Builtin(), 1<<20), prose(1, 10_000)
	cache.Encode(1, history, false)
	markEntries(cache)
	if fresh := freshIDs(cache.Encode(1, history+prose(2, 100), false)); fresh < 100 || fresh > 100+cachedChunkBytes/3 {
		t.Errorf("%d tokens were encoded for 100 new words", fresh)
	}
}

func TestScopesShareNothing(t *testing.T) {
	cache, text := NewPrefixCache(Builtin(), 1<<20), prose(1, 3000)
	cache.Encode(1, text, false)
	markEntries(cache)
	if slices.Contains(cache.Encode(2, text, false), noID) {
		t.Error("one scope was served what another had sent")
	}
}

func TestTheLeastRecentlyUsedTextIsForgottenFirst(t *testing.T) {
	cache := NewPrefixCache(Builtin(), 1<<20)
	busy, idle := prose(1, 3000), prose(2, 3000)
	cache.Encode(0, busy, false)
	cache.Encode(0, idle, false)
	cache.maxBytes = cache.bytes
	markEntries(cache)
	before := freshIDs(cache.Encode(0, busy, false))
	cache.Encode(0, prose(3, 2000), false)
	if after := freshIDs(cache.Encode(0, busy, false)); after != before {
		t.Errorf("the busy text needed %d tokens encoded, and now %d", before, after)
	}
	if fresh := freshIDs(cache.Encode(0, idle, false)); fresh < 1500 {
		t.Errorf("only %d tokens of the idle text were forgotten", fresh)
	}
}

func TestTheCacheKeepsNoText(t *testing.T) {
	cache, text := NewPrefixCache(Builtin(), 1<<20), strings.Clone(prose(1, 3000))
	memory := weak.Make(unsafe.StringData(text))
	cache.Encode(0, text, false)
	runtime.GC()
	if memory.Value() != nil || cache.bytes == 0 {
		t.Errorf("the text is still reachable, or is not among the %d bytes of entries", cache.bytes)
	}
}

func TestAnEntryThatIsEvictedInUseKeepsItsIDs(t *testing.T) {
	cache, text := NewPrefixCache(Builtin(), 8<<10), prose(1, 1000)
	cache.Encode(0, text, false)
	entry := cache.recent.older
	want, found := slices.Clone(entry.ids), make([]chunk, 1)
	cache.find([]chunkKey{entry.key}, found)
	for seed := range uint64(20) {
		cache.Encode(0, prose(2+seed, 1000), false)
	}
	if got := cache.tokenizer.joinChunks(nil, found, false); entry.newer != nil || !slices.Equal(got, want) {
		t.Errorf("the entry is still cached, or its ids have changed:\n got %v\nwant %v", got, want)
	}
}
