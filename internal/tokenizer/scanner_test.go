package tokenizer

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

var (
	asciiFragments = []string{
		"a", "Z", "the", " the", "HTTP", "camelCase", "0", "12", "3456789", " ", " ", " ", "   ", "\t", "\n", "\n", "\r\n", "\v",
		"'", "'s", "'T", "'re", "'LL", "'ve", "'rE", "'l", "/", "//", ".", ",", "_", "(", "=", "<", ">", "`", "{", "@", "[", "~",
	}
	otherFragments = []string{
		"\x00", "\x1c", "\x7f", "é", "É", "ǅ", "ʰ", "ſ", "'ſ", "中", "好。", "，", "ア・", "²", "٣", "\u0301", "\u0323", "\u0338",
		"\u0958", "\u1100\u1161", "\u00a0", "\u0085", "\u3000", "▁", "😀", "\u200d", "\U000e0fff",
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

func TestScannersSplitLikeTheirPatterns(t *testing.T) {
	for pattern, s := range scanners {
		// The general engine does not fold the long s.
		match, err := regexMatcher(strings.ReplaceAll(pattern, "(?i:'s", "(?i:'s|'ſ"))
		if err != nil {
			t.Fatal(err)
		}
		rng := rand.New(rand.NewPCG(1, 1))
		for range 150 {
			text := padded([]byte(jumble(rng, allFragments, 1+rng.IntN(30))))
			var want []int
			match(text, func(start, end int) { want = append(want, start, end) })
			want = slices.Compact(slices.Concat([]int{0}, want, []int{len(text)}))[1:]
			if got := scannerEnds(s, text); !slices.Equal(got, want) {
				t.Fatalf("%s\nsplits %q at %v, want %v", pattern, text, got, want)
			}
		}
	}
}

func TestWindowsSplitLikeOneWordAtATime(t *testing.T) {
	mostlyASCII := slices.Concat(slices.Repeat(asciiFragments, 12), otherFragments, []string{"\xff", "\xe4\xb8"})
	for pattern, s := range scanners {
		rng := rand.New(rand.NewPCG(2, 2))
		for range 1500 {
			// What lies behind the end of the text must not matter.
			text := padded([]byte(jumble(rng, mostlyASCII, 4+rng.IntN(150))))
			text = text[:len(text)-rng.IntN(4)]
			if got, want := scannerEnds(s, text), plainEnds(s, text); !slices.Equal(got, want) {
				t.Fatalf("%s\nsplits %q\n  at %v\nwant %v", pattern, text, got, want)
			}
		}
	}
}
