package jinja

import (
	"slices"
)

func constant(v Value) evaluator { return func(*renderer) Value { return v } }

func (c compiler) expressions(list []*expr) []evaluator {
	values := make([]evaluator, len(list))
	for i, e := range list {
		values[i] = c.expression(e)
	}
	return values
}

func (c compiler) expression(e *expr) evaluator {
	switch e.kind {
	case exprConstant:
		return constant(e.value)
	case exprName:
		return c.variable(e.name)
	case exprBlockText:
		return c.variable(blockText)
	case exprList, exprTuple, exprDict:
		return c.collection(e)
	case exprAttribute:
		return c.attribute(e)
	case exprItem:
		return c.item(e)
	case exprSlice:
		v := c.expressions(e.args)
		return func(r *renderer) Value { return r.slice(v[0](r), v[1](r), v[2](r), v[3](r)) }
	case exprCall:
		return c.call(e)
	case exprFilter:
		filter, subject, arguments := lookUp(c, filters, "filter", e), c.expression(e.args[0]), c.arguments(e.args[1:])
		return func(r *renderer) Value { return filter(r, subject(r), arguments(r)) }
	case exprTest, exprNot, exprCompare:
		test := c.condition(e)
		return func(r *renderer) Value { return test(r) }
	case exprSign:
		operand := c.expression(e.args[0])
		return func(r *renderer) Value { return r.signed(operand(r), e.name == "-") }
	case exprAnd, exprOr:
		left, right, stopAt := c.expression(e.args[0]), c.expression(e.args[1]), e.kind == exprOr
		return func(r *renderer) Value {
			if v := left(r); Truth(v) == stopAt {
				return v
			}
			return right(r)
		}
	case exprConditional:
		c.lenient = true
		test, then, otherwise := c.condition(e.args[0]), c.expression(e.args[1]), c.expression(e.args[2])
		return func(r *renderer) Value {
			if test(r) {
				return then(r)
			}
			return otherwise(r)
		}
	default:
		return c.arithmetic(e)
	}
}

func lookUp(c compiler, table map[string]builtin, kind string, e *expr) builtin {
	if f, ok := table[e.name]; ok {
		return f
	}
	if !c.lenient {
		throw(errSyntax, e.line, "no %s is named %q", kind, e.name)
	}
	return func(r *renderer, _ Value, _ arguments) Value { return r.raise("no %s is named %q", kind, e.name) }
}

func (c compiler) collection(e *expr) evaluator {
	values := c.expressions(e.args)
	build := func(r *renderer) Value {
		r.spend(2 + len(values))
		items := r.values.take(len(values))[:len(values)]
		for i, value := range values {
			items[i] = value(r)
		}
		switch e.kind {
		case exprList:
			return List(items)
		case exprTuple:
			return tuple(items)
		}
		d := NewDict(len(items) / 2)
		for pair := range slices.Chunk(items, 2) {
			r.put(d, pair[0], pair[1])
		}
		return d
	}
	if len(values) < maxRange && !slices.ContainsFunc(e.args, func(e *expr) bool { return e.kind != exprConstant }) {
		return constant(build(&renderer{scratch: new(scratch), steps: maxSteps}))
	}
	return build
}

func (c compiler) attribute(e *expr) evaluator {
	object, name, missing := c.expression(e.args[0]), e.name, &undefined{name: e.name}
	_, isMethod := dictMethods[name] // a dict's methods hide its keys
	return func(r *renderer) Value {
		v := object(r)
		if d, ok := v.(*Dict); ok && !isMethod {
			return d.getOr(name, missing)
		}
		if l, ok := v.(*loop); ok {
			if found, ok := l.attribute(r, name); ok {
				return found
			}
		}
		return r.attribute(v, name, missing)
	}
}

func (c compiler) item(e *expr) evaluator {
	object, key := c.expression(e.args[0]), c.expression(e.args[1])
	name, isName := e.args[1].value.(string)
	if _, isMethod := dictMethods[name]; isMethod || !isName || e.args[1].kind != exprConstant {
		return func(r *renderer) Value { return r.item(object(r), key(r)) }
	}
	missing := &undefined{name: name}
	return func(r *renderer) Value {
		v := object(r)
		if d, ok := v.(*Dict); ok {
			return d.getOr(name, missing)
		}
		return r.item(v, key(r))
	}
}

func (c compiler) call(e *expr) evaluator {
	callee, arguments := e.args[0], c.arguments(e.args[1:])
	if callee.kind != exprAttribute {
		f := c.expression(callee)
		return func(r *renderer) Value { return r.call(f(r), arguments(r)) }
	}
	// The common method calls skip the lookup and the bound method.
	object, missing := c.expression(callee.args[0]), &undefined{name: callee.name}
	onString, onDict := stringMethods[callee.name], dictMethods[callee.name]
	return func(r *renderer) Value {
		self := object(r)
		if _, ok := self.(string); ok && onString != nil {
			return onString(r, self, arguments(r))
		}
		if _, ok := self.(*Dict); ok && onDict != nil {
			return onDict(r, self, arguments(r))
		}
		return r.call(r.attribute(self, callee.name, missing), arguments(r))
	}
}

// condition compiles an expression of which only the truth is needed.
func (c compiler) condition(e *expr) condition {
	switch e.kind {
	case exprNot:
		operand := c.condition(e.args[0])
		return func(r *renderer) bool { return !operand(r) }
	case exprAnd:
		left, right := c.condition(e.args[0]), c.condition(e.args[1])
		return func(r *renderer) bool { return left(r) && right(r) }
	case exprOr:
		left, right := c.condition(e.args[0]), c.condition(e.args[1])
		return func(r *renderer) bool { return left(r) || right(r) }
	case exprCompare:
		return c.compare(e)
	case exprTest:
		subject := c.expression(e.args[0])
		if is, ok := typeTests[e.name]; ok && len(e.args) == 1 {
			return func(r *renderer) bool { return is(subject(r)) }
		}
		test, arguments := lookUp(c, tests, "test", e), c.arguments(e.args[1:])
		return func(r *renderer) bool { return Truth(test(r, subject(r), arguments(r))) }
	}
	value := c.expression(e)
	return func(r *renderer) bool { return Truth(value(r)) }
}

func (c compiler) compare(e *expr) condition {
	first := c.expression(e.args[0])
	var operands []evaluator
	var holds []comparison
	for _, next := range e.args[1:] {
		operands, holds = append(operands, c.expression(next.args[0])), append(holds, comparisons[next.name])
	}
	operator := e.args[1].name
	if text, ok := e.args[1].args[0].value.(string); ok && len(operands) == 1 && (operator == "==" || operator == "!=") {
		wanted := operator == "=="
		return func(r *renderer) bool {
			s, ok := asString(first(r))
			return (ok && s == text) == wanted
		}
	}
	return func(r *renderer) bool {
		left := first(r)
		for i, operand := range operands {
			right := operand(r)
			if !holds[i](r, left, right) {
				return false
			}
			left = right
		}
		return true
	}
}

func (c compiler) arithmetic(e *expr) evaluator {
	if gather := c.pieces(e); gather != nil {
		return func(r *renderer) Value {
			base := len(r.pieces)
			if v, done := gather(r); done {
				return v
			}
			return r.joinPieces(base)
		}
	}
	left, right, apply := c.expression(e.args[0]), c.expression(e.args[1]), arithmetic[e.name]
	return func(r *renderer) Value { return apply(r, left(r), right(r)) }
}
