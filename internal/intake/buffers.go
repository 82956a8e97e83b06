package intake

import (
	"math/bits"
	"sync"
)

// Bodies are the largest part of a router's garbage, so their memory is used again. Smaller ones are not worth it, and larger ones are rare.
const minPooledBytes, maxPooledBytes = 4 << 10, 2 << 20

// pools has one for each size class: four for each doubling, up to maxPooledBytes.
var pools [4*21 + 1]sync.Pool

// sizeClass rounds a size up by less than a quarter.
func sizeClass(size int) (class, rounded int) {
	shift := bits.Len(uint(size-1)) - 3
	quarters := (size-1)>>shift + 1 // 5 to 8
	return 4*shift + quarters, quarters << shift
}

// newBuffer returns an empty buffer with room for at least size bytes.
func newBuffer(size int) []byte {
	if size < minPooledBytes || size > maxPooledBytes {
		return make([]byte, 0, size)
	}
	class, rounded := sizeClass(size)
	if buffer, ok := pools[class].Get().(*[]byte); ok {
		return (*buffer)[:0]
	}
	return make([]byte, 0, rounded)
}

// Recycle lets another request have the memory of a body that was read here. Nothing may refer to it any more.
func Recycle(body []byte) {
	if size := cap(body); size >= minPooledBytes && size <= maxPooledBytes {
		if class, rounded := sizeClass(size); rounded == size {
			pools[class].Put(&body)
		}
	}
}
