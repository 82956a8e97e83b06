package index

import (
	"errors"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
)

// These mean that a stream of changes does not fit what was applied before it.
var (
	errOrphan   = errors.New("a store hangs off a block that the worker does not hold")
	errNotATip  = errors.New("a removal does not start at the end of a held chain")
	errBranched = errors.New("a removal passes a fork that is still held")
	errMisfiled = errors.New("a key is known at another place in the tree")
)

// radix is the path-compressed tree itself, for one goroutine at a time. A first
// key already depends on its scope and block size, so each is a root of its own.
type radix struct {
	directory directory
	nodes     int
	holders   uint32 // ever made
}

func (r *radix) newHolder(column int, tier Tier) *holder {
	r.holders++
	return &holder{id: r.holders, column: int32(column), tier: tier}
}

// child returns the child of parent that starts with key. A nil parent has the roots.
func (r *radix) child(parent *node, key block.Key) *node {
	if n := r.directory.get(key); n != nil && n.parent == parent && n.keys[0] == key {
		return n
	}
	return nil
}

// lookup writes how many leading keys each visible holder has. Whoever holds part
// of a node holds all its ancestors, so deeper nodes simply overwrite.
func (r *radix) lookup(keys []block.Key, overlaps []Overlap) {
	var n *node
	for len(keys) > 0 {
		if n = r.child(n, keys[0]); n == nil {
			return
		}
		matched := int32(commonPrefix(n.keys, keys))
		for i := range n.holdings {
			held := &n.holdings[i]
			if h := held.holder; uint(h.column) < uint(len(overlaps)) {
				overlaps[h.column][h.tier] = n.depth + min(held.blocks, matched)
			}
		}
		if int(matched) < len(n.keys) {
			return
		}
		keys = keys[matched:]
	}
}

// anchor returns the node that has key at depth, and the key's offset in it.
func (r *radix) anchor(depth int, key block.Key) (*node, int) {
	if n := r.directory.get(key); n != nil {
		if offset := depth - int(n.depth); uint(offset) < uint(len(n.keys)) && n.keys[offset] == key {
			return n, offset
		}
	}
	return nil, 0
}

// find returns the node that has the last of keys, and the offset just past that key.
func (r *radix) find(depth int, keys []block.Key) (*node, int) {
	n, offset := r.anchor(depth, keys[0])
	for n != nil {
		matched := commonPrefix(n.keys[offset:], keys)
		if matched == len(keys) {
			return n, offset + matched
		}
		keys = keys[matched:]
		n, offset = r.child(n, keys[0]), 0
	}
	return nil, 0
}

// store makes h hold keys, the first of which is at depth, and returns the node of the last.
func (r *radix) store(h *holder, depth int, keys []block.Key) (*node, error) {
	n, offset := r.anchor(depth, keys[0])
	if depth > 0 {
		if n == nil {
			return nil, errOrphan
		}
		if held := n.holdingOf(h); held == nil || int(held.blocks) <= offset {
			return nil, errOrphan
		}
	} else if n == nil {
		return r.sprout(nil, h, keys)
	}
	for {
		matched := commonPrefix(n.keys[offset:], keys)
		end := offset + matched
		n.hold(h, end)
		if keys = keys[matched:]; len(keys) == 0 {
			return n, nil
		}
		if next := r.child(n, keys[0]); next != nil && end == len(n.keys) {
			n, offset = next, 0
			continue
		}
		if end < len(n.keys) {
			return r.sprout(r.split(n, end), h, keys)
		}
		if n.children > 0 {
			return r.sprout(n, h, keys)
		}
		n.keys = append(n.keys, keys...)
		r.directory.list(n, end, len(n.keys))
		n.hold(h, len(n.keys))
		return n, nil
	}
}

// sprout adds a leaf that h holds whole.
func (r *radix) sprout(parent *node, h *holder, keys []block.Key) (*node, error) {
	if r.directory.get(keys[0]) != nil {
		r.tidy(parent)
		return nil, errMisfiled
	}
	n := &node{parent: parent, keys: slices.Clone(keys)}
	if parent != nil {
		n.depth = parent.depth + int32(len(parent.keys))
		parent.children++
		parent.childKeys ^= keys[0]
	}
	r.nodes++
	r.directory.list(n, 0, len(keys))
	n.hold(h, len(keys))
	return n, nil
}

// split moves the first length keys of n into a new parent, and returns that.
func (r *radix) split(n *node, length int) *node {
	upper := &node{
		parent: n.parent, depth: n.depth, chains: n.chains, keys: slices.Clone(n.keys[:length]),
		children: 1, childKeys: n.keys[length], holdings: slices.Clone(n.holdings),
	}
	deeper := n.holdings[:0]
	for i := range upper.holdings {
		held := &upper.holdings[i]
		if int(held.blocks) <= length {
			held.holder.nodes[held.position] = upper
			continue
		}
		rest := *held
		rest.blocks -= int32(length)
		deeper = append(deeper, rest)
		held.blocks, held.branches, held.position = int32(length), 1, held.holder.enlist(upper)
	}
	clear(n.holdings[len(deeper):])
	n.parent, n.depth, n.holdings = upper, n.depth+int32(length), compact(deeper)
	n.keys = slices.Clone(n.keys[length:]) // a sub-slice would pin the whole array
	r.nodes++
	r.directory.list(upper, 0, length)
	r.directory.put(n.keys[0], n)
	return upper
}

// merge folds upper into its only child.
func (r *radix) merge(upper *node) {
	n := r.child(upper, upper.childKeys)
	if n == nil {
		return // only after two keys have collided
	}
	for i := range upper.holdings {
		held := &upper.holdings[i]
		if rest := n.holdingOf(held.holder); rest != nil {
			held.blocks, held.branches = held.blocks+rest.blocks, rest.branches
			held.holder.delist(rest.position)
		}
		held.holder.nodes[held.position] = n
	}
	if n.depth%AnchorStride != 0 {
		r.directory.delete(n.keys[0])
	}
	n.parent, n.depth, n.holdings = upper.parent, upper.depth, upper.holdings
	n.keys = slices.Concat(upper.keys, n.keys)
	r.nodes--
	r.directory.list(n, 0, len(upper.keys))
}

// remove cuts the chain that ends at the last of keys back to keep blocks.
func (r *radix) remove(h *holder, depth int, keys []block.Key, keep int) error {
	tip, end := r.find(depth, keys)
	if tip == nil {
		return errNotATip
	}
	if held := tip.holdingOf(h); held == nil || int(held.blocks) != end || keep >= depth+len(keys) {
		return errNotATip
	}
	if r.retreat(h, tip, keep) > keep {
		return errBranched
	}
	return nil
}

// retreat cuts h's chain from tip back to keep blocks, or to the nearest fork at
// which h holds another branch, and returns the length that is left.
func (r *radix) retreat(h *holder, tip *node, keep int) int {
	defer r.tidy(tip)
	for n := tip; n != nil; n = n.parent {
		held := n.holdingOf(h)
		if held.branches > 0 {
			return int(n.depth + held.blocks)
		}
		if left := keep - int(n.depth); left > 0 {
			h.blocks -= int(held.blocks) - left
			held.blocks = int32(left)
			break
		}
		n.letGo(h)
	}
	return keep
}

// tidy frees what nobody holds from n upwards, and closes the run again.
func (r *radix) tidy(n *node) {
	for ; n != nil && n.children == 0; n = n.parent {
		var longest int32
		for i := range n.holdings {
			longest = max(longest, n.holdings[i].blocks)
		}
		r.directory.unlist(n, int(longest))
		if longest > 0 {
			n.keys = compact(n.keys[:longest])
			return
		}
		r.nodes--
		if n.parent != nil {
			n.parent.children--
			n.parent.childKeys ^= n.keys[0]
		}
	}
	if n != nil && n.children == 1 {
		r.merge(n)
	}
}

// shed does one step of emptying h, and returns the cursor for the next.
func (r *radix) shed(h *holder, cursor int) int {
	if cursor <= 0 || cursor > len(h.nodes) {
		cursor = len(h.nodes)
	}
	cursor--
	if n := h.nodes[cursor]; n.holdingOf(h).branches == 0 {
		r.retreat(h, n, 0)
	}
	return cursor
}
