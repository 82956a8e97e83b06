package jinja

type exprKind uint8

const (
	exprConstant     exprKind = iota // value
	exprName                         // name
	exprList                         // args
	exprTuple                        // args
	exprDict                         // args: key, value, key, value...
	exprAttribute                    // args[0].name
	exprItem                         // args[0][args[1]]
	exprSlice                        // args[0][args[1]:args[2]:args[3]]
	exprCall                         // args[0](args[1:])
	exprFilter                       // args[0] | name(args[1:])
	exprTest                         // args[0] is name(args[1:])
	exprKeyword                      // name=args[0] in a call; the name may be * or **
	exprNot                          // not args[0]
	exprSign                         // name args[0], where name is + or -
	exprAnd                          // args[0] and args[1]
	exprOr                           // args[0] or args[1]
	exprArithmetic                   // args[0] name args[1]
	exprConcat                       // args[0] ~ args[1] ~ ...
	exprCompare                      // args[0], then each exprComparison in turn
	exprComparison                   // name args[0], where name is ==, in, not in...
	exprConditional                  // args[1] if args[0] else args[2]
	exprBlockText                    // the text of the filter or set block around it
	exprNamespaceRef                 // name.value as the target of a set
)

type expr struct {
	kind   exprKind
	line   int
	name   string
	value  Value
	args   []*expr
	height int
}

type statementKind uint8

const (
	statementText      statementKind = iota // name
	statementPrint                          // value
	statementIf                             // value, body, otherwise
	statementFor                            // target in value if condition, body, otherwise
	statementSet                            // target = value
	statementSetBlock                       // target = value, which filters the body's text
	statementFilter                         // value, which filters the body's text
	statementMacro                          // name(params), body
	statementCallBlock                      // value is called with caller(params), body
	statementWith                           // params, body
	statementBreak
	statementContinue
)

type statement struct {
	kind      statementKind
	line      int
	name      string
	target    *expr
	value     *expr
	condition *expr
	recursive bool
	params    []binding
	body      []*statement
	otherwise []*statement
}

// binding is a macro's parameter and its default, or one assignment of a with block.
type binding struct{ target, value *expr }

// walk visits e, which may be nil, and everything under it.
func (e *expr) walk(visit func(*expr)) {
	if e == nil {
		return
	}
	visit(e)
	for _, arg := range e.args {
		arg.walk(visit)
	}
}

// walk visits every statement of a body, in source order.
func walk(body []*statement, visit func(*statement)) {
	for _, s := range body {
		visit(s)
		walk(s.body, visit)
		walk(s.otherwise, visit)
	}
}

// eachExpression visits everything that a body evaluates.
func eachExpression(body []*statement, visit func(*expr)) {
	walk(body, func(s *statement) {
		s.value.walk(visit)
		s.condition.walk(visit)
		for _, p := range s.params {
			p.value.walk(visit)
		}
	})
}

// mentions reports whether any expression in the body reads the name.
func mentions(body []*statement, name string) (found bool) {
	eachExpression(body, func(e *expr) { found = found || e.kind == exprName && e.name == name })
	return found
}
