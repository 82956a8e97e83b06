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
}

func runePair(a, b rune) uint32 {
	return uint32((uint64(a)<<21 | uint64(b)) * hashMultiplier >> (64 - 19))
}

func (j *junctions) add(left, right string) {
	if left == "" || right == "" {
		return
	}
	a, _ := utf8.DecodeLastRuneInString(left)
	b, _ := utf8.DecodeRuneInString(right)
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
