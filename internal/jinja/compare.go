package jinja

import (
	"cmp"
	"math"
	"math/big"
	"slices"
	"strings"
)

type comparison func(r *renderer, a, b Value) bool

var comparisons = map[string]comparison{
	"==":     (*renderer).equal,
	"!=":     func(r *renderer, a, b Value) bool { return !r.equal(a, b) },
	"<":      func(r *renderer, a, b Value) bool { return r.order(a, b) == -1 },
	">":      func(r *renderer, a, b Value) bool { return r.order(a, b) == 1 },
	"<=":     func(r *renderer, a, b Value) bool { return r.order(a, b) <= 0 },
	">=":     func(r *renderer, a, b Value) bool { return r.order(b, a) <= 0 },
	"in":     func(r *renderer, a, b Value) bool { return r.contains(b, a) },
	"not in": func(r *renderer, a, b Value) bool { return !r.contains(b, a) },
}

// unordered is the order of a NaN and any number.
const unordered = 2

func (r *renderer) orderNumbers(a, b Value) int {
	if x, y, ok := ints(a, b); ok {
		return cmp.Compare(x, y)
	}
	x, y := r.exactNumber(a), r.exactNumber(b)
	if x == nil || y == nil {
		return unordered
	}
	return x.Cmp(y)
}

// exactNumber returns a number without rounding it, and nil for NaN.
func (r *renderer) exactNumber(v Value) *big.Float {
	r.spend(4)
	if n, ok := asInt(v); ok {
		return new(big.Float).SetInt64(int64(n))
	}
	if digits, ok := v.(bigInt); ok {
		r.spend(len(digits))
		n, _ := new(big.Int).SetString(string(digits), 10)
		return new(big.Float).SetInt(n)
	}
	if f, _ := v.(float64); !math.IsNaN(f) {
		return big.NewFloat(f)
	}
	return nil
}

// order returns -1, 0, 1 or unordered.
func (r *renderer) order(a, b Value) int {
	if isNumber(a) && isNumber(b) {
		return r.orderNumbers(a, b)
	}
	x, okA := asString(a)
	y, okB := asString(b)
	if okA && okB {
		r.scan(x)
		return strings.Compare(x, y)
	}
	left, ok := asSequence(a)
	if !ok || typeName(a) != typeName(b) {
		r.refuseSets(a, b)
		r.mismatch("compare", a, b)
	}
	r.enter()
	defer r.leave()
	right, _ := asSequence(b)
	for i := range min(len(left), len(right)) {
		if !r.equal(left[i], right[i]) {
			return r.order(left[i], right[i])
		}
	}
	return cmp.Compare(len(left), len(right))
}

func (r *renderer) equal(a, b Value) bool {
	r.spend(1)
	switch x := a.(type) {
	case string, markup:
		s, _ := asString(a)
		t, ok := asString(b)
		if !ok || len(s) != len(t) {
			return false
		}
		r.scan(s)
		return s == t
	case bool, int, float64, bigInt:
		return isNumber(b) && r.orderNumbers(a, b) == 0
	case List, tuple, rangeValue:
		return typeName(a) == typeName(b) && r.equalItems(r.items(a), r.items(b))
	case *Dict:
		y, ok := b.(*Dict)
		return ok && r.equalDicts(x, y)
	case *undefined:
		return isUndefined(b)
	case view:
		if _, ok := b.(view); ok {
			r.refuseSets(a, b)
		}
		return false
	}
	return a == b
}

func (r *renderer) equalItems(a, b []Value) bool {
	r.enter()
	defer r.leave()
	return slices.EqualFunc(a, b, r.equal)
}

func (r *renderer) equalDicts(a, b *Dict) bool {
	if a == b || a.Len() != b.Len() {
		return a == b
	}
	r.enter()
	defer r.leave()
	for key, x := range a.All() {
		if y, ok := b.Get(key); !ok || !r.equal(x, y) {
			return false
		}
	}
	return true
}

func (r *renderer) contains(container, item Value) bool {
	if v, ok := container.(view); ok && v.kind == "keys" {
		container = v.dict
	}
	switch c := container.(type) {
	case string, markup:
		s, _ := asString(c)
		r.scan(s)
		return strings.Contains(s, r.stringArgument(item))
	case *Dict:
		return c.find(r.mustKey(item)) >= 0
	case *generator:
		for v, ok := c.pull(r); ok; v, ok = c.pull(r) {
			if r.equal(v, item) {
				return true
			}
		}
		return false
	}
	return slices.ContainsFunc(r.items(container), func(v Value) bool { return r.equal(v, item) })
}
