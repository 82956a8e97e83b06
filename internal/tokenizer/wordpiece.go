package tokenizer

import (
	"errors"
	"unicode"
	"unicode/utf8"
)

// wordModel is a model other than BPE. These serve embedding models, whose texts are short, so they have no word cache.
type wordModel interface {
	appendTokens(dst []uint32, word []byte) []uint32
}

// wordPiece is BERT's model: it takes the longest token that fits, again and again.
type wordPiece struct {
	vocab         *vocabulary
	prefix        string // of every token but a word's first
	unknown       uint32
	maxCharacters int // a longer word is unknown
}

func newWordPiece(spec *modelSpec) (*wordPiece, error) {
	if spec.UnknownToken == nil {
		return nil, errors.New("the WordPiece model has no unk_token")
	}
	unknown := spec.Vocab.id([]byte(*spec.UnknownToken))
	if unknown == noID {
		return nil, errors.New("the WordPiece model's unk_token is not in its vocabulary")
	}
	return &wordPiece{vocab: spec.Vocab, prefix: spec.SubwordPrefix, unknown: unknown, maxCharacters: spec.MaxWordCharacters}, nil
}

func (m *wordPiece) appendTokens(dst []uint32, word []byte) []uint32 {
	if utf8.RuneCount(word) > m.maxCharacters {
		return append(dst, m.unknown)
	}
	var buffer [128]byte
	out, prefix := dst, ""
	for len(word) > 0 {
		candidate := append(append(buffer[:0], prefix...), word...)
		id := m.vocab.id(candidate)
		for id == noID {
			candidate = candidate[:len(candidate)-1]
			if len(candidate) == len(prefix) {
				return append(dst, m.unknown)
			}
			id = m.vocab.id(candidate)
		}
		out, word, prefix = append(out, id), word[len(candidate)-len(prefix):], m.prefix
	}
	return out
}

// addBertNormalizer appends the steps that spec turns on, in Hugging Face's order.
func (t *Tokenizer) addBertNormalizer(spec *componentSpec) {
	if spec.CleanText {
		t.normalizers = append(t.normalizers, eachRune(appendCleaned))
	}
	if spec.HandleChinese {
		t.normalizers = append(t.normalizers, eachRune(appendSpacingHan))
	}
	if spec.StripAccents == nil && spec.Lowercase || spec.StripAccents != nil && *spec.StripAccents {
		t.normalizers = append(t.normalizers, normalForms["NFD"]().normalize, eachRune(appendUnlessAccent))
	}
	if spec.Lowercase {
		t.normalizers = append(t.normalizers, eachRune(appendLower))
	}
}

// eachRune makes a normalizer of what one character becomes.
func eachRune(appendChanged func(dst []byte, r rune) []byte) normalizer {
	return func(buffer *[]byte, text []byte, _ position) []byte {
		out := (*buffer)[:0]
		for _, r := range string(text) {
			out = appendChanged(out, r)
		}
		*buffer = padded(out)
		return *buffer
	}
}

func appendCleaned(dst []byte, r rune) []byte {
	switch {
	case inRanges(bertControlRanges, r):
		return dst
	case unicode.IsSpace(r):
		return append(dst, ' ')
	}
	return utf8.AppendRune(dst, r)
}

// bertHan is the characters that BERT takes for words of their own.
var bertHan = &unicode.RangeTable{
	R16: []unicode.Range16{{Lo: 0x3400, Hi: 0x4DBF, Stride: 1}, {Lo: 0x4E00, Hi: 0x9FFF, Stride: 1}, {Lo: 0xF900, Hi: 0xFAFF, Stride: 1}},
	R32: []unicode.Range32{
		{Lo: 0x20000, Hi: 0x2A6DF, Stride: 1}, {Lo: 0x2A700, Hi: 0x2B81F, Stride: 1},
		{Lo: 0x2B920, Hi: 0x2CEAF, Stride: 1}, {Lo: 0x2F800, Hi: 0x2FA1F, Stride: 1},
	},
}

func appendSpacingHan(dst []byte, r rune) []byte {
	if unicode.Is(bertHan, r) {
		return append(utf8.AppendRune(append(dst, ' '), r), ' ')
	}
	return utf8.AppendRune(dst, r)
}

func appendUnlessAccent(dst []byte, r rune) []byte {
	if inRanges(bertAccentRanges, r) {
		return dst
	}
	return utf8.AppendRune(dst, r)
}

func appendLower(dst []byte, r rune) []byte {
	if r == 'İ' { // the one letter whose lower case is two characters
		return append(dst, "i\u0307"...)
	}
	return utf8.AppendRune(dst, unicode.ToLower(r))
}

func isBertPunctuation(r rune) bool { return inRanges(bertPunctuationRanges, r) }

// runeMatcher matches each character that passes a test.
func runeMatcher(matches func(rune) bool) matcher {
	return func(text []byte, found func(start, end int)) {
		for i := 0; i < len(text); {
			r, size := utf8.DecodeRune(text[i:])
			if matches(r) {
				found(i, i+size)
			}
			i += size
		}
	}
}
