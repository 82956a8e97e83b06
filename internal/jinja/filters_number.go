package jinja

import (
	"errors"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

var numberFilters = map[string]builtin{
	"abs":   plain(absolute),
	"int":   intFilter,
	"float": floatFilter,
	"round": roundFilter,
}

var (
	pythonFloat = regexp.MustCompile(`^(?i)[-+]?(inf|infinity|nan|((\d+(_\d+)*)?\.\d+(_\d+)*|\d+(_\d+)*\.?)(e[-+]?\d+(_\d+)*)?)$`)
	pythonInt   = regexp.MustCompile(`^(?i)([-+]?)(?:(0[box])_?)?([\da-z]+(?:_[\da-z]+)*)$`)
)

func absolute(r *renderer, v Value) Value {
	if f, ok := v.(float64); ok {
		return math.Abs(f)
	}
	return r.signed(v, r.order(v, 0) < 0)
}

// numeral returns a string's text as int() and float() read it.
func (r *renderer) numeral(v Value) string {
	s := r.stringArgument(v)
	r.spend(len(s))
	if strings.ContainsFunc(s, func(c rune) bool { return c > '9' && unicode.IsDigit(c) }) {
		r.unsupported("digits that are not ASCII")
	}
	return strings.TrimSpace(s)
}

// toFloat is Python's float(), with false for its TypeError and ValueError.
func (r *renderer) toFloat(v Value) (float64, bool) {
	if digits, ok := v.(bigInt); ok {
		v = string(digits)
	}
	if isUndefined(v) {
		r.mismatch("make a number of", v)
	}
	if !isString(v) {
		return asFloat(v)
	}
	s := r.numeral(v)
	if !pythonFloat.MatchString(s) {
		return 0, false
	}
	if strings.ContainsAny(s, "aA") {
		return math.NaN(), true
	}
	f, _ := strconv.ParseFloat(strings.ReplaceAll(s, "_", ""), 64)
	return f, true
}

// truncate is int(float(v)), with false where that raises.
func (r *renderer) truncate(v Value) (int, bool) {
	f, ok := r.toFloat(v)
	if !ok || math.IsNaN(f) || math.IsInf(f, 0) {
		return 0, false
	}
	return r.checked(int(f), math.Abs(f) < math.MaxInt64), true
}

func (r *renderer) parseInt(s string, base int) (int, bool) {
	m := pythonInt.FindStringSubmatch(s)
	if m == nil {
		return 0, false
	}
	digits := m[3]
	if named := map[string]int{"0b": 2, "0o": 8, "0x": 16}[strings.ToLower(m[2])]; base == 0 {
		base = named
	} else if base != named {
		digits = m[2] + digits
	}
	n, err := strconv.ParseInt(m[1]+strings.ReplaceAll(digits, "_", ""), base, 0)
	return r.checked(int(n), !errors.Is(err, strconv.ErrRange)), err == nil
}

func intFilter(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"default", 0}, param{"base", 10})
	if n, ok := asInt(v); ok {
		return n
	}
	if is[bigInt](v) {
		return v
	}
	if f, ok := v.(float64); ok && math.IsInf(f, 0) {
		r.raise("cannot make an integer of infinity")
	}
	if base, ok := asInt(a[1]); ok && isString(v) {
		if n, ok := r.parseInt(r.numeral(v), base); ok {
			return n
		}
	}
	if n, ok := r.truncate(v); ok {
		return n
	}
	return a[0]
}

func floatFilter(r *renderer, v Value, args arguments) Value {
	fallback := r.bind(args, param{"default", 0.0})[0]
	if f, ok := r.toFloat(v); ok {
		return f
	}
	return fallback
}

func roundFilter(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"precision", 0}, param{"method", "common"})
	f, _ := r.floats("round", v, 0)
	places := r.smallInt(a[0])
	if places < -15 || places > 18 || math.IsInf(f, 0) || math.IsNaN(f) {
		r.unsupported("this rounding")
	}
	switch method, _ := asString(a[1]); method {
	case "ceil", "floor":
		scale := r.power(10, places)
		scaled, _ := asFloat(r.multiply(v, scale))
		if method == "ceil" {
			return r.divide(math.Ceil(scaled)+0, scale) // adding zero drops the sign of -0
		}
		return r.divide(math.Floor(scaled)+0, scale)
	case "common":
	default:
		r.raise("round's method must be common, ceil or floor")
	}
	if places < 0 {
		scale := math.Pow10(-places)
		if f = math.RoundToEven(f/scale) * scale; !is[float64](v) {
			return r.checked(int(f), math.Abs(f) < 1<<53)
		}
		return f
	}
	if n, ok := asInt(v); ok {
		return n
	}
	f, _ = strconv.ParseFloat(strconv.FormatFloat(f, 'f', places, 64), 64)
	return f
}
