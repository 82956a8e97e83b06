package jinja

import (
	"math"
	"slices"
)

// attribute is object.name: an attribute, else an item, else missing.
func (r *renderer) attribute(object Value, name string, missing *undefined) Value {
	if v, ok := r.ownAttribute(object, name); ok {
		return v
	}
	if d, ok := object.(*Dict); ok {
		return d.getOr(name, missing)
	}
	return missing
}

func (r *renderer) ownAttribute(object Value, name string) (Value, bool) {
	var methods map[string]builtin
	switch object := object.(type) {
	case *namespace:
		v, ok := object.Get(name)
		return v, ok && name != "" && name[0] != '_' // the sandbox hides private names
	case *loop:
		return object.attribute(r, name)
	case *undefined:
		r.mismatch("look into", object)
	case *method:
		if object == globals["dict"] && name == "fromkeys" {
			methods = dictMethods
		}
	case string, markup:
		methods = stringMethods
	case *Dict:
		methods = dictMethods
	case tuple:
		if v, ok := object.groupField(name); ok {
			return v, true
		}
		methods = sequenceMethods
	case List, rangeValue:
		methods = sequenceMethods
	}
	f, ok := methods[name]
	switch {
	case !ok:
		if slices.Contains(rareAttributes[typeName(object)], name) {
			r.unsupported("the attribute %q", name)
		}
		return nil, false
	case f == nil: // the sandbox makes methods that change a value undefined
		return &undefined{name: name}, true
	}
	return &method{name, object, f}, true
}

// rareAttributes exist in Python, so they must not read as undefined.
var rareAttributes = map[string][]string{
	"int":      {"real", "imag", "numerator", "denominator", "bit_length", "bit_count", "conjugate", "to_bytes", "is_integer"},
	"float":    {"real", "imag", "conjugate", "hex", "is_integer", "as_integer_ratio"},
	"range":    {"start", "stop", "step"},
	"function": {"name", "arguments", "catch_kwargs", "catch_varargs", "caller"},
}

// item is object[key]: an item, else an attribute, else undefined.
func (r *renderer) item(object, key Value) Value {
	switch object := object.(type) {
	case *undefined:
		r.mismatch("look into", object)
	case *Dict:
		if k, ok := r.key(key); ok {
			if v, ok := object.Get(k); ok {
				return v
			}
		}
	}
	if name, ok := asString(key); ok {
		if v, ok := r.ownAttribute(object, name); ok {
			return v
		}
	} else if i, ok := asInt(key); ok {
		return r.index(object, i)
	}
	return noValue
}

func (r *renderer) index(object Value, i int) Value {
	s, isString := asString(object)
	items, isSequence := asSequence(object)
	numbers, isRange := object.(rangeValue)
	if !isString && !isSequence && !isRange {
		return noValue
	}
	n := r.length(object)
	if i < 0 {
		i += n
	}
	switch {
	case i < 0 || i >= n:
		return noValue
	case isString:
		return like(object, substring(s, n, i, i+1))
	case isRange:
		return numbers.start + i*numbers.step
	}
	return items[i]
}

// substring cuts s, which has n characters, at character positions.
func substring(s string, n, from, to int) string {
	if n == len(s) {
		return s[from:to]
	}
	s = s[byteOffset(s, from):]
	return s[:byteOffset(s, to-from)]
}

func byteOffset(s string, characters int) int {
	for i := range s {
		if characters == 0 {
			return i
		}
		characters--
	}
	return len(s)
}

// sliceBound resolves one end of a slice of n items, within lowest to lowest+n.
func (r *renderer) sliceBound(v Value, n, lowest, fallback int) int {
	if v == nil {
		return fallback
	}
	i, ok := asInt(v)
	if !ok {
		r.mismatch("slice with", v)
	}
	if i < 0 {
		i += n
	}
	return min(max(i, lowest), lowest+n)
}

// positions returns the indexes that a slice picks from n items.
func (r *renderer) positions(n int, start, stop, step Value) rangeValue {
	stride := 1
	if step != nil {
		stride = r.smallInt(step)
	}
	switch {
	case stride == 0:
		r.raise("the step of a slice is zero")
	case stride < 0:
		return newRange(r.sliceBound(start, n, -1, n-1), r.sliceBound(stop, n, -1, -1), stride)
	}
	return newRange(r.sliceBound(start, n, 0, 0), r.sliceBound(stop, n, 0, n), stride)
}

func (r *renderer) slice(object, start, stop, step Value) Value {
	switch v := object.(type) {
	case string, markup:
		s, n := r.stringArgument(v), r.length(v)
		at := r.positions(n, start, stop, step)
		if at.step == 1 {
			return like(v, substring(s, n, at.start, at.start+at.length))
		}
		r.spend(n / 2)
		return like(v, string(pick(r, []rune(s), at)))
	case List:
		return List(pick(r, v, r.positions(len(v), start, stop, step)))
	case tuple:
		return tuple(pick(r, v, r.positions(len(v), start, stop, step)))
	case rangeValue:
		at := r.positions(v.length, start, stop, step)
		if math.Abs(float64(v.step)*float64(at.step)) > math.MaxInt32 {
			r.unsupported("a count or index beyond 32 bits")
		}
		return newRange(v.start+at.start*v.step, v.start+at.stop*v.step, v.step*at.step)
	}
	return r.mismatch("slice", object)
}

func pick[T any](r *renderer, items []T, at rangeValue) []T {
	if at.step == 1 {
		return items[at.start : at.start+at.length : at.start+at.length]
	}
	r.spend(at.length)
	picked := make([]T, at.length)
	for i := range picked {
		picked[i] = items[at.start+i*at.step]
	}
	return picked
}
