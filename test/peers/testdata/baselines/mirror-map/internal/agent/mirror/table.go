package mirror

// table finds the entries of an arena through a Go map.
type table[T any] struct {
	arena[T]
	ids map[uint64]entryID
}

func (t *table[T]) preload([]uint64) {}

func (t *table[T]) find(hash uint64) (entryID, *T) {
	if id, found := t.ids[hash]; found {
		return id, t.at(id)
	}
	return 0, nil
}

func (t *table[T]) claim(hash uint64) (id entryID, value *T, added bool) {
	if id, value = t.find(hash); value != nil {
		return id, value, false
	}
	if t.ids == nil {
		t.ids = map[uint64]entryID{}
	}
	id, value = t.allocate(hash)
	t.ids[hash] = id
	return id, value, true
}

func (t *table[T]) delete(id entryID) {
	delete(t.ids, t.hashOf(id))
	t.release(id)
}
