package tokenizer

import (
	"encoding/binary"
	"iter"
	"unicode"
	"unicode/utf8"
)

// class is a set of character classes. Each character is in exactly one.
type class uint8

const (
	upper    class = 1 << iota // Lu, Lt
	lower                      // Ll
	caseless                   // Lm, Lo
	mark                       // M
	number                     // N
	symbol                     // P, S
	space                      // \s
	other                      // controls and unassigned code points

	letter = upper | lower | caseless
)

// classes holds the class of each code point, as Hugging Face's regex engine sees it.
var classes [unicode.MaxRune + 1]class

func init() {
	for i := range classes {
		classes[i] = other
	}
	for c, ranges := range classRanges {
		for r := range eachInRanges(ranges) {
			classes[r] = c
		}
	}
}

var classRanges = map[class][]rune{
	upper: upperRanges, lower: lowerRanges, caseless: caselessRanges, mark: markRanges,
	number: numberRanges, symbol: symbolRanges, space: spaceRanges,
}

// eachInRanges yields the code points of pairs of a first and a last.
func eachInRanges(ranges []rune) iter.Seq[rune] {
	return func(yield func(rune) bool) {
		for i := 0; i < len(ranges); i += 2 {
			for r := ranges[i]; r <= ranges[i+1]; r++ {
				if !yield(r) {
					return
				}
			}
		}
	}
}

// inRanges reports whether r lies in one of the sorted pairs of first and last code points.
func inRanges(ranges []rune, r rune) bool {
	low, high := 0, len(ranges)/2
	for low < high {
		switch mid := (low + high) / 2; {
		case r < ranges[2*mid]:
			high = mid
		case r > ranges[2*mid+1]:
			low = mid + 1
		default:
			return true
		}
	}
	return false
}

// decodeThreeBytes returns the character at i if it takes three bytes, as those of CJK text do, and
// otherwise -1. Unlike a full decoder it is small enough to be inlined. It reads into the padding.
func decodeThreeBytes(text []byte, i int) rune {
	if i+3 <= len(text) {
		b := binary.LittleEndian.Uint32(text[i : i+4])
		if r := b&0x0F<<12 | b&0x3F00>>2 | b>>16&0x3F; b&0xC0C0F0 == 0x8080E0 && r>>11 != 0 && r>>11 != 0xD800>>11 {
			return rune(r)
		}
	}
	return -1
}

// skipASCII returns the offset of the first byte from i on that is not ASCII, or the text's length.
func skipASCII(text []byte, i int) int {
	if i < len(text) && text[i] >= utf8.RuneSelf {
		return i
	}
	for ; i+32 <= len(text); i += 32 {
		b, order := (*[32]byte)(text[i:]), binary.LittleEndian
		if (order.Uint64(b[:])|order.Uint64(b[8:])|order.Uint64(b[16:])|order.Uint64(b[24:]))&0x8080808080808080 != 0 {
			break
		}
	}
	for i+8 <= len(text) && binary.LittleEndian.Uint64(text[i:])&0x8080808080808080 == 0 {
		i += 8
	}
	for i < len(text) && text[i] < utf8.RuneSelf {
		i++
	}
	return i
}

const firstHan, lastHan = 0x4E00, 0x9FA5

// skipHan returns the end of the run of the usual Chinese characters that starts at i. It reads into the padding.
func skipHan(text []byte, i int) int {
	const first, last = 0xE4B88000, 0xE9BEA5FF // firstHan and lastHan in UTF-8, and any byte
	for ; i+3 <= len(text); i += 3 {
		if b := binary.BigEndian.Uint32(text[i : i+4]); b-first > last-first || b&0xC0C000 != 0x808000 {
			break
		}
	}
	return i
}

func decodeRune(text []byte, i int) (r rune, size int) {
	if r = decodeThreeBytes(text, i); r >= 0 {
		return r, 3
	}
	return utf8.DecodeRune(text[i:])
}

// classAt returns the class of the character at i and the offset after it, or no class at the end.
func classAt(text []byte, i int) (c class, next int) {
	if i >= len(text) {
		return 0, i
	}
	if b := text[i]; b < utf8.RuneSelf {
		return classes[b], i + 1
	}
	r, size := decodeRune(text, i)
	return classes[r], i + size
}

// skip returns the end of the run of characters in set that starts at i.
func skip(text []byte, i int, set class) int {
	for i < len(text) {
		r, size := rune(text[i]), 1
		if r >= utf8.RuneSelf {
			if r, size = decodeThreeBytes(text, i), 3; r < 0 {
				r, size = utf8.DecodeRune(text[i:])
			}
		}
		if classes[r]&set == 0 {
			break
		}
		if i += size; r >= firstHan && set&caseless != 0 {
			i = skipHan(text, i)
		}
	}
	return i
}

// bitset is a set of small integers. Its length is a power of two, and members wrap around it.
type bitset []uint64

func newBitset(size int) bitset { return make(bitset, size/64) }

func (s bitset) add(i uint32)      { s[int(i>>6)&(len(s)-1)] |= 1 << (i & 63) }
func (s bitset) has(i uint32) bool { return s[int(i>>6)&(len(s)-1)]>>(i&63)&1 != 0 }

func bytePair(a, b byte) uint32 { return uint32(a)<<8 | uint32(b) }
