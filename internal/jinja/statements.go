package jinja

// flow says how a statement ended.
type flow uint8

const (
	flowNext flow = iota
	flowBreak
	flowContinue
)

// A template compiles to closures of these types.
type (
	action    func(*renderer) flow
	evaluator func(*renderer) Value
	condition func(*renderer) bool
	assigner  func(*renderer, Value)
)

// blockText is the variable through which a filter or set block's text reaches its filters.
const blockText = "block text"

func compile(t *Template) {
	c := compiler{template: t, scope: &scope{function: &function{}, slots: map[string]int{}}}
	t.run = c.scoped(t.tree)
	t.slots = c.scope.function.slots
}

// scoped compiles the body of the compiler's scope.
func (c compiler) scoped(body []*statement) action {
	c.declare(body, false)
	run, scope := c.sequence(body), c.scope
	if len(scope.starts) == 0 {
		return run
	}
	return func(r *renderer) flow {
		scope.enter(r)
		return run(r)
	}
}

func (c compiler) sequence(body []*statement) action {
	type step struct {
		line, cost int
		run        action
	}
	steps := make([]step, len(body))
	for i, s := range body {
		nodes := 0
		s.value.walk(func(*expr) { nodes++ })
		steps[i] = step{s.line, 1 + nodes/8, c.statement(s)}
	}
	if len(steps) == 1 {
		line, cost, run := steps[0].line, steps[0].cost, steps[0].run
		return func(r *renderer) flow {
			r.line = line
			r.spend(cost)
			return run(r)
		}
	}
	return func(r *renderer) flow {
		for i := range steps {
			s := &steps[i]
			r.line = s.line
			r.spend(s.cost)
			if f := s.run(r); f != flowNext {
				return f
			}
		}
		return flowNext
	}
}

func (c compiler) statement(s *statement) action {
	switch s.kind {
	case statementText:
		return func(r *renderer) flow { r.write(s.name); return flowNext }
	case statementPrint:
		return c.print(s.value)
	case statementIf:
		return c.ifStatement(s)
	case statementFor:
		return c.forStatement(s)
	case statementSet:
		value, assign := c.expression(s.value), c.assigner(s.target)
		return func(r *renderer) flow { assign(r, value(r)); return flowNext }
	case statementSetBlock:
		return c.capture(s, c.assigner(s.target))
	case statementFilter:
		return c.capture(s, func(r *renderer, v Value) { r.write(r.stringArgument(v)) })
	case statementMacro:
		value, slot := c.macro(s), c.scope.slots[s.name]
		return func(r *renderer) flow { r.frame.slots[slot] = value(r); return flowNext }
	case statementCallBlock:
		return c.callBlock(s)
	case statementWith:
		return c.withStatement(s)
	default:
		return c.loopControl(s)
	}
}

func (c compiler) loopControl(s *statement) action {
	if !c.inLoop {
		throw(errSyntax, s.line, "break or continue outside a loop")
	}
	if s.kind == statementBreak {
		return func(*renderer) flow { return flowBreak }
	}
	return func(*renderer) flow { return flowContinue }
}

func (c compiler) print(e *expr) action {
	gather := c.pieces(e)
	if gather == nil {
		value := c.expression(e)
		return func(r *renderer) flow { r.write(r.text(value(r))); return flowNext }
	}
	return func(r *renderer) flow {
		base := len(r.pieces)
		if v, done := gather(r); done {
			r.write(r.text(v))
		}
		for _, s := range r.pieces[base:] {
			r.write(s)
		}
		r.pieces = r.pieces[:base]
		return flowNext
	}
}

func (c compiler) ifStatement(s *statement) action {
	c.lenient = true
	test, then, otherwise := c.condition(s.value), c.sequence(s.body), c.sequence(s.otherwise)
	if len(s.otherwise) == 0 {
		return func(r *renderer) flow {
			if test(r) {
				return then(r)
			}
			return flowNext
		}
	}
	return func(r *renderer) flow {
		if test(r) {
			return then(r)
		}
		return otherwise(r)
	}
}

// capture compiles a block whose text, after its filters, goes to use.
func (c compiler) capture(s *statement, use assigner) action {
	inner := c.nested()
	slot := inner.scope.define(blockText)
	body, value := inner.scoped(s.body), inner.expression(s.value)
	return func(r *renderer) flow {
		start := len(r.out)
		f := body(r)
		r.frame.slots[slot] = r.take(start)
		if f == flowNext {
			use(r, value(r))
		}
		return f
	}
}

func (c compiler) withStatement(s *statement) action {
	inner := c.nested()
	values, assigners := make([]evaluator, len(s.params)), make([]assigner, len(s.params))
	for i, p := range s.params {
		inner.scope.defineTarget(p.target)
		values[i], assigners[i] = c.expression(p.value), inner.assigner(p.target)
	}
	body := inner.scoped(s.body)
	return func(r *renderer) flow {
		for i, assign := range assigners {
			assign(r, values[i](r))
		}
		return body(r)
	}
}

func (c compiler) assigner(target *expr) assigner {
	switch target.kind {
	case exprName:
		slot := c.scope.slots[target.name]
		return func(r *renderer, v Value) { r.frame.slots[slot] = v }
	case exprNamespaceRef:
		holder := c.variable(target.name)
		attribute, _ := target.value.(string)
		return func(r *renderer, v Value) {
			if ns, ok := holder(r).(*namespace); ok {
				ns.Set(attribute, v)
			} else {
				r.raise("%q is not a namespace", target.name)
			}
		}
	}
	parts := make([]assigner, len(target.args))
	for i, part := range target.args {
		parts[i] = c.assigner(part)
	}
	return func(r *renderer, v Value) {
		items := r.items(v)
		if len(items) != len(parts) {
			r.raise("cannot unpack %d values into %d", len(items), len(parts))
		}
		for i, assign := range parts {
			assign(r, items[i])
		}
	}
}
