package tokenizer

import (
	"math/bits"
	"unicode/utf8"
)

// grammar names a family of split patterns that differ only in a scanner's options.
type grammar uint8

const (
	gpt2Grammar grammar = iota
	cl100kGrammar
	o200kGrammar
	deepSeekGrammar
)

// scanner is a hand-written equivalent of one split pattern. It runs in linear time.
type scanner struct {
	grammar      grammar
	letters      class // what words are made of
	maxDigits    int
	contractions bool
}

const (
	contractionPattern = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	spacePattern       = `|\s*[\r\n]+|\s+(?!\S)|\s+`
	cl100kWords        = contractionPattern + `|[^\r\n\p{L}\p{N}]?\p{L}+`
	cl100kRest         = `| ?[^\s\p{L}\p{N}]+[\r\n]*` + spacePattern
	o200kLowerWord     = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+`
	o200kUpperWord     = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*`
	o200kRest          = `| ?[^\s\p{L}\p{N}]+[\r\n/]*` + spacePattern

	gpt2Pattern   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	llama3Pattern = cl100kWords + `|\p{N}{1,3}` + cl100kRest
	qwen2Pattern  = cl100kWords + `|\p{N}` + cl100kRest
	qwen35Pattern = contractionPattern + `|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*` + spacePattern
	o200kPattern  = o200kLowerWord + contractionPattern + `?|` + o200kUpperWord + contractionPattern + `?|\p{N}{1,3}` + o200kRest
	tekkenPattern = o200kLowerWord + `|` + o200kUpperWord + `|\p{N}` + o200kRest
)

// scanners maps the text of a pattern to its scanner.
var scanners = map[string]*scanner{
	gpt2Pattern:   {grammar: gpt2Grammar, letters: letter, contractions: true},
	llama3Pattern: {grammar: cl100kGrammar, letters: letter, maxDigits: 3, contractions: true},
	qwen2Pattern:  {grammar: cl100kGrammar, letters: letter, maxDigits: 1, contractions: true},
	qwen35Pattern: {grammar: cl100kGrammar, letters: letter | mark, maxDigits: 1, contractions: true},
	o200kPattern:  {grammar: o200kGrammar, maxDigits: 3, contractions: true},
	tekkenPattern: {grammar: o200kGrammar, maxDigits: 1},
}

// split appends the ends of the first words of text to bounds, counting on from the last bound, until
// there is a batch of them. There must be less than a batch so far, and room for maxBatch.
func (s *scanner) split(bounds []uint32, text []byte) []uint32 {
	n, base := len(bounds), bounds[len(bounds)-1]
	bounds = bounds[:maxBatch+1]
	for i := 0; i < len(text) && n <= wordBatch; {
		if haveMasks && i+4 < len(text) && text[i]|text[i+1] < utf8.RuneSelf {
			if starts := s.wordStarts(text[i:]); starts != 0 {
				n += spreadBits((*[windowBytes]uint32)(bounds[n:]), base+uint32(i), starts)
				i += bits.Len64(starts) - 1
				continue
			}
		}
		i = s.wordEnd(text, i)
		bounds[n] = base + uint32(i)
		n++
	}
	return bounds[:n]
}

// wordEnd returns the end of the word that starts at i.
func (s *scanner) wordEnd(text []byte, i int) int {
	switch s.grammar {
	case gpt2Grammar:
		return gpt2WordEnd(text, i)
	case cl100kGrammar:
		return s.cl100kWordEnd(text, i)
	case o200kGrammar:
		return s.o200kWordEnd(text, i)
	default:
		return deepSeekWordEnd(text, i)
	}
}

func gpt2WordEnd(text []byte, i int) int {
	if end := contractionEnd(text, i, false); end > i {
		return end
	}
	c, next := classAt(text, i)
	if text[i] == ' ' {
		c, next = classAt(text, next)
	}
	for _, set := range [...]class{letter, number, mark | symbol | other} {
		if c&set != 0 {
			return skip(text, next, set)
		}
	}
	return leaveLastSpace(text, i, skip(text, i, space))
}

func (s *scanner) cl100kWordEnd(text []byte, i int) int {
	first, next := classAt(text, i)
	if first&s.letters != 0 {
		return skip(text, next, s.letters)
	}
	if first == number {
		return digitsEnd(text, next, s.maxDigits-1)
	}
	if end := contractionEnd(text, i, true); end > i {
		return end
	}
	second, afterSecond := classAt(text, next)
	if second&s.letters != 0 && !isNewline(text[i]) {
		return skip(text, afterSecond, s.letters)
	}
	punctuation := (mark | symbol | other) &^ s.letters
	if first != space || text[i] == ' ' && second&punctuation != 0 {
		return skipNewlines(text, skip(text, next, punctuation))
	}
	return spaceEnd(text, i)
}

func (s *scanner) o200kWordEnd(text []byte, i int) int {
	first, next := classAt(text, i)
	if first == number {
		return digitsEnd(text, next, s.maxDigits-1)
	}
	second, _ := classAt(text, next)
	var end int
	switch {
	case first&(letter|mark) != 0:
		// A mark could also be the optional prefix, but the word would end in the same place.
		end = casedWordEnd(text, i)
	case second&(letter|mark) != 0 && !isNewline(text[i]):
		end = casedWordEnd(text, next)
	case first != space || text[i] == ' ' && second&(symbol|other) != 0:
		end = skip(text, next, mark|symbol|other)
		for end < len(text) && (isNewline(text[end]) || text[end] == '/') {
			end++
		}
		return end
	default:
		return spaceEnd(text, i)
	}
	if s.contractions {
		return contractionEnd(text, end, true)
	}
	return end
}

// casedWordEnd matches capitals followed by small letters. Caseless letters and marks count as
// both, so without a small letter the word ends after the last of those, if there is one.
func casedWordEnd(text []byte, i int) int {
	afterCaseless := 0
	for {
		c, next := classAt(text, i)
		switch {
		case c == lower:
			return skip(text, next, lower|caseless|mark)
		case c&(caseless|mark) != 0:
			next = skip(text, next, caseless|mark)
			afterCaseless = next
		case c == upper:
		case afterCaseless > 0:
			return afterCaseless
		default:
			return i
		}
		i = next
	}
}

// contractionEnd returns the end of the 's, 't, 're, 've, 'm, 'll or 'd at i, or else i.
func contractionEnd(text []byte, i int, anyCase bool) int {
	if i+1 >= len(text) || text[i] != '\'' {
		return i
	}
	a, b := text[i+1], byte(0)
	if i+2 < len(text) {
		b = text[i+2]
	}
	if anyCase {
		if a == "ſ"[0] && b == "ſ"[1] { // the long s folds to s
			return i + 3
		}
		a, b = a|0x20, b|0x20
	}
	switch {
	case a == 's', a == 't', a == 'm', a == 'd':
		return i + 2
	case a == 'r' && b == 'e', a == 'v' && b == 'e', a == 'l' && b == 'l':
		return i + 3
	}
	return i
}

// digitsEnd skips up to limit digits.
func digitsEnd(text []byte, i, limit int) int {
	for ; limit > 0; limit-- {
		c, next := classAt(text, i)
		if c != number {
			break
		}
		i = next
	}
	return i
}

// spaceEnd matches spacePattern: white space through its last newline, if it has one.
func spaceEnd(text []byte, i int) int {
	end := skip(text, i, space)
	for j := end; j > i; j-- {
		if isNewline(text[j-1]) {
			return j
		}
	}
	return leaveLastSpace(text, i, end)
}

// leaveLastSpace shortens a run of white space by one character, which goes with the next word.
func leaveLastSpace(text []byte, start, end int) int {
	if _, size := utf8.DecodeLastRune(text[:end]); end < len(text) && end-size > start {
		return end - size
	}
	return end
}

func skipNewlines(text []byte, i int) int {
	for i < len(text) && isNewline(text[i]) {
		i++
	}
	return i
}

func isNewline(b byte) bool     { return b == '\n' || b == '\r' }
func isASCIILetter(b byte) bool { return (b|0x20)-'a' < 26 }
