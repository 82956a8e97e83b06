package jinja

import (
	"slices"
	"strings"
)

// arguments are those of one call.
type arguments struct {
	positional []Value
	keywords   *Dict // may be nil
}

func (a *arguments) none() bool { return len(a.positional) == 0 && a.keywords.Len() == 0 }

// builtin implements a filter, a method or a global function. Self is the filtered value or the receiver.
type builtin func(r *renderer, self Value, args arguments) Value

// method is a builtin with its receiver.
type method struct {
	name string
	self Value
	call builtin
}

// required marks a parameter without a default.
type required struct{}

// param is a builtin's parameter. One without a name is positional only.
type param struct {
	name     string
	fallback Value
}

// bound holds a builtin's arguments in the order of its parameters.
type bound [4]Value

// bind matches arguments to parameters as Python does.
func (r *renderer) bind(args arguments, params ...param) (values bound) {
	if len(args.positional) > len(params) {
		r.raise("too many arguments")
	}
	copy(values[:], args.positional)
	used := 0
	for i := len(args.positional); i < len(params); i++ {
		if v, ok := args.keywords.Get(params[i].name); ok {
			values[i] = v
			used++
		} else if _, missing := params[i].fallback.(required); missing {
			r.raise("an argument is missing")
		} else {
			values[i] = params[i].fallback
		}
	}
	if used != args.keywords.Len() {
		r.raise("an unknown or repeated keyword argument")
	}
	return values
}

// only returns the argument of a builtin that takes exactly one.
func (r *renderer) only(args arguments) Value { return r.bind(args, param{"", required{}})[0] }

// plain adapts a function that takes no arguments.
func plain(f func(*renderer, Value) Value) builtin {
	return func(r *renderer, self Value, args arguments) Value {
		if !args.none() {
			r.raise("too many arguments")
		}
		return f(r, self)
	}
}

func (r *renderer) call(callee Value, args arguments) Value {
	switch f := callee.(type) {
	case *method:
		return f.call(r, f.self, args)
	case *macro:
		return f.call(r, args)
	case *loop:
		if f.recurse != nil {
			start := len(r.out)
			f.recurse(r, r.only(args), f.depth+1)
			return r.take(start)
		}
	}
	return r.mismatch("call", callee)
}

func (c compiler) arguments(list []*expr) func(*renderer) arguments {
	if !slices.ContainsFunc(list, func(e *expr) bool { return e.kind != exprConstant }) {
		var fixed arguments
		for _, e := range list {
			fixed.positional = append(fixed.positional, e.value)
		}
		return func(*renderer) arguments { return fixed }
	}
	values := make([]evaluator, len(list))
	for i, e := range list {
		if e.kind == exprKeyword {
			e = e.args[0]
		}
		values[i] = c.expression(e)
	}
	return func(r *renderer) arguments {
		args := arguments{positional: r.values.take(len(list))}
		for i, e := range list {
			if v := values[i](r); e.kind == exprKeyword {
				args.addNamed(r, e.name, v)
			} else {
				args.positional = append(args.positional, v)
			}
		}
		return args
	}
}

func (a *arguments) addNamed(r *renderer, name string, v Value) {
	switch d, isDict := v.(*Dict); {
	case name == "*":
		a.positional = append(a.positional, r.items(v)...)
	case name != "**":
		a.addKeyword(r, name, v)
	case isDict:
		for _, e := range d.entries {
			a.addKeyword(r, r.stringArgument(e.keyValue()), e.value)
		}
	default:
		r.mismatch("take keywords from", v)
	}
}

func (a *arguments) addKeyword(r *renderer, name string, v Value) {
	r.spend(2)
	if a.keywords == nil {
		a.keywords = &Dict{}
	}
	if _, repeated := a.keywords.Get(name); repeated {
		r.raise("a repeated keyword argument")
	}
	a.keywords.Set(name, v)
}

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

// maxRange is the sandbox's bound on range().
const maxRange = 100_000

var globals = map[string]Value{
	"range":     &method{name: "range", call: makeRange},
	"dict":      &method{name: "dict", call: func(r *renderer, _ Value, args arguments) Value { return r.makeDict(args) }},
	"namespace": &method{name: "namespace", call: func(r *renderer, _ Value, args arguments) Value { return &namespace{*r.makeDict(args)} }},
	"cycler":    &method{name: "cycler", call: makeCycler},
	"joiner":    &method{name: "joiner", call: makeJoiner},
	"lipsum":    &method{name: "lipsum", call: unimplemented("lipsum")},

	"raise_exception": &method{name: "raise_exception", call: raiseException},
	"strftime_now": &method{name: "strftime_now", call: func(r *renderer, _ Value, args arguments) Value {
		return r.strftime(r.stringArgument(r.bind(args, param{"format", required{}})[0]))
	}},
}

func unimplemented(name string) builtin {
	return func(r *renderer, _ Value, _ arguments) Value { return r.unsupported("%q", name) }
}

// raiseException reports only the part of the message that the template's author wrote.
func raiseException(r *renderer, _ Value, args arguments) Value {
	message, _ := asString(r.bind(args, param{"message", required{}})[0])
	message = message[:min(len(message), 300)]
	for n := len(message); n > 0; n-- {
		if strings.Contains(r.source, `'`+message[:n]+`'`) || strings.Contains(r.source, `"`+message[:n]+`"`) {
			return r.raise("raise_exception: %s", message[:n])
		}
	}
	return r.raise("raise_exception")
}

func makeRange(r *renderer, _ Value, args arguments) Value {
	a := r.bind(args, param{"", required{}}, param{"", 0}, param{"", 1})
	if len(args.positional) == 1 {
		a[0], a[1] = 0, a[0]
	}
	start, stop, step := r.smallInt(a[0]), r.smallInt(a[1]), r.smallInt(a[2])
	if step == 0 {
		r.raise("the step of a range is zero")
	}
	v := newRange(start, stop, step)
	if v.length > maxRange {
		r.raise("a range is too big")
	}
	return v
}

func (r *renderer) makeDict(args arguments) *Dict {
	d := &Dict{}
	switch source := r.bind(arguments{positional: args.positional}, param{"", List(nil)})[0].(type) {
	case *Dict:
		r.spend(3 * source.Len())
		d = source.Clone()
	case *undefined:
		r.mismatch("make a dict of", source)
	default:
		for _, item := range r.items(source) {
			pair := r.items(item)
			if len(pair) != 2 {
				r.raise("a dict needs pairs")
			}
			r.put(d, pair[0], pair[1])
		}
	}
	for name, v := range args.keywords.All() {
		d.Set(name, v)
	}
	return d
}

func makeJoiner(r *renderer, _ Value, args arguments) Value {
	separator, used := r.bind(args, param{"sep", ", "})[0], false
	return &method{name: "joiner", call: plain(func(*renderer, Value) Value {
		if used {
			return separator
		}
		used = true
		return ""
	})}
}

func makeCycler(r *renderer, _ Value, args arguments) Value {
	items, position, cycler := args.positional, 0, &namespace{}
	if len(items) == 0 {
		r.raise("a cycler needs items")
	}
	moveTo := func(i int) {
		position = i % len(items)
		cycler.Set("current", items[position])
	}
	moveTo(0)
	cycler.Set("reset", &method{name: "reset", call: plain(func(*renderer, Value) Value { moveTo(0); return nil })})
	cycler.Set("next", &method{name: "next", call: plain(func(*renderer, Value) Value {
		defer moveTo(position + 1)
		return items[position]
	})})
	return cycler
}
