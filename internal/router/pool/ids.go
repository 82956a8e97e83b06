package pool

import "slices"

// IDs is a set of worker ids, which may name most of a large fleet. It never changes, and the zero value is empty.
type IDs struct{ sorted []string }

// NewIDs returns the set of these ids.
func NewIDs(ids ...string) IDs { return IDs{}.With(ids...) }

// With returns a set that also has these ids.
func (s IDs) With(ids ...string) IDs {
	if len(ids) == 0 {
		return s
	}
	all := slices.Concat(s.sorted, ids)
	slices.Sort(all)
	return IDs{slices.Compact(all)}
}

// Has reports whether id is in the set.
func (s IDs) Has(id string) bool {
	_, found := slices.BinarySearch(s.sorted, id)
	return found
}

func (s IDs) len() int { return len(s.sorted) }
