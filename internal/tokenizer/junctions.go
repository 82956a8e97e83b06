package tokenizer

import "unicode/utf8"

// junctions knows between which characters some merge joins two tokens. Anywhere else a word falls
// apart into fragments that can be merged, and cached, on their own. That is what makes CJK text and
// models without a splitter fast. It may report a junction that does not exist, which costs only time.
type junctions struct {
	bytes bitset // pairs of ASCII characters, and of bytes where a token holds part of a character
	runes bitset // hashes of the other pairs of characters
}

func newJunctions(merges int) junctions {
	return junctions{bytes: newBitset(1 << 16), runes: newBitset(tableSize(8 * merges))}
}

func runePair(a, b rune) uint32 { return uint32((uint64(a)<<21 | uint64(b)) * hashMultiplier >> 40) }

func (j *junctions) add(left, right string) {
	if left == "" || right == "" {
		return
	}
	a, _ := utf8.DecodeLastRuneInString(left)
	b, _ := utf8.DecodeRuneInString(right)
	if a|b < utf8.RuneSelf || a == utf8.RuneError || b == utf8.RuneError {
		j.bytes.add(bytePair(left[len(left)-1], right[0]))
	} else {
		j.runes.add(runePair(a, b))
	}
}

// joins reports whether a merge may join a, which ends in lastByte, to b, which starts with firstByte.
func (j *junctions) joins(a, b rune, lastByte, firstByte byte) bool {
	return j.bytes.has(bytePair(lastByte, firstByte)) || a|b >= utf8.RuneSelf && j.runes.has(runePair(a, b))
}

// split fills ends with the end offsets of the first fragments of word, which must not be empty.
func (j *junctions) split(ends []uint32, word []byte) []uint32 {
	previous, i := decodeRune(word, 0)
	n := 0
	for i < len(word) {
		r, size := rune(word[i]), 1
		if r >= utf8.RuneSelf {
			r, size = decodeRune(word, i)
		}
		ends[n] = uint32(i)
		if !j.joins(previous, r, word[i-1], word[i]) {
			if n++; n == len(ends) {
				return ends
			}
		}
		previous, i = r, i+size
	}
	ends[n] = uint32(i)
	return ends[:n+1]
}
