package jinja

import "slices"

// macroCode is a compiled macro or call block. Its parameters have the frame's first slots.
type macroCode struct {
	name     string
	params   []string
	defaults []evaluator
	// The slots of the special variables, or -1. A macro takes extra arguments only if it reads them.
	caller, kwargs, varargs int
	scope                   *scope
	body                    action
}

// macro is a macro with the frame that defined it.
type macro struct {
	*macroCode
	outer *frame
}

func (c compiler) macro(s *statement) evaluator {
	inner := c.nestedFunction()
	code := &macroCode{name: s.name, scope: inner.scope}
	for _, p := range s.params {
		code.params = append(code.params, p.target.name)
		inner.scope.define(p.target.name)
	}
	special := func(name string) int {
		if slices.Contains(code.params, name) || !mentions(s.body, name) {
			return -1
		}
		return inner.scope.define(name)
	}
	code.caller, code.kwargs, code.varargs = special("caller"), special("kwargs"), special("varargs")
	for _, p := range s.params {
		inner.declareReads(p.value)
	}
	inner.declare(s.body, false)
	for _, p := range s.params {
		fallback := constant(&undefined{name: p.target.name})
		if p.value != nil {
			fallback = inner.expression(p.value)
		}
		code.defaults = append(code.defaults, fallback)
	}
	code.body = inner.sequence(s.body)
	return func(r *renderer) Value { return &macro{code, r.frame} }
}

func (c compiler) callBlock(s *statement) action {
	caller, callee, arguments := c.macro(s), c.expression(s.value.args[0]), c.arguments(s.value.args[1:])
	return func(r *renderer) flow {
		f, args := callee(r), arguments(r)
		args.addKeyword(r, "caller", caller(r))
		r.write(r.stringArgument(r.call(f, args)))
		return flowNext
	}
}

// pushFrame enters a call, and returns the frame to go back to.
func (r *renderer) pushFrame(f *function, outer *frame) *frame {
	r.enter()
	r.spend(2 + f.slots)
	previous := r.frame
	r.frame = r.frames.one()
	r.frame.slots, r.frame.outer = r.values.take(f.slots)[:f.slots], outer
	return previous
}

func (r *renderer) popFrame(previous *frame) {
	r.frame = previous
	r.leave()
}

func (m *macro) call(r *renderer, args arguments) Value {
	previous, line, start := r.pushFrame(m.scope.function, m.outer), r.line, len(r.out)
	slots := r.frame.slots
	given := copy(slots[:len(m.params)], args.positional)
	if m.varargs >= 0 {
		slots[m.varargs] = tuple(args.positional[given:])
	} else if given < len(args.positional) {
		r.raise("too many arguments for macro %q", m.name)
	}
	for i := given; i < len(m.params); i++ {
		slots[i] = notGiven
	}
	m.bindKeywords(r, args.keywords, given)
	m.scope.enter(r)
	for i := given; i < len(m.params); i++ {
		if u, _ := slots[i].(*undefined); u == notGiven {
			slots[i] = noValue
			slots[i] = m.defaults[i](r)
		}
	}
	m.body(r)
	r.popFrame(previous)
	r.line = line
	return r.take(start)
}

// notGiven stands for a macro's parameter until its default is known.
var notGiven = &undefined{}

func (m *macro) bindKeywords(r *renderer, keywords *Dict, given int) {
	slots := r.frame.slots
	var extra *Dict
	if m.kwargs >= 0 {
		extra = &Dict{}
		slots[m.kwargs] = extra
	}
	if m.caller >= 0 {
		slots[m.caller] = noValue
	}
	for name, v := range keywords.All() {
		switch i := slices.Index(m.params, name); {
		case i >= given:
			slots[i] = v
		case name == "caller" && m.caller >= 0:
			slots[m.caller] = v
		case extra != nil:
			extra.Set(name, v)
		default:
			r.raise("an unknown or repeated keyword argument for macro %q", m.name)
		}
	}
}
