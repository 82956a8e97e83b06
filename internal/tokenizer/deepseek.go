package tokenizer

import (
	"slices"
	"unicode/utf8"
)

// deepSeekPatterns are three steps that each isolate their matches. One scanner does the work of all.
var deepSeekPatterns = []string{
	`\p{N}{1,3}`,
	"[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
	"[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+" +
		`|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*` + spacePattern,
}

var deepSeekScanner = &scanner{grammar: deepSeekGrammar, maxDigits: 3}

func startsAsDeepSeek(steps []*componentSpec) bool {
	return len(steps) >= len(deepSeekPatterns) && slices.EqualFunc(steps[:len(deepSeekPatterns)], deepSeekPatterns, func(step *componentSpec, pattern string) bool {
		return step != nil && step.Type == "Split" && step.Behavior == "Isolated" && escapeNewlines.Replace(step.Pattern.Regex) == pattern
	})
}

func isHanOrKana(r rune) bool { return firstHan <= r && r <= lastHan || 0x3040 <= r && r <= 0x30FF }

// deepSeekPiece is what the first two steps hand to the third: it has no digits, and is either all Han and kana (true) or has none.
type deepSeekPiece bool

// classAt gives no class to a character that starts the next piece, as at the end of the text.
func (p deepSeekPiece) classAt(text []byte, i int) (c class, next int) {
	if i >= len(text) {
		return 0, i
	}
	r, size := rune(text[i]), 1
	if r >= utf8.RuneSelf {
		r, size = decodeRune(text, i)
	}
	if isHanOrKana(r) != bool(p) {
		return 0, i
	}
	return classes[r] &^ number, i + size
}

func (p deepSeekPiece) skip(text []byte, i int, set class) int {
	for {
		c, next := p.classAt(text, i)
		if c&set == 0 {
			return i
		}
		i = next
	}
}

func deepSeekWordEnd(text []byte, i int) int {
	if end := skipHan(text, i); end > i {
		return deepSeekPiece(true).skip(text, end, letter|mark)
	}
	r, size := decodeRune(text, i)
	first, next, p := classes[r], i+size, deepSeekPiece(isHanOrKana(r))
	if first == number {
		return digitsEnd(text, next, 2)
	}
	second, afterSecond := p.classAt(text, next)
	switch {
	case first == symbol && r < utf8.RuneSelf && second != 0 && isASCIILetter(text[next]):
		for next < len(text) && isASCIILetter(text[next]) {
			next++
		}
		return next
	case second&(letter|mark) != 0 && first != symbol && !isNewline(text[i]):
		return p.skip(text, afterSecond, letter|mark)
	case first&(letter|mark) != 0:
		return next
	case first == symbol, r == ' ' && second == symbol:
		if second == symbol {
			next = p.skip(text, afterSecond, symbol)
		}
		if p {
			return next
		}
		return skipNewlines(text, next)
	case first == space:
		end := skip(text, next, space)
		if c, _ := p.classAt(text, end); c == 0 {
			text = text[:end]
		}
		return spaceEnd(text, i)
	}
	// No alternative matches, and the gap up to the next match is a word too.
	end := p.skip(text, next, other)
	if c, _ := p.classAt(text, end); c&(letter|mark) != 0 {
		_, size := utf8.DecodeLastRune(text[:end])
		return end - size
	}
	return end
}
