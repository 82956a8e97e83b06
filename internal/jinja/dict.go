package jinja

import (
	"iter"
	"maps"
	"math"
	"slices"
	"strconv"
)

// Dict is a Python dict: it keeps keys in the order in which they were first set.
// The zero value is empty and ready to use, and a nil *Dict reads as empty.
type Dict struct {
	entries []entry
	index   map[string]int // only for dicts too long to search
}

type entry struct {
	key   string // see renderer.key
	value Value
	// original is the key, unless that is a plain string.
	original *Value
}

const maxSearched = 16

// NewDict returns an empty dict with room for n keys.
func NewDict(n int) *Dict { return &Dict{entries: make([]entry, 0, n)} }

// Len returns the number of keys.
func (d *Dict) Len() int {
	if d == nil {
		return 0
	}
	return len(d.entries)
}

func (d *Dict) find(key string) int {
	if d == nil {
		return -1
	}
	if d.index != nil {
		return d.index[key] - 1
	}
	for i := range d.entries {
		if d.entries[i].key == key {
			return i
		}
	}
	return -1
}

// Get returns a key's value, and whether the key is there.
func (d *Dict) Get(key string) (Value, bool) {
	if i := d.find(key); i >= 0 {
		return d.entries[i].value, true
	}
	return nil, false
}

// At returns a key's value, or nil.
func (d *Dict) At(key string) Value { return d.getOr(key, nil) }

func (d *Dict) getOr(key string, fallback Value) Value {
	if i := d.find(key); i >= 0 {
		return d.entries[i].value
	}
	return fallback
}

// Set adds a key at the end, or replaces its value in place. It returns d.
func (d *Dict) Set(key string, v Value) *Dict {
	d.store(entry{key: key, value: v})
	return d
}

func (d *Dict) store(e entry) {
	if i := d.find(e.key); i >= 0 {
		d.entries[i].value = e.value
		return
	}
	d.entries = append(d.entries, e)
	if d.index != nil {
		d.index[e.key] = len(d.entries)
	} else if len(d.entries) > maxSearched {
		d.index = make(map[string]int, 2*len(d.entries))
		for i, e := range d.entries {
			d.index[e.key] = i + 1
		}
	}
}

// All yields the keys and values in order.
func (d *Dict) All() iter.Seq2[string, Value] {
	return func(yield func(string, Value) bool) {
		for i := range d.Len() {
			if !yield(d.entries[i].key, d.entries[i].value) {
				return
			}
		}
	}
}

// Clone returns a shallow copy.
func (d *Dict) Clone() *Dict {
	if d == nil {
		return &Dict{}
	}
	return &Dict{entries: slices.Clone(d.entries), index: maps.Clone(d.index)}
}

func (e entry) keyValue() Value {
	if e.original != nil {
		return *e.original
	}
	return e.key
}

// key returns the string under which a dict files v, or false if v is not hashable. Equal values
// share one, and those of other types start with a byte that no UTF-8 string holds.
func (r *renderer) key(v Value) (string, bool) {
	if s, ok := asString(v); ok {
		r.scan(s)
		return s, true
	}
	if f, ok := v.(float64); ok && f == math.Trunc(f) && math.Abs(f) < math.MaxInt64 {
		v = int(f)
	}
	if n, ok := asInt(v); ok {
		return "\xff" + strconv.Itoa(n), true
	}
	switch v := v.(type) {
	case nil, float64, bigInt, *undefined:
		return "\xff" + r.repr(v), true
	case tuple:
		r.enter()
		defer r.leave()
		key := []byte("\xff(")
		for _, item := range v {
			part, ok := r.key(item)
			if !ok {
				return "", false
			}
			r.reserve(len(part) + bytesPerStep)
			key = append(append(append(key, strconv.Itoa(len(part))...), ':'), part...)
		}
		return string(key), true
	case List, *Dict:
		return "", false
	}
	r.unsupported("a %s as a key", typeName(v))
	return "", false
}

func (r *renderer) mustKey(v Value) string {
	key, ok := r.key(v)
	if !ok {
		r.mismatch("hash", v)
	}
	return key
}

func (r *renderer) put(d *Dict, key, v Value) {
	r.spend(3)
	e := entry{key: r.mustKey(key), value: v}
	if _, ok := key.(string); !ok {
		e.original = new(key)
	}
	d.store(e)
}
