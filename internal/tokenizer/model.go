package tokenizer

import (
	"bytes"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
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
	basicRuneIDs *[1 << 16]uint32
	highRuneIDs  map[rune]uint32

	pairs     pairTable
	merged    []uint32 // the id that each rank makes; nil if that is the rank itself
	byteRanks []uint32 // the ranks of pairs of bytes, in a byte-level model
	junctions *junctions

	// unmergeable holds the tokens that merging their own text does not give, if the model has
	// ignore_merges. A whole word with such a text is that token nonetheless.
	unmergeable     map[string]uint32
	unmergeableEnds bitset // their last two bytes, which spare most words a search
}

// newModel also returns the model's first word cache.
func newModel(spec *modelSpec, byteLevel bool) (*model, *wordCache, error) {
	m := &model{byteLevel: byteLevel, fuseUnknown: spec.FuseUnknown, unknownID: noID, unmergeable: map[string]uint32{}, unmergeableEnds: newBitset(1 << 16)}
	if spec.UnknownToken != nil {
		m.unknownID = spec.Vocab.id([]byte(*spec.UnknownToken))
	}
	texts := spec.Vocab.tokenTexts
	if byteLevel {
		texts = texts.rewritten(func(dst, token []byte) []byte {
			text, _ := appendFromByteAlphabet(dst, token) // empty if no word can contain it
			return text
		}, nil)
	}
	m.indexSymbols(spec, &texts)
	if m.lossy && spec.UnknownToken != nil && m.unknownID == noID {
		return nil, nil, fmt.Errorf("unk_token %q is not in the vocabulary", *spec.UnknownToken)
	}
	if m.lossy && byteLevel && spec.ByteFallback {
		return nil, nil, errors.New("unsupported byte_fallback in a byte-level model that lacks some bytes")
	}
	merges, err := m.resolveMerges(spec, &texts)
	if err != nil {
		return nil, nil, err
	}
	m.indexMerges(merges, &texts)
	words := newWordCache(spec.Vocab.count, rand.Uint64())
	if needed := m.indexWords(merges, &texts, spec.IgnoreMerges, words); len(needed) < len(merges) {
		merges = needed
		m.indexMerges(merges, &texts)
	}
	if byteLevel {
		m.indexCharacters(merges, &texts)
	}
	m.rankByID()
	return m, words, nil
}

func lastBytes(word []byte) uint32 { return bytePair(word[max(len(word)-2, 0)], word[len(word)-1]) }

func (m *model) unmergeableID(word []byte) (id uint32, ok bool) {
	if len(m.unmergeable) > 0 && m.unmergeableEnds.has(lastBytes(word)) {
		id, ok = m.unmergeable[string(word)]
	}
	return id, ok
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
func (m *model) noteRune(text []byte, id uint32) {
	switch r, size := utf8.DecodeRune(text); {
	case len(text) == 0 || size != len(text) || size != utf8.RuneLen(r):
	case int(r) < len(m.basicRuneIDs):
		m.basicRuneIDs[r] = id + 1
	default:
		m.highRuneIDs[r] = id + 1
	}
}

func (m *model) indexSymbols(spec *modelSpec, texts *tokenTexts) {
	m.basicRuneIDs, m.highRuneIDs = new([1 << 16]uint32), map[rune]uint32{}
	for id, text := range texts.all() {
		if len(text) == 1 || !m.byteLevel {
			m.noteRune(text, id)
		}
	}
	for b := range m.byteIDs {
		id := uint32(noID)
		if m.byteLevel {
			id = spec.Vocab.id(utf8.AppendRune(nil, byteAlphabet[b]))
		} else if spec.ByteFallback {
			id = spec.Vocab.id(fmt.Appendf(nil, "<0x%02X>", b))
		}
		if id == noID && !m.byteLevel && b < utf8.RuneSelf {
			id = spec.Vocab.id([]byte{byte(b)})
		}
		m.byteIDs[b], m.lossy = id, m.lossy || id == noID
	}
}

// merge joins two tokens into a third. Its rank is its place in a list.
type merge struct{ left, right, both uint32 }

func (m merge) key() uint64 { return pairKey(m.left, m.right) }

func (m *model) resolveMerges(spec *modelSpec, texts *tokenTexts) ([]merge, error) {
	// A merge of a token that stands in for other text than its own would make junctions wrong.
	standsIn := make([]bool, len(spec.Vocab.spans))
	for _, id := range m.byteIDs {
		if id != noID {
			standsIn[id] = len(texts.at(id)) > 1
		} else if m.unknownID != noID {
			standsIn[m.unknownID] = true
		}
	}
	merges := make([]merge, 0, bytes.Count(spec.Merges.text, []byte(`"`))/2)
	err := spec.Merges.each(func(both []byte, cut int) error {
		left, right := both[:cut], both[cut:]
		ids := merge{spec.Vocab.id(left), spec.Vocab.id(right), spec.Vocab.id(both)}
		switch {
		case max(ids.left, ids.right, ids.both) == noID || len(left) == 0 || len(right) == 0:
			return fmt.Errorf("the merge of %q and %q names a token that is not in the vocabulary", left, right)
		case standsIn[ids.left] || standsIn[ids.right]:
			return fmt.Errorf("unsupported merge of a fallback token: %q and %q", left, right)
		case len(merges) == noRank-1:
			return fmt.Errorf("there are more merges than the limit of %d", len(merges))
		}
		merges = append(merges, ids)
		return nil
	})
	return merges, err
}

func (m *model) indexMerges(merges []merge, texts *tokenTexts) {
	m.merged, m.junctions = make([]uint32, len(merges)), newJunctions()
	for rank, merge := range merges {
		m.merged[rank] = merge.both
		m.junctions.add(texts.at(merge.left), texts.at(merge.right))
	}
	m.pairs = newPairTable(merges)
	if m.byteLevel {
		m.byteRanks = make([]uint32, 1<<16)
		for i := range m.byteRanks {
			m.byteRanks[i] = m.pairs.rank(m.byteIDs[i>>8], m.byteIDs[i&0xFF])
		}
	}
}

// rankByID makes the id that a merge gives its rank, if the two are in the same order, as they are in
// most vocabularies. That saves each merge a wait for memory.
func (m *model) rankByID() {
	for rank := 1; rank < len(m.merged); rank++ {
		if m.merged[rank-1] >= m.merged[rank] {
			return
		}
	}
	for i, entry := range m.pairs.slots {
		if entry != emptyPair {
			m.pairs.slots[i] = entry&^noRank | uint64(m.merged[entry&noRank])
		}
	}
	for i, rank := range m.byteRanks {
		if rank != noRank {
			m.byteRanks[i] = m.merged[rank]
		}
	}
	m.merged = nil
}

func (m *model) mergedID(rank uint32) uint32 {
	if m.merged == nil {
		return rank
	}
	return m.merged[rank]
}

// indexWords merges the text of each token, puts those that come out whole in the word cache, and returns
// only the merges that can ever apply. Wherever a token forms, it forms as it does on its own, so of all the
// merges that make it only one counts.
// Many files list every way to split a token, which more than doubles the tables.
func (m *model) indexWords(merges []merge, texts *tokenTexts, ignoreMerges bool, words *wordCache) []merge {
	var g merger
	var ids []uint32
	var word []byte
	applies := make([]bool, len(merges))
	for id, text := range texts.all() {
		word = padded(append(word[:0], text...))
		var lastRank uint32
		if ids, lastRank = g.merge(m, ids[:0], word); len(ids) != 1 || ids[0] != id {
			if ignoreMerges && len(text) > 0 {
				m.unmergeable[string(text)] = id
				m.unmergeableEnds.add(lastBytes(text))
			}
			continue
		}
		if lastRank != noRank {
			applies[lastRank] = true
		}
		words.addToken(word, id)
	}
	needed := merges[:0]
	for rank, merge := range merges {
		if applies[rank] {
			needed = append(needed, merge)
		}
	}
	return needed
}

// indexCharacters finds the characters of a byte-level model that may start out as one token.
func (m *model) indexCharacters(merges []merge, texts *tokenTexts) {
	firstUse := slices.Repeat([]uint32{noRank}, len(texts.spans))
	for rank, merge := range slices.Backward(merges) {
		firstUse[merge.left], firstUse[merge.right] = uint32(rank), uint32(rank)
	}
	for _, merge := range merges {
		if text := texts.at(merge.both); utf8.RuneCount(text) == 1 && m.highestRank(text) < firstUse[merge.both] {
			m.noteRune(text, merge.both)
		}
	}
}

// highestRank returns the highest rank among the merges that make the bytes of a character one token.
func (m *model) highestRank(character []byte) (highest uint32) {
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
