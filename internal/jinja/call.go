package jinja

import "slices"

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
