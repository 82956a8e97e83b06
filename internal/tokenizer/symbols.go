package tokenizer

import "unicode/utf8"

// appendSymbols appends the tokens that merging starts from.
func (m *model) appendSymbols(dst []uint32, word []byte) []uint32 {
	if !m.hasBytes(word) {
		return m.appendLossySymbols(dst, word)
	}
	for i := 0; i < len(word); {
		r, size := rune(word[i]), 1
		if r >= utf8.RuneSelf {
			r, size = decodeRune(word, i)
		}
		end, id := i+size, m.runeID(r)
		if id == noID || size == 1 && r == utf8.RuneError || m.byteLevel && size > 1 && m.junctions.reachInto(word, i, end) {
			for _, b := range word[i:end] {
				dst = append(dst, m.byteIDs[b])
			}
		} else {
			dst = append(dst, id)
		}
		i = end
	}
	return dst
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
