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
	tok.encodeMissing(chunks, cloneIDs)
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
		if cache.log.bytes == 0 || cache.log.bytes > cache.log.maxBytes {
			t.Errorf("%s: the cache holds %d bytes of %d", name, cache.log.bytes, cache.log.maxBytes)
		}
	}
}

func prose(seed uint64, words int) string {
	return jumble(rand.New(rand.NewPCG(seed, 10)), []string{" the", " cache", " holds", " every", " block", ".", "\n"}, words)
}

// markEntries overwrites the cached ids, so that whatever is served from the cache shows.
func markEntries(c *PrefixCache) {
	for _, s := range c.log.segments {
		for i := range s.ids {
			s.ids[i] = noID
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
	cache, text := NewPrefixCache(Builtin(), 1<<20), prose(1, 6000)
	cache.Encode(1, text, false)
	markEntries(cache)
	if slices.Contains(cache.Encode(2, text, false), noID) {
		t.Error("one scope was served what another had sent")
	}
}

func TestTextThatIsInUseOutlastsTextThatIsNot(t *testing.T) {
	cache := NewPrefixCache(Builtin(), 256<<10)
	busy, idle := prose(1, 6000), prose(2, 6000)
	cache.Encode(0, busy, false)
	cache.Encode(0, idle, false)
	markEntries(cache)
	before := freshIDs(cache.Encode(0, busy, false))
	for seed := range uint64(20) {
		cache.Encode(0, prose(3+seed, 6000), false)
		if after := freshIDs(cache.Encode(0, busy, false)); after != before {
			t.Fatalf("the busy text needed %d tokens encoded, and now %d", before, after)
		}
	}
	if slices.Contains(cache.Encode(0, idle, false), noID) {
		t.Error("the idle text is still there")
	}
}

func TestTheCacheKeepsNoText(t *testing.T) {
	cache, text := NewPrefixCache(Builtin(), 1<<20), strings.Clone(prose(1, 6000))
	memory := weak.Make(unsafe.StringData(text))
	cache.Encode(0, text, false)
	runtime.GC()
	if memory.Value() != nil || cache.log.bytes == 0 {
		t.Errorf("the text is still reachable, or is not among the %d bytes of entries", cache.log.bytes)
	}
}

func TestIDsThatAreDroppedInUseStayAsTheyAre(t *testing.T) {
	log, key := newChunkLog(8<<10), chunkKey{first: true}
	held := log.add(key, []uint32{1, 2, 3})
	for scope := range uint64(100) {
		log.add(chunkKey{scope: scope}, make([]uint32, 100))
	}
	if found := log.find(key); found != nil || !slices.Equal(held, []uint32{1, 2, 3}) {
		t.Errorf("the log has %v, and its reader %v", found, held)
	}
}
