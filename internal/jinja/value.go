package jinja

import (
	"math"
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
