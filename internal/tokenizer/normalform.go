package tokenizer

import (
	"cmp"
	"slices"
	"sync"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// normalForm is a Unicode normalization form as Hugging Face computes it. Only the character data
// comes from x/text, whose algorithm breaks up long runs of marks and knows newer characters.
type normalForm struct {
	decompose      norm.Form
	compose        map[[2]rune]rune // nil for NFD and NFKD
	unstable       bitset           // characters that may change, or change the one before them
	startsUnstable [256]bool
}

var normalForms = map[string]func() *normalForm{
	"NFC":  sync.OnceValue(func() *normalForm { return newNormalForm(norm.NFD, true) }),
	"NFKC": sync.OnceValue(func() *normalForm { return newNormalForm(norm.NFKD, true) }),
	"NFD":  sync.OnceValue(func() *normalForm { return newNormalForm(norm.NFD, false) }),
	"NFKD": sync.OnceValue(func() *normalForm { return newNormalForm(norm.NFKD, false) }),
}

// Hangul syllables decompose by arithmetic rather than by table.
const (
	firstSyllable, lastSyllable = 0xAC00, 0xD7A3
	firstLead, firstVowel       = 0x1100, 0x1161
	noTail                      = 0x11A7
	leads, vowels, tails        = 19, 21, 28
)

func newNormalForm(decompose norm.Form, compose bool) *normalForm {
	f := &normalForm{decompose: decompose, unstable: newBitset(1 << 21)}
	composites := map[string]rune{} // by their canonical decomposition
	for r := range eachInRanges(normalizableRanges) {
		own := string(r)
		if combiningClass(r) == 0 && decompose.PropertiesString(own).Decomposition() == nil {
			continue // most characters, and each call of String leaves garbage
		}
		parts := norm.NFD.String(own)
		composite := compose && parts != own && norm.NFC.String(own) == own
		if composite {
			composites[parts] = r
		}
		if combiningClass(r) != 0 || decompose.String(own) != parts || parts != own && !composite {
			f.markUnstable(r)
		}
	}
	if compose {
		f.compose = make(map[[2]rune]rune, len(composites))
		for r := rune(firstVowel); r < noTail+tails; r++ {
			f.markUnstable(r)
		}
	} else {
		for r := rune(firstSyllable); r <= lastSyllable; r++ {
			f.markUnstable(r)
		}
	}
	for parts, r := range composites {
		second, size := utf8.DecodeLastRuneInString(parts)
		first, ok := composites[parts[:len(parts)-size]]
		if !ok {
			first, _ = utf8.DecodeRuneInString(parts)
		}
		f.compose[[2]rune{first, second}] = r
		f.markUnstable(second)
	}
	return f
}

func (f *normalForm) markUnstable(r rune) {
	f.unstable.add(uint32(r))
	f.startsUnstable[string(r)[0]] = true
}

func combiningClass(r rune) uint8 {
	if r < 0x300 || !inRanges(normalizableRanges, r) {
		return 0
	}
	var b [utf8.UTFMax]byte
	return norm.NFD.Properties(utf8.AppendRune(b[:0], r)).CCC()
}

// normalize rewrites each run of unstable characters together with the character before it.
func (f *normalForm) normalize(buffer *[]byte, text []byte, _ position) []byte {
	out, done := (*buffer)[:0], 0
	var run []classedRune
	for i := f.skipStable(text, 0); i < len(text); i = f.skipStable(text, i) {
		r, size := decodeRune(text, i)
		if !f.unstable.has(uint32(r)) {
			i += size
			continue
		}
		start := i
		if before, size := utf8.DecodeLastRune(text[done:i]); before != utf8.RuneError {
			start -= size
			run = f.appendDecomposed(run, before)
		}
		for ; f.unstable.has(uint32(r)); r, size = decodeRune(text, i) {
			run, i = f.appendDecomposed(run, r), i+size
		}
		out = append(out, text[done:start]...)
		for _, c := range f.recompose(reorder(run)) {
			out = utf8.AppendRune(out, c.rune)
		}
		run, done = run[:0], i
	}
	if done == 0 {
		return text
	}
	*buffer = padded(append(out, text[done:]...))
	return *buffer
}

// skipStable skips ASCII, Han, and characters whose first byte already shows that they are stable.
func (f *normalForm) skipStable(text []byte, i int) int {
	for {
		i = skipHan(text, skipASCII(text, i))
		// In other scripts the two above find little, so they are not tried at each character.
		for end := i + 12; i < end; i++ {
			if i == len(text) || f.startsUnstable[text[i]] {
				return i
			}
		}
		for i < len(text) && !utf8.RuneStart(text[i]) {
			i++
		}
	}
}

type classedRune struct {
	rune  rune
	class uint8
}

func (f *normalForm) appendDecomposed(run []classedRune, r rune) []classedRune {
	if s := r - firstSyllable; s >= 0 && r <= lastSyllable {
		run = append(run, classedRune{rune: firstLead + s/(vowels*tails)}, classedRune{rune: firstVowel + s/tails%vowels})
		if s%tails != 0 {
			run = append(run, classedRune{rune: noTail + s%tails})
		}
		return run
	}
	var parts []byte
	if inRanges(normalizableRanges, r) {
		parts = f.decompose.PropertiesString(string(r)).Decomposition()
	}
	if parts == nil {
		return append(run, classedRune{r, combiningClass(r)})
	}
	for _, part := range string(parts) {
		run = append(run, classedRune{part, combiningClass(part)})
	}
	return run
}

// reorder sorts each run of combining marks by class.
func reorder(run []classedRune) []classedRune {
	for start := 0; start < len(run); {
		end := start
		for end < len(run) && run[end].class != 0 {
			end++
		}
		slices.SortStableFunc(run[start:end], func(a, b classedRune) int { return cmp.Compare(a.class, b.class) })
		start = end + 1
	}
	return run
}

// recompose joins each character to the last starter unless one between them blocks it.
func (f *normalForm) recompose(run []classedRune) []classedRune {
	if f.compose == nil {
		return run
	}
	out, starter := run[:0], -1
	for _, c := range run {
		if last := len(out) - 1; starter >= 0 && (last == starter || out[last].class < c.class) {
			if composite, ok := f.composite(out[starter].rune, c.rune); ok {
				out[starter].rune = composite
				continue
			}
		}
		if c.class == 0 {
			starter = len(out)
		}
		out = append(out, c)
	}
	return out
}

func (f *normalForm) composite(a, b rune) (rune, bool) {
	switch {
	case firstLead <= a && a < firstLead+leads && firstVowel <= b && b < firstVowel+vowels:
		return firstSyllable + ((a-firstLead)*vowels+b-firstVowel)*tails, true
	case firstSyllable <= a && a <= lastSyllable && (a-firstSyllable)%tails == 0 && noTail < b && b < noTail+tails:
		return a + b - noTail, true
	}
	r, ok := f.compose[[2]rune{a, b}]
	return r, ok
}
