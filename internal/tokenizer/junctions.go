package tokenizer

import (
	"slices"
	"unicode/utf8"
)

// junctions knows between which characters some merge joins two tokens. Anywhere else a word falls
// apart into fragments that can be merged, and cached, on their own. That is what makes CJK text and
// models without a splitter fast. It may report a junction that does not exist, which costs only time.
type junctions struct {
	bytes [1 << 16 / 64]uint64 // pairs of ASCII characters, and of bytes where a token holds part of a character
	runes [1 << 19 / 64]uint64 // hashes of the other pairs of characters
	// apart is 1 for each byteContext that is neither at a junction nor inside a character.
	apart [1 << 16]uint8
}

func newJunctions() *junctions {
	j := new(junctions)
	for pair := range j.apart {
		if utf8.RuneStart(byte(pair)) {
			j.apart[pair] = 1
		}
	}
	return j
}

func runePair(a, b rune) uint32 {
	return uint32((uint64(a)<<21 | uint64(b)) * hashMultiplier >> (64 - 19))
}

// byteContext describes a place by the bytes on either side. It gives ▁ a first byte of its own, or
// it could not be told from the quotation marks and dashes that many merges join.
func byteContext(last, first, second byte) uint16 {
	isMarker := (uint32((first^"▁"[0])|(second^"▁"[1])) - 1) >> 24 // 0xFF or 0, without a branch
	return uint16(last)<<8 | uint16(first) | uint16(isMarker)
}

func (j *junctions) add(left, right []byte) {
	if len(left) == 0 || len(right) == 0 {
		return
	}
	last := left[len(left)-1]
	if len(right) > 1 {
		j.apart[byteContext(last, right[0], right[1])] = 0
	} else {
		j.apart[byteContext(last, right[0], 0)], j.apart[byteContext(last, right[0], "▁"[1])] = 0, 0
	}
	a, _ := utf8.DecodeLastRune(left)
	b, _ := utf8.DecodeRune(right)
	if a|b < utf8.RuneSelf || a == utf8.RuneError || b == utf8.RuneError {
		bitset(j.bytes[:]).add(bytePair(left[len(left)-1], right[0]))
	} else {
		bitset(j.runes[:]).add(runePair(a, b))
	}
}

// joins returns 1 if a merge may join a, which ends in lastByte, to b, which starts with firstByte, and else 0.
func (j *junctions) joins(a, b rune, lastByte, firstByte byte) int {
	bytes, runes := bytePair(lastByte, firstByte), runePair(a, b)
	return int(j.bytes[bytes/64]>>(bytes%64)|j.runes[runes/64]>>(runes%64)) & 1
}

// reachInto reports whether a merge may join part of the character word[start:end] to a neighbour.
func (j *junctions) reachInto(word []byte, start, end int) bool {
	pairs := bitset(j.bytes[:])
	return start > 0 && pairs.has(bytePair(word[start-1], word[start])) ||
		end < len(word) && pairs.has(bytePair(word[end-1], word[end]))
}

// split is like a scanner's, for models that have none. It judges by bytes alone, which is quick and
// finds the ends of words in ASCII text.
func (j *junctions) split(bounds []uint32, text []byte) []uint32 {
	n, base := len(bounds), bounds[len(bounds)-1]
	ends, seconds := (*[maxBatch + 1]uint32)(bounds[:maxBatch+1]), text[2:len(text)+1] // into the padding
	for i, second := range seconds {
		ends[n] = base + uint32(i) + 1
		if n += int(j.apart[byteContext(text[i], text[i+1], second)]); n > wordBatch {
			return ends[:n]
		}
	}
	return append(ends[:n], base+uint32(len(text)))
}

// appendCuts appends base plus each offset inside word where it falls apart.
func (j *junctions) appendCuts(cuts []uint32, word []byte, base uint32) []uint32 {
	n := len(cuts)
	cuts = slices.Grow(cuts, len(word))[:n+len(word)]
	previous, i := decodeRune(word, 0)
	for i < len(word) {
		r, size := rune(word[i]), 1
		if r >= utf8.RuneSelf {
			if r, size = decodeThreeBytes(word, i), 3; r < 0 {
				r, size = utf8.DecodeRune(word[i:])
			}
		}
		cuts[n] = base + uint32(i)
		n += 1 - j.joins(previous, r, word[i-1], word[i])
		previous, i = r, i+size
	}
	return cuts[:n]
}
