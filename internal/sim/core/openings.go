package core

import "slices"

// openings finds the block that shares the most leading tokens with the rest
// of a prompt, for engines whose hits can end inside a block.
type openings struct {
	byHash map[uint64]opening
	byEdge map[edge][]uint64
}

type edge struct {
	parent     uint64
	firstToken uint32
}

type opening struct {
	edge   edge
	tokens []uint32
}

func newOpenings() openings {
	return openings{byHash: map[uint64]opening{}, byEdge: map[edge][]uint64{}}
}

func (o openings) add(hash, parent uint64, tokens []uint32) {
	if _, known := o.byHash[hash]; known {
		return
	}
	e := edge{parent, tokens[0]}
	o.byHash[hash] = opening{e, slices.Clone(tokens)}
	o.byEdge[e] = append(o.byEdge[e], hash)
}

func (o openings) remove(hash uint64) {
	e := o.byHash[hash].edge
	delete(o.byHash, hash)
	if o.byEdge[e] = slices.DeleteFunc(o.byEdge[e], func(h uint64) bool { return h == hash }); len(o.byEdge[e]) == 0 {
		delete(o.byEdge, e)
	}
}

func (o openings) longest(parent uint64, rest []uint32) int {
	best := 0
	for _, hash := range o.byEdge[edge{parent, rest[0]}] {
		tokens, shared := o.byHash[hash].tokens, 0
		for shared < min(len(tokens), len(rest)) && tokens[shared] == rest[shared] {
			shared++
		}
		best = max(best, shared)
	}
	return best
}
