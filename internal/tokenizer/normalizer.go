package tokenizer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

// normalizer returns text in its normal form: either part of text, or the content of buffer.
type normalizer func(buffer *[]byte, text []byte, at position) []byte

// addNormalizer appends the steps of spec.
func (t *Tokenizer) addNormalizer(spec *componentSpec) error {
	if spec == nil {
		return nil
	}
	switch spec.Type {
	case "Sequence":
		for _, step := range spec.Normalizers {
			if err := t.addNormalizer(step); err != nil {
				return err
			}
		}
	case "NFC", "NFKC", "NFD", "NFKD":
		form := normalForms[spec.Type]()
		t.normalizers = append(t.normalizers, form.normalize)
		t.cuts.forms = append(t.cuts.forms, form)
	case "Prepend":
		t.normalizers = append(t.normalizers, prepend(spec.Prepend))
		t.cuts.onlyAtTokens = t.cuts.onlyAtTokens || spec.Prepend != "▁"
	case "Replace":
		if spec.Pattern.String == "" {
			return t.addRegexReplace(spec.Pattern.Regex, spec.Content)
		}
		t.normalizers = append(t.normalizers, replace(spec.Pattern.String, spec.Content))
		t.cuts.noteReplacement(spec.Pattern.String, spec.Content)
	case "Strip":
		t.normalizers = append(t.normalizers, strip(spec.StripLeft, spec.StripRight))
		t.cuts.onlyAtTokens = true
	case "BertNormalizer":
		t.addBertNormalizer(spec)
		t.cuts.onlyAtTokens = true
	case "Lowercase":
		t.normalizers = append(t.normalizers, eachRune(appendLower))
		t.cuts.onlyAtTokens = true
	case "Precompiled":
		table, err := parseCharacterMap(spec.CharacterMap)
		if err != nil {
			return err
		}
		t.normalizers = append(t.normalizers, table.normalize)
		t.cuts.onlyAtTokens = true
	default:
		return fmt.Errorf("unsupported normalizer %q", spec.Type)
	}
	return nil
}

func (t *Tokenizer) addRegexReplace(pattern, replacement string) error {
	if pattern == "" {
		return errors.New("the normalizer Replace has no pattern")
	}
	match, err := regexMatcher(pattern)
	if err != nil {
		return fmt.Errorf("unsupported pattern %q in the normalizer Replace: %w", pattern, err)
	}
	t.cuts.onlyAtTokens = true
	t.normalizers = append(t.normalizers, func(buffer *[]byte, text []byte, _ position) []byte {
		out, done := (*buffer)[:0], 0
		match(text, func(start, end int) {
			out, done = append(append(out, text[done:start]...), replacement...), end
		})
		*buffer = padded(append(out, text[done:]...))
		return *buffer
	})
	return nil
}

func prepend(prefix string) normalizer {
	return func(buffer *[]byte, text []byte, at position) []byte {
		if len(text) == 0 || at == midPiece {
			return text
		}
		*buffer = padded(append(append((*buffer)[:0], prefix...), text...))
		return *buffer
	}
}

func replace(pattern, replacement string) normalizer {
	old := []byte(pattern)
	return func(buffer *[]byte, text []byte, _ position) []byte {
		*buffer = padded(appendReplaced((*buffer)[:0], text, old, replacement))
		return *buffer
	}
}

func appendReplaced(dst, text, old []byte, replacement string) []byte {
	if string(old) == " " && replacement == "▁" {
		return appendMarkingSpaces(dst, text)
	}
	for {
		i := bytes.Index(text, old)
		if i < 0 {
			return append(dst, text...)
		}
		dst, text = append(append(dst, text[:i]...), replacement...), text[i+len(old):]
	}
}

// appendMarkingSpaces replaces each space with ▁, without a branch that words would mispredict.
func appendMarkingSpaces(dst, text []byte) []byte {
	const marker = 0x8196E2 // the bytes of ▁, lowest first
	n := len(dst)
	dst = slices.Grow(dst, len(text)+2*bytes.Count(text, []byte(" "))+4)
	dst = dst[:cap(dst)]
	for _, b := range text {
		blank := (uint32(b^' ') - 1) >> 31
		binary.LittleEndian.PutUint32(dst[n:n+4], uint32(b)+blank*(marker-' '))
		n += 1 + 2*int(blank)
	}
	return dst[:n]
}

func strip(left, right bool) normalizer {
	return func(_ *[]byte, text []byte, _ position) []byte {
		if left {
			text = text[skip(text, 0, space):]
		}
		if right {
			text = text[:len(bytes.TrimRightFunc(text, isSpace))]
		}
		return text
	}
}
