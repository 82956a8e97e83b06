package jinja

import (
	"slices"
	"strconv"
	"strings"
)

var sequenceFilters = map[string]builtin{
	"length": lengthFilter, "count": lengthFilter,
	"list":    plain(func(r *renderer, v Value) Value { return List(r.items(v)) }),
	"first":   plain(first),
	"last":    plain(last),
	"reverse": plain(reverse),
	"items":   plain(itemsFilter),
	"join":    joinFilter,
	"map":     mapFilter,
	"select":  selectFilter(true, false), "selectattr": selectFilter(true, true),
	"reject": selectFilter(false, false), "rejectattr": selectFilter(false, true),
	"sort": sortFilter, "dictsort": dictSort, "groupby": groupBy, "unique": unique,
	"min": extreme(-1), "max": extreme(1), "sum": sum,
	"batch": batch, "slice": sliceFilter,
}

var lengthFilter = plain(func(r *renderer, v Value) Value { return r.length(v) })

func first(r *renderer, v Value) Value {
	if s, ok := asString(v); ok {
		return r.index(s, 0)
	}
	if item, ok := r.iterate(v).pull(r); ok {
		return item
	}
	return noValue
}

func last(r *renderer, v Value) Value {
	switch {
	case isString(v):
		return r.index(v, -1)
	case isSized(v):
		return r.index(List(r.items(v)), -1)
	}
	return r.mismatch("reverse", v)
}

func reverse(r *renderer, v Value) Value {
	if isString(v) {
		return r.slice(v, nil, nil, -1)
	}
	items := r.slice(List(r.items(v)), nil, nil, -1)
	if is[*generator](v) {
		return items
	}
	return r.iterate(items)
}

func itemsFilter(r *renderer, v Value) Value {
	return r.lazily(func() Value {
		if d, ok := v.(*Dict); ok {
			return view{d, "items"}
		}
		if !isUndefined(v) {
			r.mismatch("take the items of", v)
		}
		return v
	}, unchanged)
}

// pathKey returns a step of a path such as "calls.0.name" as a key.
func pathKey(step string) Value {
	if n, err := strconv.Atoi(step); err == nil && step[0]-'0' < 10 {
		return n
	}
	return step
}

// getter returns a function that follows a filter's attribute argument, which may be None.
// A fallback other than None replaces what is undefined.
func (r *renderer) getter(attribute, fallback Value) func(Value) Value {
	var path []Value
	if s, ok := asString(attribute); ok {
		r.spend(len(s))
		for step := range strings.SplitSeq(s, ".") {
			path = append(path, pathKey(step))
		}
	} else if attribute != nil {
		path = List{attribute}
	}
	return func(v Value) Value {
		r.spend(1 + len(path))
		for _, key := range path {
			if v = r.item(v, key); fallback != nil && isUndefined(v) {
				v = fallback
			}
		}
		return v
	}
}

// sortKey is getter, with strings in lower case unless case matters.
func (r *renderer) sortKey(attribute, fallback, caseSensitive Value) func(Value) Value {
	get := r.getter(attribute, fallback)
	return func(v Value) Value {
		v = get(v)
		if s, ok := asString(v); ok && !Truth(caseSensitive) {
			r.reserve(len(s))
			return lower(s)
		}
		return v
	}
}

func joinFilter(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"d", ""}, param{"attribute", nil})
	separator, get, items, start := r.text(a[0]), r.getter(a[1], nil), r.items(v), len(r.out)
	for i, item := range items {
		if i > 0 {
			r.write(separator)
		}
		r.write(r.text(get(item)))
	}
	return r.take(start)
}

// named returns a function that applies the filter or test that the first argument names.
func (r *renderer) named(table map[string]builtin, args arguments) func(Value) Value {
	if len(args.positional) == 0 {
		r.raise("a filter's name is missing")
	}
	f := table[r.mustKey(args.positional[0])]
	args.positional = args.positional[1:]
	return func(v Value) Value {
		if f == nil {
			return r.raise("an unknown filter or test")
		}
		return f(r, v, args)
	}
}

func mapFilter(r *renderer, v Value, args arguments) Value {
	var apply func(Value) Value
	return r.lazily(func() Value {
		if !Truth(v) {
			return noValue
		}
		if len(args.positional) == 0 {
			a := r.bind(args, param{"attribute", required{}}, param{"default", nil})
			apply = r.getter(a[0], a[1])
		} else {
			apply = r.named(filters, args)
		}
		return v
	}, func(item Value) (Value, bool) { return apply(item), true })
}

func selectFilter(wanted, byAttribute bool) builtin {
	return func(r *renderer, v Value, args arguments) Value {
		get := func(v Value) Value { return v }
		test := get
		return r.lazily(func() Value {
			if !Truth(v) {
				return noValue
			}
			if byAttribute {
				if len(args.positional) == 0 {
					r.raise("an attribute's name is missing")
				}
				get, args.positional = r.getter(args.positional[0], nil), args.positional[1:]
			}
			if len(args.positional) > 0 {
				test = r.named(tests, args)
			}
			return v
		}, func(item Value) (Value, bool) { return item, Truth(test(get(item))) == wanted })
	}
}

// sorted is Python's stable sort.
func (r *renderer) sorted(items []Value, key func(Value) Value, reversed bool) List {
	type keyed struct{ key, item Value }
	r.spend(3 * len(items))
	pairs := make([]keyed, len(items))
	for i, item := range items {
		pairs[i] = keyed{key(item), item}
	}
	slices.SortStableFunc(pairs, func(a, b keyed) int {
		r.spend(2)
		if reversed {
			a, b = b, a
		}
		return r.order(a.key, b.key)
	})
	result := make(List, len(items))
	for i, pair := range pairs {
		result[i] = pair.item
	}
	return result
}

func sortFilter(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"reverse", false}, param{"case_sensitive", false}, param{"attribute", nil})
	attributes := List{a[2]}
	if s, ok := asString(a[2]); ok {
		r.spend(len(s))
		attributes = r.stringList(s, strings.Split(s, ","))
	}
	parts := make([]func(Value) Value, len(attributes))
	for i, attribute := range attributes {
		parts[i] = r.sortKey(attribute, nil, a[1])
	}
	return r.sorted(r.items(v), func(item Value) Value {
		key := make(List, len(parts))
		for i, part := range parts {
			key[i] = part(item)
		}
		return key
	}, Truth(a[0]))
}

func dictSort(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"case_sensitive", false}, param{"by", "key"}, param{"reverse", false})
	d, ok := v.(*Dict)
	if !ok {
		r.mismatch("take the items of", v)
	}
	by, _ := asString(a[1])
	position := slices.Index([]string{"key", "value"}, by)
	if position < 0 {
		r.raise("dictsort sorts by key or by value")
	}
	return r.sorted(view{d, "items"}.items(r), r.sortKey(position, nil, a[0]), Truth(a[2]))
}

func groupBy(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"attribute", required{}}, param{"default", nil}, param{"case_sensitive", false})
	key, get := r.sortKey(a[0], a[1], a[2]), r.getter(a[0], a[1])
	var groups List
	for items := r.sorted(r.items(v), key, false); len(items) > 0; {
		n := 1
		for n < len(items) && r.equal(key(items[0]), key(items[n])) {
			n++
		}
		groups, items = append(groups, tuple{get(items[0]), items[:n:n], groupMark{}}[:2]), items[n:]
	}
	return groups
}

// groupMark lies just past the end of a pair that groupby made, which is a tuple in every way
// but that its items also have names.
type groupMark struct{}

func (t tuple) groupField(name string) (Value, bool) {
	i := slices.Index([]string{"grouper", "list"}, name)
	if i < 0 || len(t) != 2 || cap(t) != 3 || !is[groupMark](t[:3][2]) {
		return nil, false
	}
	return t[i], true
}

func unique(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"case_sensitive", false}, param{"attribute", nil})
	key, seen := r.sortKey(a[1], nil, a[0]), &Dict{}
	return r.lazily(func() Value { return v }, func(item Value) (Value, bool) {
		before := seen.Len()
		r.put(seen, key(item), nil)
		return item, seen.Len() > before
	})
}

func extreme(order int) builtin {
	return func(r *renderer, v Value, args arguments) Value {
		a := r.bind(args, param{"case_sensitive", false}, param{"attribute", nil})
		key := r.sortKey(a[1], nil, a[0])
		var best, bestKey Value = noValue, nil
		for i, item := range r.items(v) {
			if k := key(item); i == 0 || r.order(k, bestKey) == order {
				best, bestKey = item, k
			}
		}
		return best
	}
}

func sum(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"attribute", nil}, param{"start", 0})
	get, total := r.getter(a[0], nil), a[1]
	if isString(total) {
		r.raise("cannot sum strings")
	}
	for _, item := range r.items(v) {
		total = r.add(total, get(item))
	}
	return total
}

// filled returns a copy of items that is n long, unless fill is None.
func (r *renderer) filled(items []Value, n int, fill Value) List {
	r.spend(2 + max(n, len(items)))
	row := append(List{}, items...)
	for fill != nil && len(row) < n {
		row = append(row, fill)
	}
	return row
}

func batch(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"linecount", required{}}, param{"fill_with", nil})
	return r.lazily(func() Value {
		n, _ := asInt(a[0])
		if n < 1 || n > maxRange {
			r.unsupported("this size of batch")
		}
		var rows List
		for row := range slices.Chunk(r.items(v), n) {
			rows = append(rows, r.filled(row, n, a[1]))
		}
		return rows
	}, unchanged)
}

func sliceFilter(r *renderer, v Value, args arguments) Value {
	a := r.bind(args, param{"slices", required{}}, param{"fill_with", nil})
	return r.lazily(func() Value {
		items, n := r.items(v), r.smallInt(a[0])
		if n == 0 {
			r.raise("division by zero")
		}
		var columns List
		for i, height, taller := 0, len(items)/n, len(items)%n; i < n; i++ {
			take := height
			if i < taller {
				take++
			}
			columns, items = append(columns, r.filled(items[:take], height+1, a[1])), items[take:]
		}
		return columns
	}, unchanged)
}
