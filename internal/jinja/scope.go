package jinja

import "slices"

// scope maps the names of one block to slots at compile time.
//
// Loops, macros and with, filter and set blocks each open a scope; if does not. A name that a scope
// assigns is its own copy, which starts as the outer variable and is gone when the block ends.
type scope struct {
	outer    *scope
	function *function
	slots    map[string]int
	starts   []start
}

// function counts the slots of one frame: the top level, a macro or a recursive loop.
type function struct {
	level int
	slots int
}

// start is the value that a slot takes each time its scope is entered.
type start struct {
	slot  int
	value evaluator
}

type compiler struct {
	template *Template
	scope    *scope
	inLoop   bool
	// lenient is set under an if, where Jinja reports an unknown filter or test only if it is reached.
	lenient bool
}

// nested returns a compiler for a block in the same frame.
func (c compiler) nested() compiler {
	c.scope = &scope{outer: c.scope, function: c.scope.function, slots: map[string]int{}}
	c.lenient = false
	return c
}

// nestedFunction returns a compiler for a block with a frame of its own.
func (c compiler) nestedFunction() compiler {
	c = c.nested()
	c.scope.function = &function{level: c.scope.function.level + 1}
	c.inLoop = false
	return c
}

// define gives the name a slot in this scope.
func (s *scope) define(name string) int {
	slot, ok := s.slots[name]
	if !ok {
		slot = s.function.slots
		s.function.slots++
		s.slots[name] = slot
	}
	return slot
}

func (s *scope) defineTarget(target *expr) {
	target.walk(func(e *expr) {
		if e.kind == exprName {
			s.define(e.name)
		}
	})
}

// find returns the innermost scope that has the name, or nil.
func (s *scope) find(name string) *scope {
	for ; s != nil; s = s.outer {
		if _, ok := s.slots[name]; ok {
			return s
		}
	}
	return nil
}

// declare finds the variables of a body before it is compiled, because inner blocks see even the
// ones that are assigned after them.
func (c compiler) declare(body []*statement, conditional bool) {
	for _, s := range body {
		switch s.kind {
		case statementIf:
			c.declareReads(s.value)
			c.declare(s.body, true)
			c.declare(s.otherwise, true)
		case statementMacro:
			c.declareWrite(s.name, conditional)
		case statementWith:
			for _, p := range s.params {
				c.declareReads(p.value)
			}
		case statementSet, statementSetBlock:
			c.declareReads(s.value)
			s.target.walk(func(e *expr) {
				if e.kind == exprName {
					c.declareWrite(e.name, conditional)
				}
			})
			c.declareReads(s.target)
		default:
			c.declareReads(s.value)
		}
	}
}

func (c compiler) declareReads(e *expr) {
	e.walk(func(e *expr) {
		if (e.kind == exprName || e.kind == exprNamespaceRef) && c.scope.find(e.name) == nil {
			c.startAs(e.name, c.variable(e.name))
		}
	})
}

func (c compiler) declareWrite(name string, conditional bool) {
	switch owner := c.scope.find(name); {
	case owner == c.scope:
	case owner != nil || conditional:
		c.startAs(name, c.variable(name))
	default:
		// An assignment that always runs hides the caller's variable from the start.
		c.startAs(name, constant(&undefined{name: name}))
	}
}

func (c compiler) startAs(name string, value evaluator) {
	c.scope.starts = append(c.scope.starts, start{c.scope.define(name), value})
}

// variable compiles a read of the name.
func (c compiler) variable(name string) evaluator {
	owner := c.scope.find(name)
	if owner == nil {
		i := slices.Index(c.template.free, name)
		if i < 0 {
			i = len(c.template.free)
			c.template.free = append(c.template.free, name)
		}
		return func(r *renderer) Value { return r.free[i] }
	}
	slot, hops := owner.slots[name], c.scope.function.level-owner.function.level
	if hops == 0 {
		return func(r *renderer) Value { return r.frame.slots[slot] }
	}
	return func(r *renderer) Value {
		f := r.frame
		for range hops {
			f = f.outer
		}
		return f.slots[slot]
	}
}

func (s *scope) enter(r *renderer) {
	for _, start := range s.starts {
		r.frame.slots[start.slot] = start.value(r)
	}
}
