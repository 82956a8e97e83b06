package mirror

import (
	"cmp"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
)

// A windowRule is what one window group asks of a hit, in blocks of the followed group.
type windowRule struct {
	group  *hashGroup
	stride int32 // one of its blocks ends at every so many
	reach  int32 // it must hold all of its blocks that end among the hit's last so many
}

// firstHit is, by tier, the least depth at which a hit can end, given the window blocks that are missing above.
type firstHit [index.Tiers]int32

// hitPointFinder works out at which of a forest's blocks a hybrid model's hit can end.
type hitPointFinder struct {
	forest *forest
	known  bool // they have been published, for the present rules and tiers

	rules        []windowRule
	reach        int32 // the longest of the rules'
	stack        []hitPointStep
	gained, lost [index.Tiers][]block.Key
}

type hitPointStep struct {
	id    entryID
	first firstHit
	until int32 // no change above affects this depth or any below
}

func (f *hitPointFinder) readRules(l *layout) {
	f.rules, f.reach = f.rules[:0], 0
	for _, g := range l.groups {
		if g.isWindow() && l.blockSize != 0 {
			stride := max(1, g.blockSize/l.blockSize)
			blocks := (g.lookback-1)/(stride*l.blockSize) + 1
			rule := windowRule{group: g, stride: int32(stride), reach: int32(min(blocks*stride, DefaultMaxBlocks))}
			f.rules, f.reach = append(f.rules, rule), max(f.reach, rule.reach)
		}
	}
}

// publish writes the hit points that the dirty nodes have made or ended.
func (f *hitPointFinder) publish(l *layout, out *changeWriter) {
	if f.readRules(l); len(f.rules) == 0 {
		return
	}
	nodes := &f.forest.nodes
	if !f.known {
		f.known = true
		out.addHitPoints(index.Change{}, nil)
		for id, n := range nodes.all() {
			if n.flags&isAlias == 0 {
				f.forest.touch(id)
			}
		}
	}
	slices.SortFunc(f.forest.dirty, func(a, b entryID) int { return cmp.Compare(nodes.at(a).depth, nodes.at(b).depth) })
	for _, id := range f.forest.dirty {
		if nodes.at(id).flags&isReviewed == 0 {
			f.review(id)
		}
	}
	for tier := range index.Tier(index.Tiers) {
		if len(f.lost[tier]) > 0 {
			out.addHitPoints(index.Change{Tier: tier, Remove: true}, f.lost[tier])
		}
		if len(f.gained[tier]) > 0 {
			out.addHitPoints(index.Change{Tier: tier}, f.gained[tier])
		}
		f.lost[tier], f.gained[tier] = f.lost[tier][:0], f.gained[tier][:0]
	}
}

// review goes down from top for as long as a dirty node is within a window's reach.
func (f *hitPointFinder) review(top entryID) {
	nodes, start := &f.forest.nodes, hitPointStep{id: top}
	farthest := nodes.at(top).depth - f.reach + 1
	for n := nodes.at(top); n.depth > max(0, farthest); {
		n = nodes.at(n.parent)
		for depth := max(n.depth, farthest); depth < n.endDepth(); depth++ {
			f.account(n.first+entryID(depth-n.depth), depth, &start.first)
		}
	}
	for f.stack = append(f.stack[:0], start); len(f.stack) > 0; {
		step := f.stack[len(f.stack)-1]
		f.stack = f.stack[:len(f.stack)-1]
		n := nodes.at(step.id)
		if n.flags&isDirty != 0 {
			n.flags |= isReviewed
			step.until = n.endDepth() - 1 + f.reach
		}
		for at, depth := n.first, n.depth; at < n.end && depth < step.until; at, depth = at+1, depth+1 {
			f.account(at, depth, &step.first)
			f.mark(f.forest.handles.at(at), f.forest.used&n.held, depth, &step.first)
		}
		for child := n.child; child != root && n.endDepth() < step.until; child = nodes.at(child).next {
			f.stack = append(f.stack, hitPointStep{child, step.first, step.until})
		}
	}
}

// account moves first past every hit that needs a handle's block, if a window group lacks it.
func (f *hitPointFinder) account(at entryID, depth int32, first *firstHit) {
	hash := f.forest.handles.hashOf(at)
	for _, rule := range f.rules {
		var held tierSet
		next := depth + 1
		if next%rule.stride == 0 {
			next, held = depth+rule.reach, rule.group.copiesOf(hash).media().andSlower()
		}
		for tier := index.Device; tier < index.Tiers && !held.has(tier); tier++ {
			first[tier] = max(first[tier], next)
		}
	}
}

// mark notes where a block has become a hit point, or ceased to be one. A block that is not held is none, so it can be pruned.
func (f *hitPointFinder) mark(h *handle, held tierSet, depth int32, first *firstHit) {
	for tier := range index.Tier(index.Tiers) {
		is := held.has(tier) && depth >= first[tier]
		switch {
		case is == h.hitPoint.has(tier):
			continue
		case is:
			f.gained[tier] = append(f.gained[tier], h.key)
		default:
			f.lost[tier] = append(f.lost[tier], h.key)
		}
		h.hitPoint ^= 1 << tier
	}
}

// writeAll is for a snapshot.
func (f *hitPointFinder) writeAll(tier index.Tier, out *changeWriter) {
	if !f.known {
		return
	}
	var keys []block.Key
	for _, h := range f.forest.handles.all() {
		if h.hitPoint.has(tier) {
			keys = append(keys, h.key)
		}
	}
	out.addHitPoints(index.Change{Tier: tier}, keys)
}
