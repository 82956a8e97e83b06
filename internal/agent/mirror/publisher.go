package mirror

import (
	"slices"

	"github.com/kvrouter/kvrouter/internal/index"
)

// A publisher turns what has happened to a forest into changes to the ends of chains.
// A node is published in a tier when it and all its ancestors are held there.
type publisher struct {
	forest    *forest
	tiers     tierSet // those that have been published
	hitPoints hitPointFinder

	out changeWriter
	// Scratch space.
	gains  []entryID
	starts []entryID // the chains of a subtree that are still to be written
}

func newPublisher(f *forest) publisher {
	return publisher{forest: f, hitPoints: hitPointFinder{forest: f}}
}

func (p *publisher) flush(l *layout) []index.Change {
	for tier := range index.Tier(index.Tiers) {
		switch {
		case p.tiers.has(tier):
			p.publishDirty(tier)
		case p.forest.used.has(tier):
			p.storeAll(tier)
			p.hitPoints.known = false
		}
	}
	p.tiers = p.forest.used
	p.hitPoints.publish(l, &p.out)
	return p.out.take()
}

func (p *publisher) snapshot() []index.Change {
	for tier := range index.Tier(index.Tiers) {
		if p.tiers.has(tier) {
			p.out.keys = slices.Grow(p.out.keys, p.forest.handles.used)
			p.storeAll(tier)
			p.hitPoints.writeAll(tier, &p.out)
		}
	}
	return p.out.take()
}

func (p *publisher) storeAll(tier index.Tier) {
	nodes := &p.forest.nodes
	for id := nodes.at(root).child; id != root; id = nodes.at(id).next {
		if nodes.at(id).held.has(tier) {
			p.storeSubtree(id, tier)
		}
	}
}

// publishDirty writes the losses, and then the gains that still hang off something.
func (p *publisher) publishDirty(tier index.Tier) {
	nodes, gains := &p.forest.nodes, p.gains[:0]
	// Engines evict a chain from its end, so the last node is its top. One change covers them all.
	for _, id := range slices.Backward(p.forest.dirty) {
		switch n := nodes.at(id); {
		case n.gained(tier):
			gains = append(gains, id)
		case n.lost(tier):
			for ; nodes.at(n.parent).lost(tier); n = nodes.at(id) {
				id = n.parent
			}
			p.removeSubtree(id, tier)
		}
	}
	for _, id := range slices.Backward(gains) {
		if n := nodes.at(id); n.gained(tier) && nodes.at(n.parent).published.has(tier) {
			p.storeSubtree(id, tier)
		}
	}
	p.gains = gains
}

// storeSubtree writes top and all that is held without a break below it, a chain at a time.
func (p *publisher) storeSubtree(top entryID, tier index.Tier) {
	nodes := &p.forest.nodes
	for start := top; start != root; start = p.nextChain() {
		first := len(p.out.keys)
		depth := p.writePath(nodes.at(start).parent)
		for id := start; id != root; {
			n := nodes.at(id)
			n.published |= 1 << tier
			p.writeKeys(n.first, n.end)
			id = p.nextInChain(n, func(child *node) bool { return child.held.has(tier) })
		}
		p.out.add(index.Change{Tier: tier, Depth: depth}, first)
	}
}

// removeSubtree withdraws top and all that is published below it. It finds the
// chains as storeSubtree does and then reverses them, so branches go before their trunk.
func (p *publisher) removeSubtree(top entryID, tier index.Tier) {
	nodes, firstChange := &p.forest.nodes, len(p.out.changes)
	for start := top; start != root; start = p.nextChain() {
		var tip entryID
		for id := start; id != root; {
			n := nodes.at(id)
			n.published &^= 1 << tier
			tip, id = id, p.nextInChain(n, func(child *node) bool { return child.published.has(tier) })
		}
		first := len(p.out.keys)
		p.out.add(index.Change{Remove: true, Tier: tier, Depth: p.writePath(tip), Keep: int(nodes.at(start).depth)}, first)
	}
	slices.Reverse(p.out.changes[firstChange:])
}

// nextInChain returns the first child of n that belongs to a subtree, or root. It leaves the others for nextChain.
func (p *publisher) nextInChain(n *node, belongs func(*node) bool) (next entryID) {
	for id := n.child; id != root; {
		child := p.forest.nodes.at(id)
		switch {
		case !belongs(child):
		case next == root:
			next = id
		default:
			p.starts = append(p.starts, id)
		}
		id = child.next
	}
	return next
}

// nextChain returns the start of a chain that is still to be written, or root.
func (p *publisher) nextChain() (start entryID) {
	if last := len(p.starts) - 1; last >= 0 {
		start, p.starts = p.starts[last], p.starts[:last]
	}
	return start
}

// writePath writes the keys from the anchor above a node's last block down to that block, and returns the anchor's depth.
func (p *publisher) writePath(id entryID) int {
	if id == root {
		return 0
	}
	n := p.forest.nodes.at(id)
	anchor := index.AnchorFor(int(n.endDepth()) - 1)
	if int(n.depth) > anchor {
		p.writePath(n.parent) // which has the same anchor
	}
	p.writeKeys(n.first+entryID(max(0, anchor-int(n.depth))), n.end)
	return anchor
}

func (p *publisher) writeKeys(first, end entryID) {
	keys, handles := p.out.keys, &p.forest.handles
	for at := first; at < end; at++ {
		keys = append(keys, handles.at(at).key)
	}
	p.out.keys = keys
}
