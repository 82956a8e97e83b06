package tokenizer

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"weak"
)

// heapGrowth returns how many bytes that work allocates, and how many of them its result keeps alive.
func heapGrowth(work func() any) (allocated, kept int) {
	golden() // what tests share is not counted
	Builtin()
	read := func() (stats runtime.MemStats) {
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return stats
	}
	before := read()
	result := work()
	after := read()
	runtime.KeepAlive(result)
	return int(after.TotalAlloc - before.TotalAlloc), int(after.HeapAlloc) - int(before.HeapAlloc)
}

// sendUnderScopes encodes one text under so many scopes that its ids take about so many bytes. It returns
// the share of them that had been marked by markEntries.
func sendUnderScopes(cache *PrefixCache, bytes int) (marked float64) {
	text, total, fresh := prose(1, 10_000), 0, 0
	for scope := uint64(0); 4*total < bytes; scope++ {
		ids := cache.Encode(scope, text, false)
		total, fresh = total+len(ids), fresh+freshIDs(ids)
	}
	return 1 - float64(fresh)/float64(total)
}

func TestThePrefixCacheKeepsToItsCap(t *testing.T) {
	const maxBytes = 1 << 20
	for name, newCache := range map[string]func() *PrefixCache{
		"from the start": func() *PrefixCache { return NewPrefixCache(Builtin(), maxBytes) },
		"lowered when full": func() *PrefixCache {
			cache := NewPrefixCache(Builtin(), 3*maxBytes)
			sendUnderScopes(cache, 3*maxBytes)
			cache.Cap(maxBytes)
			return cache
		},
	} {
		_, kept := heapGrowth(func() any {
			cache := newCache()
			sendUnderScopes(cache, 2*maxBytes)
			sendUnderScopes(cache, 2*maxBytes)
			cache.Encode(0, strings.Repeat("~", maxBytes/2), false) // one chunk that is larger than the cap
			return cache
		})
		if kept < maxBytes/2 || kept > maxBytes*11/10 {
			t.Errorf("%s: %d bytes under a cap of %d", name, kept, maxBytes)
		}
	}
}

func TestThePrefixCacheGrowsOnlyForTextThatComesAgain(t *testing.T) {
	const traffic = firstLogBytes * 3 / 2
	cache := NewPrefixCache(Builtin(), 64<<20)
	if sendUnderScopes(cache, traffic); cache.log.bytes > firstLogBytes*21/20 {
		t.Errorf("%d bytes for text that came once", cache.log.bytes)
	}
	sendUnderScopes(cache, traffic)
	markEntries(cache)
	if marked := sendUnderScopes(cache, traffic); marked < 0.9 || cache.log.bytes > 3*traffic {
		t.Errorf("the third time, %.2f of the ids came from the cache, which has %d bytes", marked, cache.log.bytes)
	}
}

func TestEndlessNewWordsTakeNoMoreMemory(t *testing.T) {
	tok, err := Parse(BuiltinJSON())
	if err != nil {
		t.Fatal(err)
	}
	first := weak.Make(tok.words.Load())
	tokens, rng := first.Value().used.Load(), rand.New(rand.NewPCG(1, 2))
	_, kept := heapGrowth(func() any {
		for range 40 {
			tok.Encode(nil, jumble(rng, strings.Split("abcdefghijklmnopqrstuvwxyz    ", ""), 10_000), false)
		}
		return tok
	})
	if last := tok.words.Load(); first.Value() != nil || kept > 64<<10 || last.emptied().used.Load() != tokens {
		t.Errorf("replaced: %v; %d more bytes; %d of the vocabulary's %d words", first.Value() == nil, kept, last.emptied().used.Load(), tokens)
	}
}

func TestALargeVocabularyTakesLittleMemory(t *testing.T) {
	m := newToyModel(strings.Split(string(byteAlphabet[:]), ""))
	for symbols := slices.Clone(m.texts); len(m.texts) < 150_000; {
		m.addMerge(m.texts[len(m.merges)/len(symbols)], symbols[len(m.merges)%len(symbols)])
	}
	file := m.file(object{"type": "ByteLevel"})
	allocated, kept := heapGrowth(func() any {
		tok, err := Parse(file)
		if err != nil {
			t.Fatal(err)
		}
		return tok
	})
	if runtime.KeepAlive(m); allocated > 36<<20 || kept > 17<<20 {
		t.Errorf("parsing allocates %d bytes and keeps %d", allocated, kept)
	}
	runtime.KeepAlive(file)
}
