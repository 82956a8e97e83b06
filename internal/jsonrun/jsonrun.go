// Package jsonrun finds the runs of a JSON string that need no unescaping. Prompts are most of a
// request's body, so this is most of the work of reading one. It is pure and safe for concurrent use.
package jsonrun

import (
	"encoding/binary"
	"math/bits"
	"unicode/utf8"
)

// End returns the offset of the first quote, backslash or control byte from i on, or the length of
// data, and whether the bytes before it are ASCII. i must not be past that length.
func End(data []byte, i int) (end int, ascii bool) {
	n, ascii := length(data[i:])
	return i + n, ascii
}

// portableLength looks at eight bytes at a time.
func portableLength(data []byte) (n int, ascii bool) {
	const eachByte, highBits = 0x0101010101010101, 0x8080808080808080
	var union uint64
	for ; n+8 <= len(data); n += 8 {
		w := binary.LittleEndian.Uint64(data[n:])
		// The first byte that ends the run gets its high bit marked. Later ones may be marked wrongly.
		if marks := ((w ^ '"'*eachByte - eachByte) | (w ^ '\\'*eachByte - eachByte) | (w - ' '*eachByte)) &^ w & highBits; marks != 0 {
			return n + bits.TrailingZeros64(marks)/8, (union|w&(marks^(marks-1)))&highBits == 0
		}
		union |= w
	}
	ascii = union&highBits == 0
	for ; n < len(data) && data[n] != '"' && data[n] != '\\' && data[n] >= ' '; n++ {
		ascii = ascii && data[n] < utf8.RuneSelf
	}
	return n, ascii
}
