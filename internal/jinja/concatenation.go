package jinja

import (
	"slices"
	"unsafe"
)

// gatherer evaluates a chain of + or ~. If the result is a string, it leaves the parts on the
// renderer's stack of pieces, so that a long message is copied once. Else it returns the result and true.
type gatherer func(*renderer) (Value, bool)

// pieces returns nil if e is no such chain.
func (c compiler) pieces(e *expr) gatherer {
	if e.kind == exprConcat {
		operands := c.expressions(e.args)
		return func(r *renderer) (Value, bool) {
			for _, operand := range operands {
				s := r.text(operand(r))
				r.pieces = append(r.pieces, s)
			}
			return nil, false
		}
	}
	var chain []*expr
	for ; e.kind == exprArithmetic && e.name == "+"; e = e.args[0] {
		chain = append(chain, e.args[1])
	}
	if chain == nil {
		return nil
	}
	chain = append(chain, e)
	slices.Reverse(chain)
	operands := c.expressions(chain)
	return func(r *renderer) (Value, bool) { return r.gatherSum(operands) }
}

func (r *renderer) gatherSum(operands []evaluator) (Value, bool) {
	base := len(r.pieces)
	for i, operand := range operands {
		v := operand(r)
		if s, ok := v.(string); ok {
			r.pieces = append(r.pieces, s)
			continue
		}
		if i > 0 {
			v = r.add(r.joinPieces(base), v)
		}
		for _, operand := range operands[i+1:] {
			v = r.add(v, operand(r))
		}
		return v, true
	}
	return nil, false
}

// joinPieces pops the pieces from base on.
func (r *renderer) joinPieces(base int) string {
	pieces := r.pieces[base:]
	r.pieces = r.pieces[:base]
	size := 0
	for _, s := range pieces {
		size += len(s)
	}
	for _, s := range pieces {
		if len(s) == size {
			return s
		}
	}
	// Some templates collect their output in a variable. Growing the longest string in place keeps that linear.
	if first := pieces[0]; len(first) == len(r.longest) && unsafe.StringData(first) == unsafe.SliceData(r.longest) && size <= maxText {
		r.spend(1 + 4*(size-len(first))/bytesPerStep)
		for _, s := range pieces[1:] {
			r.longest = append(r.longest, s...)
		}
		return borrow(r.longest)
	}
	r.reserve(size)
	joined := r.texts.take(size)
	for _, s := range pieces {
		joined = append(joined, s...)
	}
	if size > len(r.longest) {
		r.longest = joined
	}
	return borrow(joined)
}
