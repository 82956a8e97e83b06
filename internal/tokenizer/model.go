package tokenizer

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"unicode/utf8"
)

// model is a BPE vocabulary with its merges. It is never written after newModel.
type model struct {
	byteLevel   bool // the first symbols of a word are its bytes, not its characters
	fuseUnknown bool
	unknownID   uint32
	byteIDs     [256]uint32 // each byte's token, or its fallback token, or noID
	lossy       bool        // some byte has no token

	// The token that a character starts out as, plus one, or zero. In a byte-level model these are a
	// short cut: the characters whose bytes always merge before anything merges with the result.
	basicRuneIDs []uint32
	highRuneIDs  map[rune]uint32

	pairs     pairTable
	merged    []uint32 // the id that each rank makes
	byteRanks []uint32 // the ranks of pairs of bytes, in a byte-level model
	junctions *junctions

	// seeds are short tokens that merging their own text gives. Every word cache starts with them.
	seeds []seedWord
	// unmergeable holds the tokens that merging their own text does not give, if the model has
	// ignore_merges. A whole word with such a text is that token nonetheless.
	unmergeable map[string]uint32
}

func newModel(spec *modelSpec, byteLevel bool) (*model, error) {
	m := &model{byteLevel: byteLevel, fuseUnknown: spec.FuseUnknown, unknownID: noID, unmergeable: map[string]uint32{}}
	if spec.UnknownToken != nil {
		if id, ok := spec.Vocab[*spec.UnknownToken]; ok {
			m.unknownID = id
		}
	}
	texts := tokenSpellings(spec.Vocab, nil)
	if byteLevel {
		for id, spelling := range texts {
			text, ok := fromByteAlphabet(spelling)
			if texts[id] = text; !ok {
				texts[id] = "" // no word can contain it
			}
		}
	}
	m.indexSymbols(spec, texts)
	if m.lossy && spec.UnknownToken != nil && m.unknownID == noID {
		return nil, fmt.Errorf("unk_token %q is not in the vocabulary", *spec.UnknownToken)
	}
	if m.lossy && byteLevel && spec.ByteFallback {
		return nil, errors.New("unsupported byte_fallback in a byte-level model that lacks some bytes")
	}
	firstUse, err := m.indexMerges(spec, texts)
	if err != nil {
		return nil, err
	}
	m.indexWords(texts, firstUse, spec.IgnoreMerges)
	return m, nil
}

// tableSize returns a power of two that is at least n and 64.
func tableSize(n int) int { return 1 << bits.Len(uint(max(n, 64)-1)) }

// runeID returns the token that a character starts out as, or noID.
func (m *model) runeID(r rune) uint32 {
	if int(r) < len(m.basicRuneIDs) {
		return m.basicRuneIDs[r] - 1
	}
	return m.highRuneIDs[r] - 1
}

// noteRune records a token as what its character starts out as, if it is one character.
func (m *model) noteRune(text string, id uint32) {
	switch r, size := utf8.DecodeRuneInString(text); {
	case text == "" || size != len(text) || size != utf8.RuneLen(r):
	case int(r) < len(m.basicRuneIDs):
		m.basicRuneIDs[r] = id + 1
	default:
		m.highRuneIDs[r] = id + 1
	}
}

func (m *model) indexSymbols(spec *modelSpec, texts []string) {
	m.basicRuneIDs, m.highRuneIDs = make([]uint32, 1<<16), map[rune]uint32{}
	for id, text := range texts {
		if len(text) == 1 || !m.byteLevel {
			m.noteRune(text, uint32(id))
		}
	}
	for b := range m.byteIDs {
		id, ok := spec.Vocab[string(byteAlphabet[b])]
		if !m.byteLevel {
			id, ok = spec.Vocab[fmt.Sprintf("<0x%02X>", b)]
			if ok = ok && spec.ByteFallback; !ok && b < utf8.RuneSelf {
				id, ok = spec.Vocab[string(rune(b))]
			}
		}
		if m.byteIDs[b] = id; !ok {
			m.byteIDs[b], m.lossy = noID, true
		}
	}
}

// indexMerges returns, for each token, the lowest rank at which it merges with another.
func (m *model) indexMerges(spec *modelSpec, texts []string) (firstUse []uint32, err error) {
	m.merged = make([]uint32, len(spec.Merges))
	m.junctions = newJunctions()
	keys, firstUse := make([]uint64, len(spec.Merges)), slices.Repeat([]uint32{noRank}, len(texts))
	for rank, pair := range spec.Merges {
		left, hasLeft := spec.Vocab[pair[0]]
		right, hasRight := spec.Vocab[pair[1]]
		both, hasBoth := spec.Vocab[pair[0]+pair[1]]
		if !hasLeft || !hasRight || !hasBoth || pair[0] == "" || pair[1] == "" {
			return nil, fmt.Errorf("the merge of %q and %q names a token that is not in the vocabulary", pair[0], pair[1])
		}
		keys[rank], m.merged[rank] = pairKey(left, right), both
		firstUse[left], firstUse[right] = min(firstUse[left], uint32(rank)), min(firstUse[right], uint32(rank))
		m.junctions.add(texts[left], texts[right])
	}
	// A token that stands in for other text than its own would make junctions wrong.
	for _, id := range append(m.byteIDs[:], m.unknownID) {
		if id != noID && len(texts[id]) > 1 && firstUse[id] != noRank && (id != m.unknownID || m.lossy) {
			return nil, fmt.Errorf("unsupported merge of the fallback token %q", texts[id])
		}
	}
	m.pairs = newPairTable(keys)
	if m.byteLevel {
		m.byteRanks = make([]uint32, 1<<16)
		for i := range m.byteRanks {
			m.byteRanks[i] = m.pairs.rank(m.byteIDs[i>>8], m.byteIDs[i&0xFF])
		}
	}
	return firstUse, nil
}

// indexWords merges the text of each token, to learn the short cuts that give the same ids.
func (m *model) indexWords(texts []string, firstUse []uint32, ignoreMerges bool) {
	var g merger
	var ids []uint32
	var word []byte
	for i, text := range texts {
		id := uint32(i)
		word = padded(append(word[:0], text...))
		ids = g.merge(m, ids[:0], word)
		switch {
		case text == "":
		case len(ids) != 1 || ids[0] != id:
			if ignoreMerges {
				m.unmergeable[text] = id
			}
		case len(text) <= maxInlineBytes && len(m.seeds) < maxSeedWords:
			m.seeds = append(m.seeds, seedWord{inlineKey(word), id})
			fallthrough
		default:
			if m.byteLevel && utf8.RuneCountInString(text) == 1 && m.lastRank(word) < firstUse[id] {
				m.noteRune(text, id)
			}
		}
	}
}

// lastRank returns the highest rank among the merges that make the bytes of a character one token.
func (m *model) lastRank(character []byte) (highest uint32) {
	var ids []uint32
	for _, b := range character {
		ids = append(ids, m.byteIDs[b])
	}
	for len(ids) > 1 {
		at, lowest := 0, uint32(noRank)
		for i := range len(ids) - 1 {
			if rank := m.pairs.rank(ids[i], ids[i+1]); rank < lowest {
				at, lowest = i, rank
			}
		}
		if lowest == noRank {
			return noRank
		}
		ids, highest = slices.Replace(ids, at, at+2, m.merged[lowest]), max(highest, lowest)
	}
	return highest
}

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
