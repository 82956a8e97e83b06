package jinja

import (
	"cmp"
	"math"
	"math/big"
	"slices"
	"strings"
)

var arithmetic = map[string]func(r *renderer, a, b Value) Value{
	"-":  (*renderer).subtract,
	"*":  (*renderer).multiply,
	"/":  (*renderer).divide,
	"//": (*renderer).floorDivide,
	"%":  (*renderer).modulo,
	"**": (*renderer).power,
}

func ints(a, b Value) (x, y int, ok bool) {
	x, okA := asInt(a)
	y, okB := asInt(b)
	return x, y, okA && okB
}

func (r *renderer) floats(operation string, a, b Value) (float64, float64) {
	x, okA := asFloat(a)
	y, okB := asFloat(b)
	if !okA || !okB {
		r.mismatch(operation, a, b)
	}
	return x, y
}

// checked returns the result of integer arithmetic, unless it overflowed.
func (r *renderer) checked(n int, ok bool) int {
	if !ok || n == math.MinInt {
		r.unsupported("an integer beyond 64 bits")
	}
	return n
}

func (r *renderer) signed(v Value, negate bool) Value {
	if negate {
		return r.multiplyNumbers(v, -1)
	}
	return r.multiplyNumbers(v, 1)
}

func (r *renderer) add(a, b Value) Value {
	if x, y, ok := ints(a, b); ok {
		return r.checked(x+y, (x+y > x) == (y > 0))
	}
	x, okA := asString(a)
	y, okB := asString(b)
	if okA && okB {
		r.reserve(len(x) + len(y))
		if isMarkup(a) || isMarkup(b) {
			return r.escape(a) + r.escape(b)
		}
		return x + y
	}
	if left, ok := asSequence(a); ok && typeName(a) == typeName(b) {
		right, _ := asSequence(b)
		r.spend(len(left) + len(right))
		return sequenceLike(a, slices.Concat(left, right))
	}
	f, g := r.floats("add", a, b)
	return f + g
}

func sequenceLike(model Value, items []Value) Value {
	if _, ok := model.(tuple); ok {
		return tuple(items)
	}
	return List(items)
}

func (r *renderer) subtract(a, b Value) Value {
	if x, y, ok := ints(a, b); ok {
		return r.checked(x-y, (x-y < x) == (y > 0))
	}
	r.refuseSets(a, b)
	f, g := r.floats("subtract", a, b)
	return f - g
}

// refuseSets stops the operations in which Python treats a dict's view as a set.
func (r *renderer) refuseSets(a, b Value) {
	_, okA := a.(view)
	_, okB := b.(view)
	if okA || okB {
		r.unsupported("set operations")
	}
}

func (r *renderer) multiply(a, b Value) Value {
	if _, ok := asInt(b); !ok {
		a, b = b, a
	}
	if s, ok := asString(a); ok {
		n := max(0, r.smallInt(b))
		r.reserve(n * len(s))
		return like(a, strings.Repeat(s, n))
	}
	if items, ok := asSequence(a); ok {
		n := max(0, r.smallInt(b))
		r.spend(n * len(items))
		return sequenceLike(a, slices.Repeat(items, n))
	}
	return r.multiplyNumbers(a, b)
}

func (r *renderer) multiplyNumbers(a, b Value) Value {
	if x, y, ok := ints(a, b); ok {
		return r.multiplyInts(x, y)
	}
	f, g := r.floats("multiply", a, b)
	return f * g
}

func (r *renderer) multiplyInts(x, y int) int { return r.checked(x*y, x == 0 || x*y/x == y) }

func (r *renderer) divisor(a, b Value) (float64, float64) {
	f, g := r.floats("divide", a, b)
	if g == 0 {
		r.raise("division by zero")
	}
	return f, g
}

func (r *renderer) divide(a, b Value) Value {
	f, g := r.divisor(a, b)
	if x, y, ok := ints(a, b); ok && max(math.Abs(f), math.Abs(g)) >= 1<<53 && x != 0 {
		quotient, _ := big.NewRat(int64(x), int64(y)).Float64()
		return quotient
	}
	return f / g
}

// divMod rounds the quotient down, so the remainder has the divisor's sign.
func (r *renderer) divMod(a, b Value) (quotient, remainder Value) {
	f, g := r.divisor(a, b)
	if x, y, ok := ints(a, b); ok {
		if x%y != 0 && (x < 0) != (y < 0) {
			return x/y - 1, x%y + y
		}
		return x / y, x % y
	}
	mod := math.Mod(f, g)
	div := (f - mod) / g
	if mod == 0 {
		mod = math.Copysign(0, g)
	} else if (mod < 0) != (g < 0) {
		mod, div = mod+g, div-1
	}
	if div == 0 {
		return math.Copysign(0, f/g), mod
	}
	return math.Round(div), mod
}

func (r *renderer) floorDivide(a, b Value) Value {
	quotient, _ := r.divMod(a, b)
	return quotient
}

func (r *renderer) modulo(a, b Value) Value {
	if x, y, ok := ints(a, b); ok && x >= 0 && y > 0 {
		return x % y
	}
	if _, ok := asString(a); ok {
		return r.percentFormat(a, b)
	}
	_, remainder := r.divMod(a, b)
	return remainder
}

func (r *renderer) power(a, b Value) Value {
	if x, y, ok := ints(a, b); ok && y >= 0 {
		result := 1
		for ; y > 0; y >>= 1 {
			if y&1 == 1 {
				result = r.multiplyInts(result, x)
			}
			if y > 1 {
				x = r.multiplyInts(x, x)
			}
		}
		return result
	}
	f, g := r.floats("raise to a power", a, b)
	if f == 0 && g < 0 {
		r.raise("division by zero")
	}
	if g == 0.5 && f > 0 {
		return math.Sqrt(f)
	}
	// math.Pow may differ from C's pow in the last digit, so whole powers are computed exactly.
	base := new(big.Rat).SetFloat64(f)
	if base == nil || f == 0 || g != math.Trunc(g) || math.Abs(g) > 64 {
		return r.unsupported("this power of a float")
	}
	r.spend(1000)
	result := big.NewRat(1, 1)
	for range int(math.Abs(g)) {
		result.Mul(result, base)
	}
	if g < 0 {
		result.Inv(result)
	}
	if f, _ = result.Float64(); math.IsInf(f, 0) {
		r.raise("a power is too large")
	}
	return f
}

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
