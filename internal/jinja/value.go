package jinja

import (
	"iter"
	"maps"
	"math"
	"slices"
	"strconv"
	"unicode/utf8"
)

// Value is a Python value. Callers pass nil (None), bool, int, float64, string (valid UTF-8), [List],
// [*Dict], and whatever a [Decoder] returns.
type Value = any

// List is a Python list.
type List []Value

type (
	tuple []Value
	// markup is a string marked safe, which escapes the plain strings that are added to it.
	markup string
	// bigInt is the decimal text of an integer beyond 64 bits. It can be printed, but not computed with.
	bigInt string
	// namespace is the one thing that a template can change.
	namespace struct{ Dict }
	// undefined is a missing variable, attribute or item. Its name, if any, is from the template's source.
	undefined struct{ name string }
	// view is the result of a dict's keys, values or items method.
	view struct {
		dict *Dict
		kind string
	}
	rangeValue struct{ start, stop, step, length int }
	// generator is a lazy sequence. As in Python it can be read once, has no length, and is always true.
	generator struct{ next func() (Value, bool) }
)

var noValue = &undefined{}

// Undefined returns the value of a variable that is not set. Passing it hides a global function.
func Undefined() Value { return noValue }

func newRange(start, stop, step int) rangeValue {
	if step > 0 {
		return rangeValue{start, stop, step, max(0, (stop-start+step-1)/step)}
	}
	return rangeValue{start, stop, step, max(0, (start-stop-step-1)/-step)}
}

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

// Truth reports whether Python takes v as true.
func Truth(v Value) bool {
	switch v := v.(type) {
	case bool:
		return v
	case nil, *undefined:
		return false
	case string:
		return v != ""
	case markup:
		return v != ""
	case int:
		return v != 0
	case float64:
		return v != 0
	}
	n, ok := size(v)
	return !ok || n > 0
}

// size returns the length of a collection.
func size(v Value) (int, bool) {
	switch v := v.(type) {
	case List:
		return len(v), true
	case tuple:
		return len(v), true
	case *Dict:
		return v.Len(), true
	case view:
		return v.dict.Len(), true
	case rangeValue:
		return v.length, true
	case *undefined:
		return 0, true
	}
	return 0, false
}

func (r *renderer) length(v Value) int {
	if s, ok := asString(v); ok {
		r.scan(s)
		return utf8.RuneCountInString(s)
	}
	if l, ok := v.(*loop); ok {
		return l.length(r)
	}
	n, ok := size(v)
	if !ok {
		r.mismatch("take the length of", v)
	}
	return n
}

func asString(v Value) (string, bool) {
	if s, ok := v.(string); ok {
		return s, true
	}
	s, ok := v.(markup)
	return string(s), ok
}

// like returns s as markup if model is markup.
func like(model Value, s string) Value {
	if _, ok := model.(markup); ok {
		return markup(s)
	}
	return s
}

func asInt(v Value) (int, bool) {
	if b, ok := v.(bool); ok {
		if b {
			return 1, true
		}
		return 0, true
	}
	n, ok := v.(int)
	return n, ok
}

func asFloat(v Value) (float64, bool) {
	if n, ok := asInt(v); ok {
		return float64(n), true
	}
	f, ok := v.(float64)
	return f, ok
}

func asSequence(v Value) ([]Value, bool) {
	if l, ok := v.(List); ok {
		return l, true
	}
	t, ok := v.(tuple)
	return t, ok
}

func (r *renderer) stringArgument(v Value) string {
	s, ok := asString(v)
	if !ok {
		r.mismatch("use as a string", v)
	}
	return s
}

// smallInt returns an integer argument that is small enough for sums and products not to overflow.
func (r *renderer) smallInt(v Value) int {
	n, ok := asInt(v)
	if !ok {
		r.mismatch("use as an integer", v)
	}
	if n > math.MaxInt32 || n < -math.MaxInt32 {
		r.unsupported("a count or index beyond 32 bits")
	}
	return n
}

// mismatch fails because the values do not support an operation.
func (r *renderer) mismatch(operation string, values ...Value) Value {
	types := ""
	for i, v := range values {
		if u, ok := v.(*undefined); ok && u.name != "" {
			r.raise("%q is undefined", u.name)
		}
		if _, ok := v.(bigInt); ok {
			r.unsupported("an integer beyond 64 bits")
		}
		if i > 0 {
			types += " and "
		}
		types += typeName(v)
	}
	return r.raise("cannot %s %s", operation, types)
}

func typeName(v Value) string {
	switch v := v.(type) {
	case nil:
		return "None"
	case bool:
		return "bool"
	case int, bigInt:
		return "int"
	case float64:
		return "float"
	case string, markup:
		return "str"
	case List:
		return "list"
	case tuple:
		return "tuple"
	case *Dict:
		return "dict"
	case view:
		return "dict_" + v.kind
	case rangeValue:
		return "range"
	case *undefined:
		return "undefined"
	case *generator:
		return "generator"
	case *method, *macro:
		return "function"
	}
	return "object"
}
