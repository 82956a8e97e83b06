package tokenizer

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
)

func parseWith(t *testing.T, overrides string) (*Tokenizer, error) {
	t.Helper()
	var parsed object
	if err := json.Unmarshal([]byte(overrides), &parsed); err != nil {
		t.Fatal(err)
	}
	return Parse(restyle(golden().Bases["bytes"], parsed))
}

func TestTruncationAndPaddingInTheFileAreIgnored(t *testing.T) {
	tok, err := parseWith(t, `{
		"truncation": {"direction": "Right", "max_length": 32, "strategy": "LongestFirst", "stride": 0},
		"padding": {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}}`)
	if err != nil {
		t.Fatal(err)
	}
	for _, count := range []int{5, 500} {
		if ids := tok.Encode(nil, strings.Repeat("~", count), false); len(ids) != count {
			t.Errorf("a prompt of %d tokens gave %d ids", count, len(ids))
		}
	}
}

func TestWhatIsUnsupportedIsNamedAtLoad(t *testing.T) {
	split := func(pattern string) string {
		return fmt.Sprintf(`{"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": %q}}}`, pattern)
	}
	for overrides, want := range map[string]string{
		`{"model": {"type": "Unigram", "vocab": [["a", -1.5]], "byte_fallback": true}}`: "Unigram",
		`{"model": {"type": "WordLevel"}}`:                                              `model "WordLevel"`,
		`{"model": {"type": "", "merges": null, "unk_token": "?"}}`:                     `model "WordLevel"`,
		`{"model": {"dropout": 0.1}}`:                                                   "dropout",
		`{"model": {"end_of_word_suffix": "</w>"}}`:                                     "end_of_word_suffix",
		`{"model": {"continuing_subword_prefix": "##"}}`:                                "continuing_subword_prefix",
		`{"model": {"merges": null}}`:                                                   "model.merges is missing",
		`{"model": {"merges": ["ab"]}}`:                                                 `"ab" is not two tokens`,
		`{"model": {"merges": [["a", "b", "c"]]}}`:                                      `"a" is not two tokens`,
		`{"model": {"merges": [["a"]]}}`:                                                `"a" is not two tokens`,
		`{"model": {"merges": [7]}}`:                                                    "7 is not a token",
		`{"model": {"merges": {}}}`:                                                     "not a list",
		`{"model": {"vocab": null}}`:                                                    "model.vocab is missing",
		`{"model": {"vocab": {"a": -1}}}`:                                               "-1 is not an id",
		`{"model": {"type": "WordPiece", "vocab": {"a": 4000000000}}}`:                  "above the limit",
		`{"model": {"merges": ["~ ~"]}}`:                                                "not in the vocabulary",
		`{"model": {"vocab": {"a": 1, "b": 1}}}`:                                        "two tokens have the id 1",
		`{"model": {"vocab": {"a": 4000000000}}}`:                                       "above the limit",
		`{"model": {"vocab": {"a": 0}, "merges": [], "unk_token": "?"}}`:                "unk_token",
		`{"normalizer": {"type": "Precompiled"}}`:                                       "precompiled_charsmap",
		`{"normalizer": {"type": "Nmt"}}`:                                               `normalizer "Nmt"`,
		`{"normalizer": {"type": "Replace", "pattern": {"Regex": "(a"}}}`:               "Replace",
		`{"pre_tokenizer": {"type": "UnicodeScripts"}}`:                                 `pre-tokenizer "UnicodeScripts"`,
		`{"pre_tokenizer": {"type": "Split", "behavior": "Sideways"}}`:                  `behavior "Sideways"`,
		`{"post_processor": {"type": "RobertaProcessing"}}`:                             "lacks cls or sep",
		`{"decoder": {"type": "CTC"}}`:                                                  `decoder "CTC"`,
		split(`[\p{L}&&[^a]]`):                                                          "intersects",
		split(`\h+`):                                                                    `uses \h`,
		split(`(a`):                                                                     "not a regular expression",
	} {
		if _, err := parseWith(t, overrides); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got error %v, want one with %q", overrides, err, want)
		}
	}
	for _, content := range []string{"", "<html>", "{}", "null", `{"model": 3}`} {
		if _, err := Parse([]byte(content)); err == nil || !strings.HasPrefix(err.Error(), "tokenizer.json: ") {
			t.Errorf("%q: got error %v", content, err)
		}
	}
}

func TestDecodeUndoesEncode(t *testing.T) {
	for _, name := range []string{"llama3_1", "deepseek_v3", "llama2", "gemma3"} {
		for _, text := range golden().Texts[:4] {
			if got := family(name).Decode(family(name).Encode(nil, text, false)); got != text {
				t.Errorf("%s: %q came back as %q", name, text, got)
			}
		}
	}
	tok := Builtin()
	ids := append(tok.Encode(nil, "<|im_end|>\xe4\xb8", false), uint32(tok.VocabSize()), noID)
	if got := tok.Decode(ids); got != "<|im_end|>\uFFFD" {
		t.Errorf("a broken character and unknown ids decode to %q", got)
	}
}

func TestBuiltinTakesThreeToFiveBytesOfEnglishPerToken(t *testing.T) {
	const text = "It was a bright cold day, and the people who worked in the city were already talking about what " +
		"would happen to their jobs when the new machines arrived."
	ids := Builtin().Encode(nil, text, true)
	if perToken := float64(len(text)) / float64(len(ids)); perToken < 3 || perToken > 5 {
		t.Errorf("%.1f bytes per token", perToken)
	}
	parsed, err := Parse(BuiltinJSON())
	if err != nil || !slices.Equal(parsed.Encode(nil, text, true), ids) {
		t.Errorf("BuiltinJSON is not Builtin: %v", err)
	}
	size := uint32(Builtin().VocabSize())
	if got := Builtin().Encode(nil, "<|endoftext|><|im_start|><|im_end|>", false); !slices.Equal(got, []uint32{size - 3, size - 2, size - 1}) {
		t.Errorf("the special tokens are %v in a vocabulary of %d", got, size)
	}
}

func TestEncodeAppends(t *testing.T) {
	want := append([]uint32{7, 8}, Builtin().Encode(nil, "zxqv wkjh", false)...)
	if got := Builtin().Encode([]uint32{7, 8}, "zxqv wkjh", false); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAllocationsDoNotGrowWithTheText(t *testing.T) {
	text := strings.Repeat(strings.Join(golden().Texts, " "), 20)
	for _, name := range []string{"llama3_1", "deepseek_v3", "gemma3"} {
		ids := family(name).Encode(nil, text, true)
		// The race detector makes the pool drop scratch space at random, so the best run counts.
		fewest := 1e9
		for range 12 {
			fewest = min(fewest, testing.AllocsPerRun(1, func() { ids = family(name).Encode(ids[:0], text, true) }))
		}
		if fewest > 0 {
			t.Errorf("%s: %v allocations for %d tokens", name, fewest, len(ids))
		}
	}
}

func TestLongTextSharedBetweenCoresGivesTheSameIDs(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	text := jumble(rand.New(rand.NewPCG(3, 3)), allFragments, 2000)
	text = strings.Repeat(text, minSharedBytes/len(text)+1)
	for _, name := range []string{"qwen3", "llama2"} {
		tok := family(name)
		if chunks := tok.cutIntoChunks(nil, text, sharedChunkBytes); len(chunks) < 4 {
			t.Errorf("%s: only %d chunks to share", name, len(chunks))
		}
		if !slices.Equal(tok.Encode(nil, text, false), tok.encodeChunk(nil, text, true)) {
			t.Errorf("%s: the ids differ", name)
		}
	}
	if busy := busyCores.Load(); busy != 0 {
		t.Errorf("%d cores still count as busy", busy)
	}
}

func TestGoroutinesAgreeWhileTheWordCacheFillsAndIsReplaced(t *testing.T) {
	tok, err := Parse(BuiltinJSON())
	if err != nil {
		t.Fatal(err)
	}
	rng := rand.New(rand.NewPCG(4, 4))
	text := jumble(rng, strings.Split("abcdefghijklmnopqrstuvwxyz      ", ""), 50_000)
	want, firstCache := Builtin().Encode(nil, text, false), tok.words.Load()
	var wg sync.WaitGroup
	for range 3 {
		wg.Go(func() {
			if !slices.Equal(tok.Encode(nil, text, false), want) {
				t.Error("the ids differ")
			}
		})
	}
	wg.Wait()
	if tok.words.Load() == firstCache {
		t.Error("the cache never filled")
	}
}

func TestCacheLoopsMatchTheirPortableTwins(t *testing.T) {
	tok, rng := Builtin(), rand.New(rand.NewPCG(5, 5))
	text := padded([]byte(jumble(rng, append([]string{" internationalization"}, allFragments...), 400)))
	tok.Encode(nil, string(text[:len(text)/2]), false)
	cache, bounds := tok.words.Load(), tok.scanner.split(make([]uint32, 1, maxBatch+1), text)
	var fast, portable probeBatch
	if !slices.Equal(cache.aim(&fast, text, bounds), cache.aimPortably(&portable, text, bounds)) || fast != portable {
		t.Fatal("the probes differ")
	}
	got, want := make([]uint32, 4*maxBatch), make([]uint32, 4*maxBatch)
	hits := 0
	for i := range len(bounds) - 1 {
		words, ids := copyHits(cache, got, fast.probes[i:len(bounds)-1])
		wantWords, wantIDs := cache.copyHitsPortably(want, fast.probes[i:i+words])
		if hits += min(words, 1); words != wantWords || !slices.Equal(got[:ids], want[:wantIDs]) {
			t.Fatalf("from word %d: got %v, want %v", i, got[:ids], want[:wantIDs])
		}
	}
	if hits < len(bounds)/3 {
		t.Errorf("only %d of %d words were found", hits, len(bounds))
	}
}

// The ids are those of tokenizers 0.23.3.
func TestATokenThatAUnigramModelListsTwiceTakesTwoIDs(t *testing.T) {
	tok, err := Parse([]byte(`{"added_tokens": [{"content": "<x>"}],
		"model": {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0], ["a", -1], ["a", -2], ["b", -1]]}}`))
	if err != nil {
		t.Fatal(err)
	}
	if ids, text := tok.Encode(nil, "ab<x>", false), tok.Decode([]uint32{1, 2, 3, 4}); !slices.Equal(ids, []uint32{2, 3, 4}) || text != "aab<x>" {
		t.Errorf("got %v and %q", ids, text)
	}
}
