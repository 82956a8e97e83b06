package jinja

func (p *parser) node(kind exprKind, name string, args ...*expr) *expr {
	e := &expr{kind: kind, line: p.peek().line, name: name, args: args}
	for _, arg := range args {
		e.height = max(e.height, arg.height+1)
	}
	// Chains such as a.b.c grow in a loop, so the parser's own depth does not bound them.
	if e.height > maxDepth {
		throw(errLimit, e.line, "nested too deeply")
	}
	return e
}

func (p *parser) constant(v Value) *expr {
	return &expr{kind: exprConstant, line: p.peek().line, value: v}
}

// tuple reads one item, or several with commas between them.
func (p *parser) tuple(item func() *expr) *expr {
	items := []*expr{item()}
	if !p.peek().is(",") {
		return items[0]
	}
	for p.accept(",") && p.peek().kind != tokenClose && !p.peek().is(")") {
		items = append(items, item())
	}
	return p.node(exprTuple, "", items...)
}

func (p *parser) expression() *expr {
	defer p.nest()()
	e := p.or()
	for p.accept("if") {
		condition, otherwise := p.or(), p.constant(noValue)
		if p.accept("else") {
			otherwise = p.expression()
		}
		e = p.node(exprConditional, "", condition, e, otherwise)
	}
	return e
}

// binary reads a left-associative chain.
func (p *parser) binary(kind exprKind, operand func() *expr, operators ...string) *expr {
	e := operand()
	for p.peek().is(operators...) {
		operator := p.next().text
		e = p.node(kind, operator, e, operand())
	}
	return e
}

func (p *parser) or() *expr      { return p.binary(exprOr, p.and, "or") }
func (p *parser) and() *expr     { return p.binary(exprAnd, p.not, "and") }
func (p *parser) sum() *expr     { return p.binary(exprArithmetic, p.concat, "+", "-") }
func (p *parser) product() *expr { return p.binary(exprArithmetic, p.power, "*", "/", "//", "%") }
func (p *parser) power() *expr   { return p.binary(exprArithmetic, p.filtered, "**") }

func (p *parser) not() *expr {
	if !p.accept("not") {
		return p.compare()
	}
	defer p.nest()()
	return p.node(exprNot, "", p.not())
}

func (p *parser) compare() *expr {
	args := []*expr{p.sum()}
	for {
		var operator string
		switch {
		case p.peek().is("==", "!=", "<", "<=", ">", ">=", "in"):
			operator = p.next().text
		case p.peek().is("not") && p.second().is("in"):
			operator = p.next().text + " " + p.next().text
		case len(args) == 1:
			return args[0]
		default:
			return p.node(exprCompare, "", args...)
		}
		args = append(args, p.node(exprComparison, operator, p.sum()))
	}
}

func (p *parser) concat() *expr {
	args := []*expr{p.product()}
	for p.accept("~") {
		args = append(args, p.product())
	}
	if len(args) == 1 {
		return args[0]
	}
	return p.node(exprConcat, "", args...)
}

func (p *parser) filtered() *expr {
	e := p.unary()
	for {
		switch {
		case p.accept("|"):
			e = p.filter(e)
		case p.accept("is"):
			e = p.test(e)
		case p.peek().is("("):
			e = p.call(exprCall, "", e)
		default:
			return e
		}
	}
}

func (p *parser) unary() *expr {
	if !p.peek().is("-", "+") {
		return p.postfix(p.primary())
	}
	defer p.nest()()
	sign := p.next().text
	return p.node(exprSign, sign, p.unary())
}

func (p *parser) primary() *expr {
	switch t := p.next(); {
	case t.is("true", "True", "false", "False"):
		return p.constant(t.is("true", "True"))
	case t.is("none", "None"):
		return p.constant(nil)
	case t.kind == tokenName:
		return p.node(exprName, t.text)
	case t.kind == tokenNumber:
		return p.constant(t.number)
	case t.kind == tokenString:
		text := []byte(t.text)
		for p.peek().kind == tokenString {
			text = append(text, p.next().text...)
		}
		return p.constant(string(text))
	case t.is("("):
		if p.accept(")") {
			return p.node(exprTuple, "")
		}
		e := p.tuple(p.expression)
		p.expect(")")
		return e
	case t.is("["):
		var items []*expr
		p.sequence("]", func() { items = append(items, p.expression()) })
		return p.node(exprList, "", items...)
	case t.is("{"):
		var items []*expr
		p.sequence("}", func() {
			key := p.expression()
			p.expect(":")
			items = append(items, key, p.expression())
		})
		return p.node(exprDict, "", items...)
	default:
		throw(errSyntax, t.line, "expected an expression, found %q", t.text)
		return nil
	}
}

// sequence reads items with commas between them, and the closing bracket.
func (p *parser) sequence(closer string, item func()) {
	for !p.accept(closer) {
		item()
		if !p.peek().is(closer) {
			p.expect(",")
		}
	}
}

func (p *parser) postfix(e *expr) *expr {
	for {
		switch {
		case p.accept("."):
			if index, ok := p.peek().number.(int); ok {
				p.next()
				e = p.node(exprItem, "", e, p.constant(index))
			} else {
				e = p.node(exprAttribute, p.name(), e)
			}
		case p.accept("["):
			e = p.subscript(e)
			p.expect("]")
		case p.peek().is("("):
			e = p.call(exprCall, "", e)
		default:
			return e
		}
	}
}

func (p *parser) subscript(e *expr) *expr {
	if p.peek().is("]") {
		return p.node(exprItem, "", e, p.node(exprTuple, ""))
	}
	bound := func() *expr {
		if p.peek().is(":", "]") {
			return p.constant(nil)
		}
		return p.expression()
	}
	start := p.tuple(bound)
	if !p.accept(":") {
		return p.node(exprItem, "", e, start)
	}
	stop, step := bound(), p.constant(nil)
	if p.accept(":") {
		step = bound()
	}
	return p.node(exprSlice, "", e, start, stop, step)
}

// call reads the arguments in parentheses, if there are any, that follow subject.
func (p *parser) call(kind exprKind, name string, subject *expr) *expr {
	args := []*expr{subject}
	if !p.accept("(") {
		return p.node(kind, name, args...)
	}
	p.sequence(")", func() {
		switch {
		case p.peek().is("*", "**"):
			stars := p.next().text
			args = append(args, p.node(exprKeyword, stars, p.expression()))
		case p.peek().kind == tokenName && p.second().is("="):
			keyword := p.name()
			p.next()
			args = append(args, p.node(exprKeyword, keyword, p.expression()))
		case args[len(args)-1].kind == exprKeyword:
			p.fail("a positional argument follows a keyword")
		default:
			args = append(args, p.expression())
		}
	})
	return p.node(kind, name, args...)
}

func (p *parser) dottedName() string {
	name := p.name()
	for p.accept(".") {
		name += "." + p.name()
	}
	return name
}

func (p *parser) filter(e *expr) *expr { return p.call(exprFilter, p.dottedName(), e) }

func (p *parser) filters(e *expr) *expr {
	for p.accept("|") {
		e = p.filter(e)
	}
	return e
}

func (p *parser) test(e *expr) *expr {
	negated := p.accept("not")
	name := p.dottedName()
	switch t := p.peek(); {
	case t.is("is"):
		p.fail("tests cannot be chained")
	case t.kind == tokenString, t.kind == tokenNumber, t.is("[", "{"), t.kind == tokenName && !t.is("else", "or", "and"):
		e = p.node(exprTest, name, e, p.postfix(p.primary()))
	default:
		e = p.call(exprTest, name, e)
	}
	if negated {
		return p.node(exprNot, "", e)
	}
	return e
}
