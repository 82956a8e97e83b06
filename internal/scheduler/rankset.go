package scheduler

import "slices"

// A leaf with more than leafRanks is split, unless it lies at setDepth.
const leafRanks, setDepth = 12, 11

// A RankSet holds ranks so that a Search can find the cheapest without scoring the rest. It is a binary
// tree by the first bits of their hashes, and each node has a bound on all below it. A rank that changes updates its set.
type RankSet struct {
	bounder *bounder
	root    setNode
	totals  Totals
}

type setNode struct {
	bound    bound
	size     int
	parent   *setNode
	children [2]*setNode
	members  []setMember // of a leaf
}

type setMember struct {
	bound bound
	hash  uint64
	id    int
	rank  *Rank
}

// NewRankSet returns an empty set.
func (s *Scheduler) NewRankSet() *RankSet { return &RankSet{bounder: &s.bounder} }

// Totals sums the set's ranks.
func (t *RankSet) Totals() Totals { return t.totals }

// Add takes in a rank that is in no set. A Search names it by id.
func (t *RankSet) Add(rank *Rank, id int) {
	rank.set = t
	t.totals.Add(rank.Totals())
	t.bounder.ranks++
	t.root.add(&setMember{bound: t.bounder.lastingBound(rank), hash: rank.hash, id: id, rank: rank}, 0)
	rank.counted = rank.Totals()
}

func (n *setNode) add(member *setMember, depth int) {
	defer n.rebound()
	if n.size++; n.children != [2]*setNode{} {
		n.child(member.hash, depth).add(member, depth+1)
		return
	}
	n.members, member.rank.leaf = append(n.members, *member), n
	if len(n.members) > leafRanks && depth < setDepth {
		for i := range n.members {
			n.child(n.members[i].hash, depth).add(&n.members[i], depth+1)
		}
		n.members = nil
	}
}

func (n *setNode) child(hash uint64, depth int) *setNode {
	side := hash >> (63 - depth) & 1
	if n.children[side] == nil {
		n.children[side] = &setNode{parent: n}
	}
	return n.children[side]
}

// Remove takes one of the set's ranks out.
func (t *RankSet) Remove(rank *Rank) {
	n, at := rank.leaf, rank.position()
	t.totals.Subtract(rank.counted)
	n.members, rank.set, rank.leaf = slices.Delete(n.members, at, at+1), nil, nil
	t.bounder.ranks--
	for ; n != nil; n = n.parent {
		if n.size--; n.size > 0 {
			n.rebound()
		} else if n.parent != nil {
			n.parent.children[slices.Index(n.parent.children[:], n)] = nil
		}
	}
}

func (s *Rank) position() int {
	at := 0
	for s.leaf.members[at].rank != s {
		at++
	}
	return at
}

// changed follows every change to what a bound or the totals read.
func (s *Rank) changed() {
	if s.set != nil {
		s.set.update(s)
	}
}

func (t *RankSet) update(rank *Rank) {
	member := &rank.leaf.members[rank.position()]
	if totals := rank.Totals(); totals != rank.counted {
		t.totals.Subtract(rank.counted)
		t.totals.Add(totals)
		rank.counted = totals
	}
	if b := t.bounder.lastingBound(rank); b != member.bound {
		member.bound = b
		for n := rank.leaf; n != nil && n.rebound(); {
			n = n.parent
		}
	}
}

// rebound takes the bound of a node that is not empty from what is below it, and reports whether it has changed.
func (n *setNode) rebound() bool {
	old := n.bound
	switch left, right := n.children[0], n.children[1]; {
	case len(n.members) > 0:
		n.bound = n.members[0].bound
		for i := 1; i < len(n.members); i++ {
			n.bound.merge(&n.members[i].bound)
		}
	case left == nil:
		n.bound = right.bound
	default:
		if n.bound = left.bound; right != nil {
			n.bound.merge(&right.bound)
		}
	}
	return n.bound != old
}
