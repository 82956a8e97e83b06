package tokenizer

import (
	"encoding/binary"
	"unicode/utf8"
)

// junctions knows between which characters some merge joins two tokens. Anywhere else a word falls
// apart into fragments that can be merged on their own. That is what makes long words and
// models without a splitter fast. It may report a junction that does not exist, which costs only time.
type junctions struct {
	bytes [1 << 16 / 64]uint64 // pairs of ASCII characters, and of bytes where a token holds part of a character
	runes [1 << 19 / 64]uint64 // hashes of the other pairs of characters
	// triples has a hash of each pair in bytes that starts beyond ASCII, with each byte that may follow it.
	triples [1 << 18 / 64]uint64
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

// byteTriple hashes three bytes, the first of them highest.
func byteTriple(bytes uint32) uint32 { return bytes * (hashMultiplier >> 32) >> (32 - 18) }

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
		j.addBytes(last, right)
	} else {
		bitset(j.runes[:]).add(runePair(a, b))
	}
}

func (j *junctions) addBytes(last byte, right []byte) {
	bitset(j.bytes[:]).add(bytePair(last, right[0]))
	if last < utf8.RuneSelf || !utf8.RuneStart(right[0]) {
		return
	}
	for second := range uint32(256) {
		if len(right) == 1 || byte(second) == right[1] {
			bitset(j.triples[:]).add(byteTriple(bytePair(last, right[0])<<8 | second))
		}
	}
}

// joins reports whether a merge may join a, which ends in lastByte, to b, which starts with firstByte.
func (j *junctions) joins(a, b rune, lastByte, firstByte byte) bool {
	return bitset(j.bytes[:]).has(bytePair(lastByte, firstByte)) || bitset(j.runes[:]).has(runePair(a, b))
}

// splitsCharacter reports whether a merge at word[i], which is neither its start nor its end, may take only part of a character.
func (j *junctions) splitsCharacter(word []byte, i int) bool {
	b := binary.BigEndian.Uint32(word[i-1:i+3]) >> 8 // into the padding
	if word[i-1] < utf8.RuneSelf || !utf8.RuneStart(word[i]) {
		return bitset(j.bytes[:]).has(b >> 8)
	}
	return j.hasTriple(b)
}

func (j *junctions) hasTriple(bytes uint32) bool { return bitset(j.triples[:]).has(byteTriple(bytes)) }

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

// nextCut returns the first offset from i on, which must be above zero, where word falls apart, or its length.
func (j *junctions) nextCut(word []byte, i int) int {
	for i < len(word) && !utf8.RuneStart(word[i]) {
		i++
	}
	previous, _ := utf8.DecodeLastRune(word[:i])
	for i < len(word) {
		r, size := decodeRune(word, i)
		if !j.joins(previous, r, word[i-1], word[i]) {
			break
		}
		previous, i = r, i+size
	}
	return i
}
