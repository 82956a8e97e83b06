package jinja

// loop is the loop variable, and the cursor of its for statement. It reads ahead only as far as the
// body asks, since a loop's condition may depend on what earlier iterations did.
type loop struct {
	items   []Value    // read so far
	pending *generator // the rest, or nil
	index   int
	depth   int
	changed tuple // the last arguments of loop.changed
	recurse func(r *renderer, iterable Value, depth int) flow
}

// has reports whether there is an item at index i.
func (l *loop) has(r *renderer, i int) bool {
	for i >= len(l.items) && l.pending != nil {
		if v, ok := l.pending.pull(r); ok {
			l.items = append(l.items, v)
		} else {
			l.pending = nil
		}
	}
	return i < len(l.items)
}

func (l *loop) length(r *renderer) int {
	l.has(r, maxSteps)
	return len(l.items)
}

func (l *loop) attribute(r *renderer, name string) (Value, bool) {
	switch name {
	case "index":
		return l.index + 1, true
	case "index0":
		return l.index, true
	case "first":
		return l.index == 0, true
	case "last":
		return !l.has(r, l.index+1), true
	case "length":
		return l.length(r), true
	case "revindex":
		return l.length(r) - l.index, true
	case "revindex0":
		return l.length(r) - l.index - 1, true
	case "depth":
		return l.depth + 1, true
	case "depth0":
		return l.depth, true
	case "previtem":
		if l.index > 0 {
			return l.items[l.index-1], true
		}
	case "nextitem":
		if l.has(r, l.index+1) {
			return l.items[l.index+1], true
		}
	case "cycle":
		return &method{name, l, loopCycle}, true
	case "changed":
		return &method{name, l, loopChanged}, true
	}
	return nil, false
}

func loopCycle(r *renderer, self Value, args arguments) Value {
	l, _ := self.(*loop)
	if len(args.positional) == 0 {
		r.raise("loop.cycle needs items")
	}
	return args.positional[l.index%len(args.positional)]
}

func loopChanged(r *renderer, self Value, args arguments) Value {
	l, _ := self.(*loop)
	if l.changed != nil && r.equalItems(l.changed, args.positional) {
		return false
	}
	l.changed = append(tuple{}, args.positional...)
	return true
}

// forLoop is a compiled for statement.
type forLoop struct {
	assign          assigner
	keep            func(r *renderer, item Value) bool // nil without a condition
	idle            condition                          // see idleTest; may be nil
	slot            int                                // of the loop variable
	body, otherwise action
}

func (c compiler) forStatement(s *statement) action {
	iterable := c.expression(s.value)
	if !s.recursive {
		f := c.forLoop(s)
		return func(r *renderer) flow {
			items := iterable(r)
			if l, ok := items.(List); ok && len(l) == 0 || isUndefined(items) {
				return f.otherwise(r)
			}
			return f.run(r, items, r.loops.one())
		}
	}
	inner := c.nestedFunction()
	f, size := inner.forLoop(s), inner.scope.function
	return func(r *renderer) flow {
		outer := r.frame
		var recurse func(*renderer, Value, int) flow
		recurse = func(r *renderer, items Value, depth int) flow {
			defer r.popFrame(r.pushFrame(size, outer))
			return f.run(r, items, &loop{depth: depth, recurse: recurse})
		}
		return recurse(r, iterable(r), 0)
	}
}

func (c compiler) forLoop(s *statement) *forLoop {
	inner := c.nested()
	inner.inLoop = true
	inner.scope.defineTarget(s.target)
	f := &forLoop{assign: inner.assigner(s.target), slot: inner.scope.define("loop")}
	f.body, f.otherwise = inner.scoped(s.body), c.nested().scoped(s.otherwise)
	if s.condition == nil && s.target.kind == exprName {
		f.idle = c.idleTest(s)
	}
	if s.condition != nil {
		filter := c.nested()
		filter.scope.defineTarget(s.target)
		assign, test := filter.assigner(s.target), filter.condition(s.condition)
		f.keep = func(r *renderer, item Value) bool {
			assign(r, item)
			return test(r)
		}
	}
	return f
}

// idleTest returns a condition under which all remaining iterations would do nothing, or nil.
// Templates that avoid break wrap a search in "if not ns.found", and run one for every message,
// which would otherwise be quadratic.
func (c compiler) idleTest(s *statement) condition {
	if len(s.body) != 1 || s.body[0].kind != statementIf {
		return nil
	}
	guard, constant := s.body[0], true
	guard.value.walk(func(e *expr) {
		outer := e.kind == exprName && e.name != "loop" && e.name != s.target.name
		constant = constant && (outer || e.kind == exprNot || e.kind == exprAttribute)
	})
	if !constant || len(guard.body) > 0 && len(guard.otherwise) > 0 {
		return nil
	}
	test, idleWhen := c.condition(guard.value), len(guard.body) == 0
	return func(r *renderer) bool { return test(r) == idleWhen }
}

func (f *forLoop) run(r *renderer, iterable Value, l *loop) flow {
	g, lazy := iterable.(*generator)
	switch numbers, isRange := iterable.(rangeValue); {
	case f.keep != nil:
		l.pending = f.filtered(r, iterable)
	case lazy:
		l.pending = g
	case isRange && f.idle != nil:
		l.pending = numbers.lazily()
	default:
		l.items = r.items(iterable)
	}
	// Jinja runs the else block unless some iteration reached the end of the body.
	completed := false
	for i := 0; l.has(r, i); i++ {
		if f.idle != nil && !lazy && f.idle(r) {
			return flowNext
		}
		r.spend(1)
		l.index = i
		r.frame.slots[f.slot] = l
		f.assign(r, l.items[i])
		ended := f.body(r)
		if ended == flowBreak {
			break
		}
		completed = completed || ended == flowNext
	}
	if completed {
		return flowNext
	}
	return f.otherwise(r)
}

func (f *forLoop) filtered(r *renderer, iterable Value) *generator {
	source, home := r.iterate(iterable), r.frame
	return &generator{next: func() (Value, bool) {
		// A macro that was handed the loop variable may be the one reading ahead.
		defer func(current *frame) { r.frame = current }(r.frame)
		r.frame = home
		for {
			if v, ok := source.pull(r); !ok || f.keep(r, v) {
				return v, ok
			}
		}
	}}
}
