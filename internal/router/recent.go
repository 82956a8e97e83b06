package router

// recent is a map that forgets its oldest entries. It keeps two generations, and drops the older
// when the newer is full. The zero value is empty. It is not safe for concurrent use.
type recent[K comparable, V any] struct{ newer, older map[K]V }

// put adds an entry. The latest kept entries are sure to be found, and at most twice as many are held.
func (t *recent[K, V]) put(key K, value V, kept int) {
	if len(t.newer) >= kept {
		t.age()
	}
	if t.newer == nil {
		t.newer = map[K]V{}
	}
	t.newer[key] = value
}

func (t *recent[K, V]) get(key K) (value V, ok bool) {
	if value, ok = t.newer[key]; !ok {
		value, ok = t.older[key]
	}
	return value, ok
}

// age drops the older generation, and starts a new one.
func (t *recent[K, V]) age() { t.newer, t.older = nil, t.newer }
