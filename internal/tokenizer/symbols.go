package tokenizer

import (
	"encoding/binary"
	"slices"
	"unicode/utf8"
)

// appendSymbols appends the tokens that merging starts from.
func (m *model) appendSymbols(dst []uint32, word []byte) []uint32 {
	if !m.hasBytes(word) {
		return m.appendLossySymbols(dst, word)
	}
	n, splitBefore := len(dst), false
	dst = slices.Grow(dst, len(word))[:n+len(word)]
	for i := 0; i < len(word); {
		if word[i] >= 0xE0 && !splitBefore {
			count := m.copyWideSymbols(dst[n:], word[i:])
			if n, i = n+count, i+3*count; i == len(word) {
				break
			}
		}
		r, size := rune(word[i]), 1
		if r >= utf8.RuneSelf {
			r, size = decodeRune(word, i)
		}
		end, id := i+size, m.runeID(r)
		splitAfter := m.byteLevel && end < len(word) && m.junctions.splitsCharacter(word, end)
		if id == noID || size == 1 && r == utf8.RuneError || splitBefore || splitAfter {
			for _, b := range word[i:end] {
				dst[n] = m.byteIDs[b]
				n++
			}
		} else {
			dst[n] = id
			n++
		}
		i, splitBefore = end, splitAfter
	}
	return dst[:n]
}

// copyWideSymbols is the loop that CJK text spends its time in. It stores the tokens of the first characters
// of text for as long as they take three bytes and plainly start out as one token, and returns how many it stored.
func (m *model) copyWideSymbols(dst []uint32, text []byte) int {
	runeIDs, j := m.basicRuneIDs, m.junctions
	dst = dst[:len(text)/3]
	for n := range dst {
		five := binary.BigEndian.Uint64(text[3*n:3*n+8]) >> 24 // into the padding
		b := uint32(five >> 8)
		r := uint16(b>>12&0xF000 | b>>10&0xFC0 | b>>8&0x3F)
		id := runeIDs[r]
		if b&0xF0C0C000 != 0xE0808000 || r < 0x800 || id == 0 || !utf8.RuneStart(byte(b)) || j.hasTriple(uint32(five)&0xFFFFFF) {
			return n
		}
		dst[n] = id - 1
	}
	return len(dst)
}

// appendLossySymbols is appendSymbols for a word with bytes that have no token.
func (m *model) appendLossySymbols(dst []uint32, word []byte) []uint32 {
	unknown := false // Hugging Face holds an unknown token back until the next known character
	for len(word) > 0 {
		id, size := m.byteIDs[word[0]], 1
		if !m.byteLevel {
			var r rune
			r, size = decodeRune(word, 0)
			id = m.runeID(r)
		}
		switch {
		case id != noID:
			if unknown {
				dst, unknown = append(dst, m.unknownID), false
			}
			dst = append(dst, id)
		case m.hasBytes(word[:size]):
			dst = m.appendSymbols(dst, word[:size])
		case m.unknownID != noID:
			if unknown && !m.fuseUnknown {
				dst = append(dst, m.unknownID)
			}
			unknown = true
		}
		word = word[size:]
	}
	if unknown {
		dst = append(dst, m.unknownID)
	}
	return dst
}

// hasBytes reports whether every byte of text has a token.
func (m *model) hasBytes(text []byte) bool {
	if m.lossy {
		for _, b := range text {
			if m.byteIDs[b] == noID {
				return false
			}
		}
	}
	return true
}
