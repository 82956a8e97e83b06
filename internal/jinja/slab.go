package jinja

// slab hands out pieces of one allocation, since a long chat is thousands of small objects.
type slab[T any] []T

const maxSlab = 1 << 15

// take returns an empty slice with room for n items.
func (s *slab[T]) take(n int) []T {
	if cap(*s)-len(*s) < n {
		*s = make([]T, 0, max(n, min(2*cap(*s), maxSlab), 16)) // earlier pieces keep the old allocation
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
