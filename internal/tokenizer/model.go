package tokenizer

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"strings"
	"unicode/utf8"

	"github.com/zeebo/xxh3"
)

const (
	idBits   = 21
	rankBits = 64 - 2*idBits
	noID     = math.MaxUint32
	noRank   = 1<<rankBits - 1
	// hashMultiplier is 2^64 divided by the golden ratio, which spreads consecutive keys.
	hashMultiplier = 0x9E3779B97F4A7C15
)

// model is a BPE vocabulary with its merges. It is never written after newModel.
type model struct {
	byteLevel    bool // the first symbols of a word are its bytes, not its characters
	ignoreMerges bool // a word that is in the vocabulary is one token, whatever the merges say
	fuseUnknown  bool
	unknownID    uint32
	byteIDs      [256]uint32 // each byte's token, or its fallback token, or noID
	asciiIDs     [utf8.RuneSelf]uint32
	lossy        bool // some valid text has no token

	texts   []string // the bytes that each id matches
	byText  []uint32 // hash table of id+1
	regular bitset   // the ids that merging their own text gives

	pairs     []uint64 // hash table of left id, right id and rank
	pairShift uint8
	merged    []uint32 // the id that each rank makes
	byteRanks []uint32 // the ranks of pairs of bytes, in a byte-level model
	junctions junctions
}

func newModel(spec *modelSpec, byteLevel bool) (*model, error) {
	m := &model{byteLevel: byteLevel, ignoreMerges: spec.IgnoreMerges, fuseUnknown: spec.FuseUnknown, unknownID: noID}
	if spec.UnknownToken != nil {
		if id, ok := spec.Vocab[*spec.UnknownToken]; ok {
			m.unknownID = id
		}
	}
	m.indexVocabulary(spec.Vocab)
	m.indexBytes(spec)
	if m.lossy && spec.UnknownToken != nil && m.unknownID == noID {
		return nil, fmt.Errorf("unk_token %q is not in the vocabulary", *spec.UnknownToken)
	}
	if m.lossy && byteLevel && spec.ByteFallback {
		return nil, errors.New("unsupported byte_fallback in a byte-level model that lacks some bytes")
	}
	if err := m.indexMerges(spec); err != nil {
		return nil, err
	}
	m.regular = newBitset(tableSize(len(m.texts)))
	var scratch merger
	var ids []uint32
	for id, text := range m.texts {
		if ids = scratch.merge(m, ids[:0], []byte(text)); len(ids) == 1 && ids[0] == uint32(id) {
			m.regular.add(uint32(id))
		}
	}
	return m, nil
}

// tableSize returns a power of two that is at least n and 64.
func tableSize(n int) int { return 1 << bits.Len(uint(max(n, 64)-1)) }

func (m *model) indexVocabulary(vocab map[string]uint32) {
	highest := uint32(0)
	for _, id := range vocab {
		highest = max(highest, id)
	}
	m.texts = make([]string, highest+1)
	m.byText = make([]uint32, tableSize(2*len(vocab)))
	mask := uint64(len(m.byText) - 1)
	for text, id := range vocab {
		if m.byteLevel {
			var ok bool
			if text, ok = fromByteAlphabet(text); !ok {
				continue // no word can contain it
			}
		}
		m.texts[id] = text
		hash := xxh3.HashString(text)
		i := hash & mask
		for m.byText[i] != 0 {
			i = (i + 1) & mask
		}
		m.byText[i] = uint32(hash>>32)>>idBits<<idBits | (id + 1)
	}
}

// lookup returns the id of the token whose bytes are text, or noID.
func (m *model) lookup(text []byte) uint32 {
	hash, mask := xxh3.Hash(text), uint64(len(m.byText)-1)
	for i := hash & mask; m.byText[i] != 0; i = (i + 1) & mask {
		entry := m.byText[i]
		if id := entry&(1<<idBits-1) - 1; entry>>idBits == uint32(hash>>32)>>idBits && m.texts[id] == string(text) {
			return id
		}
	}
	return noID
}

func (m *model) indexBytes(spec *modelSpec) {
	for b := range m.byteIDs {
		own := m.lookup([]byte{byte(b)})
		m.byteIDs[b] = own
		if id, ok := spec.Vocab[fmt.Sprintf("<0x%02X>", b)]; ok && spec.ByteFallback && !m.byteLevel {
			m.byteIDs[b] = id
		}
		if b < utf8.RuneSelf {
			m.asciiIDs[b] = own
		}
		m.lossy = m.lossy || m.byteIDs[b] == noID
	}
}

func (m *model) indexMerges(spec *modelSpec) error {
	m.pairs = make([]uint64, tableSize(len(spec.Merges)*2))
	m.pairShift = uint8(64 - bits.Len(uint(len(m.pairs)-1)))
	m.merged = make([]uint32, len(spec.Merges))
	m.junctions = newJunctions(len(spec.Merges))
	standIns := map[uint32]bool{m.unknownID: true}
	if !m.byteLevel {
		for b, id := range m.byteIDs {
			standIns[id] = standIns[id] || b >= utf8.RuneSelf || id != m.asciiIDs[b]
		}
	}
	for rank, pair := range spec.Merges {
		left, hasLeft := spec.Vocab[pair[0]]
		right, hasRight := spec.Vocab[pair[1]]
		both, hasBoth := spec.Vocab[pair[0]+pair[1]]
		if !hasLeft || !hasRight || !hasBoth || pair[0] == "" || pair[1] == "" {
			return fmt.Errorf("the merge of %q and %q names a token that is not in the vocabulary", pair[0], pair[1])
		}
		if standIns[left] || standIns[right] {
			return fmt.Errorf("unsupported merge of a fallback token: %q and %q", pair[0], pair[1])
		}
		key := uint64(left)<<idBits | uint64(right)
		m.pairs[m.pairSlot(key)] = key<<rankBits | uint64(noRank-rank)
		m.merged[rank] = both
		m.junctions.add(m.texts[left], m.texts[right])
	}
	if m.byteLevel {
		m.byteRanks = make([]uint32, 1<<16)
		for i := range m.byteRanks {
			m.byteRanks[i] = m.rank(m.byteIDs[i>>8], m.byteIDs[i&0xFF])
		}
	}
	return nil
}

// pairSlot returns where key is in m.pairs, or where it would go.
func (m *model) pairSlot(key uint64) int {
	i := int(key * hashMultiplier >> (m.pairShift & 63))
	for m.pairs[i] != 0 && m.pairs[i]>>rankBits != key {
		i = (i + 1) & (len(m.pairs) - 1)
	}
	return i
}

// rank returns the priority of merging two tokens, lowest first, or noRank. Ranks are stored
// inverted so that an empty slot reads as noRank.
func (m *model) rank(left, right uint32) uint32 {
	return ^uint32(m.pairs[m.pairSlot(uint64(left)<<idBits|uint64(right))]) & noRank
}

// appendSymbols appends the tokens that merging starts from.
func (m *model) appendSymbols(dst []uint32, word []byte) []uint32 {
	unknown := 0 // Hugging Face holds an unknown token back until the next character of the vocabulary
	for len(word) > 0 {
		id, size := m.byteIDs[word[0]], 1
		if word[0] < utf8.RuneSelf {
			id = m.asciiIDs[word[0]]
		} else if !m.byteLevel {
			_, size = decodeRune(word, 0)
			id = m.lookup(word[:size])
		}
		switch {
		case id != noID:
			if unknown > 0 {
				dst, unknown = append(dst, m.unknownID), 0
			}
			dst = append(dst, id)
		case m.hasBytes(word[:size]):
			for _, b := range word[:size] {
				dst = append(dst, m.byteIDs[b])
			}
		case m.unknownID != noID:
			if unknown > 0 && !m.fuseUnknown {
				dst = append(dst, m.unknownID)
			}
			unknown++
		}
		word = word[size:]
	}
	if unknown > 0 {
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

// byteAlphabet gives each byte the printable character that stands for it in a byte-level
// vocabulary, and alphabetBytes is its inverse, with -1 for other characters.
var byteAlphabet, alphabetBytes = func() (alphabet [256]rune, inverse [0x144]int16) {
	for i := range inverse {
		inverse[i] = -1
	}
	spare := rune(0x100)
	for b := range rune(256) {
		alphabet[b] = b
		if b <= ' ' || 0x7F <= b && b <= 0xA0 || b == 0xAD {
			alphabet[b] = spare
			spare++
		}
		inverse[alphabet[b]] = int16(b)
	}
	return alphabet, inverse
}()

// fromByteAlphabet returns the bytes that token stands for, or token itself and false.
func fromByteAlphabet(token string) (string, bool) {
	var text strings.Builder
	text.Grow(len(token))
	for _, r := range token {
		if int(r) >= len(alphabetBytes) || alphabetBytes[r] < 0 {
			return token, false
		}
		text.WriteByte(byte(alphabetBytes[r]))
	}
	return text.String(), true
}
