package tokenizer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"unicode"
	"unicode/utf8"
)

// unknownPenalty puts an unknown character below the least likely token.
const unknownPenalty = 10

// unigram is SentencePiece's model, as XLM-RoBERTa and T5 use it: the tokens whose scores have the highest sum.
type unigram struct {
	vocab        *vocabulary
	longest      int // in bytes
	unknown      uint32
	unknownScore float64
}

func newUnigram(spec *modelSpec) (*unigram, error) {
	scores := spec.Vocab.scores
	switch {
	case len(scores) == 0:
		return nil, errors.New("the Unigram model's vocab is not a list of tokens with their scores")
	case spec.ByteFallback:
		return nil, errors.New("unsupported Unigram option byte_fallback")
	case spec.UnknownID == nil || int(*spec.UnknownID) >= len(scores):
		return nil, errors.New("the Unigram model has no unk_id among its tokens")
	}
	m := &unigram{vocab: spec.Vocab, unknown: *spec.UnknownID, unknownScore: slices.Min(scores) - unknownPenalty}
	for _, token := range m.vocab.all() {
		m.longest = max(m.longest, len(token))
	}
	return m, nil
}

// pathEnd is the last token of the best way to spell a word up to some byte.
type pathEnd struct {
	score  float64
	id     uint32
	length int32 // 0 until there is a way
}

func (m *unigram) appendTokens(dst []uint32, word []byte) []uint32 {
	best := make([]pathEnd, len(word)+1)
	offer := func(start, end int, id uint32, score float64) {
		score += best[start].score
		if best[end].length == 0 || score > best[end].score {
			best[end] = pathEnd{score, id, int32(end - start)}
		}
	}
	for start := 0; start < len(word); {
		_, size := utf8.DecodeRune(word[start:])
		for end := start + size; end <= min(len(word), start+max(m.longest, size)); end++ {
			if id := m.vocab.id(word[start:end]); id != noID {
				offer(start, end, id, m.vocab.scores[id])
			} else if end == start+size {
				offer(start, end, m.unknown, m.unknownScore)
			}
		}
		start += size
	}
	first := len(dst)
	for end := len(word); end > 0; end -= int(best[end].length) {
		// A run of unknown characters is one token.
		if id := best[end].id; id != m.unknown || len(dst) == first || dst[len(dst)-1] != id {
			dst = append(dst, id)
		}
	}
	slices.Reverse(dst[first:])
	return dst
}

// characterMap is SentencePiece's compiled table of replacements: a double-array trie, and the texts that it leads to.
type characterMap struct {
	units []uint32
	texts []byte // each ends in a zero byte
}

func parseCharacterMap(data []byte) (*characterMap, error) {
	if len(data) < 8 || uint64(binary.LittleEndian.Uint32(data)) > uint64(len(data)-4) {
		return nil, errors.New("the Precompiled normalizer's precompiled_charsmap is missing or cut short")
	}
	size := int(binary.LittleEndian.Uint32(data))
	m := &characterMap{units: make([]uint32, size/4), texts: data[4+size:]}
	_, err := binary.Decode(data[4:], binary.LittleEndian, m.units)
	return m, err
}

func (m *characterMap) unit(i uint32) uint32 {
	if int64(i) >= int64(len(m.units)) {
		return 0
	}
	return m.units[i]
}

// replacement looks up the shortest start of text that has one.
func (m *characterMap) replacement(text []byte) ([]byte, bool) {
	const leafBit, valueBit = 1 << 8, 1 << 31
	offset := func(unit uint32) uint32 { return unit >> 10 << (unit & (1 << 9) >> 6) }
	node := offset(m.unit(0))
	for _, b := range text {
		node ^= uint32(b)
		unit := m.unit(node)
		if b == 0 || unit&(valueBit|0xFF) != uint32(b) {
			break
		}
		node ^= offset(unit)
		if unit&leafBit != 0 {
			found, _, _ := bytes.Cut(m.texts[min(int(m.unit(node)&^valueBit), len(m.texts)):], []byte{0})
			return found, true
		}
	}
	return nil, false
}

// normalize does as Hugging Face does: it tries a short cluster of a character and its marks as a whole, and else each character.
func (m *characterMap) normalize(buffer *[]byte, text []byte, _ position) []byte {
	const maxClusterBytes = 5
	out := (*buffer)[:0]
	for len(text) > 0 {
		cluster := text[:clusterLength(text)]
		text = text[len(cluster):]
		if found, ok := m.replacement(cluster); ok && len(cluster) <= maxClusterBytes {
			out = append(out, found...)
			continue
		}
		for len(cluster) > 0 {
			_, size := utf8.DecodeRune(cluster)
			found, ok := m.replacement(cluster[:size])
			if !ok {
				found = cluster[:size]
			}
			out, cluster = append(out, found...), cluster[size:]
		}
	}
	*buffer = padded(out)
	return *buffer
}

// clusterLength measures the first character with the marks that follow it.
func clusterLength(text []byte) int {
	if bytes.HasPrefix(text, []byte("\r\n")) {
		return 2
	}
	first, length := utf8.DecodeRune(text)
	if !extendsCluster(first) && unicode.In(first, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp) {
		return length
	}
	for {
		r, size := utf8.DecodeRune(text[length:])
		if !extendsCluster(r) {
			return length
		}
		length += size
	}
}

func extendsCluster(r rune) bool {
	const zeroWidthJoiner, thaiSaraAm, laoAm, firstSkinTone, lastSkinTone = 0x200D, 0x0E33, 0x0EB3, 0x1F3FB, 0x1F3FF
	return r >= utf8.RuneSelf && (unicode.In(r, unicode.M, unicode.Other_Grapheme_Extend) ||
		r == zeroWidthJoiner || r == thaiSaraAm || r == laoAm || firstSkinTone <= r && r <= lastSkinTone)
}
