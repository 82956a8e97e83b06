package tokenizer

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"
)

var (
	asciiFragments = []string{
		"a", "Z", "the", " the", "HTTP", "camelCase", "0", "12", "3456789", " ", " ", " ", "   ", "\t", "\n", "\n", "\r\n", "\v",
		"'", "'s", "'T", "'re", "'LL", "'ve", "'rE", "'l", "/", "//", ".", ",", "_", "(", "=", "<", ">", "`", "{", "@", "[", "~",
	}
	otherFragments = []string{
		"\x00", "\x1c", "\x7f", "é", "É", "ǅ", "ʰ", "ſ", "'ſ", "中", "好。", "，", "ア・", "²", "٣", "\u0301", "\u0323", "\u0338",
		"\u0958", "\u1100\u1161", "\u00a0", "\u0085", "\u3000", "▁", "😀", "\u200d", "\U000e0fff",
		"中文字", "\u4dff", "一", "\u9fa5", "\u9fa6", "\u3040", "\u3097\u3098", "か\u3099", "゛", "・", "ヿ", "\u3100", "１２", "\uf900", "\U0001fae9",
	}
	allFragments = slices.Concat(asciiFragments, otherFragments)
)

func jumble(rng *rand.Rand, fragments []string, count int) string {
	var text strings.Builder
	for range count {
		text.WriteString(fragments[rng.IntN(len(fragments))])
	}
	return text.String()
}

func scannerEnds(s *scanner, text []byte) (ends []int) {
	for start := 0; start < len(text); start = ends[len(ends)-1] {
		for _, end := range s.split(make([]uint32, 1, maxBatch+1), text[start:])[1:] {
			ends = append(ends, start+int(end))
		}
	}
	return ends
}

func plainEnds(s *scanner, text []byte) (ends []int) {
	for i := 0; i < len(text); ends = append(ends, i) {
		i = s.wordEnd(text, i)
	}
	return ends
}

// allScanners gives the patterns of the steps that each scanner stands for.
func allScanners() map[*scanner][]string {
	all := map[*scanner][]string{deepSeekScanner: deepSeekPatterns}
	for pattern, s := range scanners {
		all[s] = []string{pattern}
	}
	return all
}

// isolatedEnds returns base plus the end of each piece, after each step has isolated its matches in the pieces of the last.
func isolatedEnds(steps []matcher, text []byte, base int) (ends []int) {
	if len(steps) == 0 {
		return []int{base + len(text)}
	}
	bounds := []int{0}
	steps[0](text, func(start, end int) { bounds = append(bounds, start, end) })
	bounds = slices.Compact(append(bounds, len(text)))
	for i, end := range bounds[1:] {
		ends = append(ends, isolatedEnds(steps[1:], text[bounds[i]:end], base+bounds[i])...)
	}
	return ends
}

func TestScannersSplitLikeTheirPatterns(t *testing.T) {
	for s, patterns := range allScanners() {
		var steps []matcher
		for _, pattern := range patterns {
			// The general engine does not fold the long s.
			match, err := regexMatcher(strings.ReplaceAll(pattern, "(?i:'s", "(?i:'s|'ſ"))
			if err != nil {
				t.Fatal(err)
			}
			steps = append(steps, match)
		}
		rng := rand.New(rand.NewPCG(1, 1))
		for range 300 * len(steps) {
			text := padded([]byte(jumble(rng, allFragments, 1+rng.IntN(30))))
			want := isolatedEnds(steps, text, 0)
			if got := scannerEnds(s, text); !slices.Equal(got, want) {
				t.Fatalf("%s\nsplits %q at %v, want %v", patterns, text, got, want)
			}
		}
	}
}

func TestSkipHanTakesWhatADecoderCallsHan(t *testing.T) {
	text := padded(make([]byte, 3))
	for i := 0xE30000; i < 0xEB0000; i++ {
		text[0], text[1], text[2] = byte(i>>16), byte(i>>8), byte(i)
		r, _ := utf8.DecodeRune(text)
		han := firstHan <= r && r <= lastHan
		if han != (skipHan(text, 0) == 3) || han && classes[r] != caseless || skipHan(text[:2], 0) != 0 {
			t.Fatalf("%q", text)
		}
	}
}

func TestNormalFormsSkipOnlyWhatIsStable(t *testing.T) {
	fragments, rng := append([]string{"\xe4", "\xe4\xb8", "中文字中文字", "一二三四五"}, allFragments...), rand.New(rand.NewPCG(3, 3))
	for name, load := range normalForms {
		for range 2000 {
			form, text := load(), padded([]byte(jumble(rng, fragments, rng.IntN(12))))
			skipped := text[:form.skipStable(text, 0)]
			if bytes.ContainsFunc(skipped, func(r rune) bool { return form.unstable.has(uint32(r)) }) {
				t.Fatalf("%s skips %+q", name, skipped)
			}
		}
	}
}

func TestWindowsSplitLikeOneWordAtATime(t *testing.T) {
	mostlyASCII := slices.Concat(slices.Repeat(asciiFragments, 12), otherFragments, []string{"\xff", "\xe4\xb8"})
	for s, patterns := range allScanners() {
		rng := rand.New(rand.NewPCG(2, 2))
		for range 1500 {
			// What lies behind the end of the text must not matter.
			text := padded([]byte(jumble(rng, mostlyASCII, 4+rng.IntN(150))))
			text = text[:len(text)-rng.IntN(4)]
			if got, want := scannerEnds(s, text), plainEnds(s, text); !slices.Equal(got, want) {
				t.Fatalf("%s\nsplits %q\n  at %v\nwant %v", patterns, text, got, want)
			}
		}
	}
}
