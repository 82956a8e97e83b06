package jinja

import (
	"sync"
	"unsafe"
)

// slab hands out pieces of one allocation, since a long chat is thousands of small objects.
type slab[T any] []T

// maxSlabBytes is where a slab stops doubling.
const maxSlabBytes = 4 << 20

// take returns an empty slice with room for n items.
func (s *slab[T]) take(n int) []T {
	if cap(*s)-len(*s) < n {
		var item T
		most := maxSlabBytes / int(unsafe.Sizeof(item))
		*s = make([]T, 0, max(n, min(2*cap(*s), most), 16)) // earlier pieces keep the old allocation
	}
	start := len(*s)
	*s = (*s)[:start+n]
	return (*s)[start : start : start+n]
}

// one returns a zero item.
func (s *slab[T]) one() *T { return &s.take(1)[:1][0] }

func (s *slab[T]) reset() {
	clear(*s)
	*s = (*s)[:0]
}

// scratch is memory for the values of one render. None of them outlives it, so the next render reuses it.
type scratch struct {
	values slab[Value]
	frames slab[frame]
	loops  slab[loop]
	texts  slab[byte]
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func (s *scratch) release() {
	if cap(s.texts) > maxSlabBytes {
		s.texts = nil
	}
	s.values.reset()
	s.frames.reset()
	s.loops.reset()
	s.texts = s.texts[:0]
	scratches.Put(s)
}
