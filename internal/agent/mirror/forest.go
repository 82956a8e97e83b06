package mirror

import (
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
)

const (
	// root is the parent of every first block. As a link, it means none.
	root entryID = iota
	// Blocks that can match no prompt share a node, so that their children are not taken for orphans.
	mediaNode
	unexplainedNode
	firstNode
)

// maxRun bounds the work of splitting a node, and of reviewing its hit points.
const maxRun = 64

// A handle is one of the engine's hashes.
type handle struct {
	key      block.Key
	node     entryID
	hitPoint tierSet // the tiers in which it is published as one
}

// A node is a run of a chain's blocks that have fared alike, and whose handles lie side by side. Its children hang
// off its last block. Whatever happens to a part of it splits it first. It lives while the engine holds it or
// anything below it.
//
// A block keeps its first handle. Any other is an alias: a node of one block that has only its copies and, as parent,
// the node that it stands for, which has one block too. Several handles share a key when the engine hashes more than
// the tokens, such as the token that follows.
type node struct {
	first, end    entryID // of its handles
	parent, child entryID
	next          entryID // its sibling
	depth         int32   // of its first block
	copies        copies  // of each of its handles

	held      tierSet // the tiers in which its blocks count, by any of their handles
	published tierSet
	flags     uint8
}

const (
	isAlias    = 1 << iota
	isAliased  // listed in forest.aliases
	isDirty    // listed in forest.dirty
	isFork     // listed in forest.forks
	isFree     // pruned by this flush
	isReviewed // this flush has settled its hit points
)

func (n *node) endDepth() int32 { return n.depth + int32(n.end-n.first) }

func (n *node) gained(tier index.Tier) bool { return (n.held &^ n.published).has(tier) }

func (n *node) lost(tier index.Tier) bool { return (n.published &^ n.held).has(tier) }

// A forest is the chains of blocks that one cache group holds.
type forest struct {
	handles table[handle]
	nodes   arena[node] // each with its first key as its hash
	// forks finds a child by its first key. A parent's first child need not be in it, so plain chains never touch it.
	forks map[block.Key]fork
	// aliases counts, by medium, the aliases of a node that have a copy.
	aliases map[entryID][index.Tiers]int32

	dirty       []entryID // nodes whose media have changed since the last flush
	lastChanged entryID   // a handle, beside which the next event may go on
	used        tierSet   // the media that the engine has stored to
	unexplained int       // aliases of unexplainedNode
	ambiguous   bool      // one hash has stood for two keys
}

type fork struct{ id, previous entryID }

func newForest() *forest {
	f := &forest{forks: map[block.Key]fork{}, aliases: map[entryID][index.Tiers]int32{}, used: deviceOnly}
	f.nodes.addPage()
	*f.nodes.at(root) = node{held: allTiers, published: allTiers}
	return f
}

func (f *forest) firstKey(id entryID) block.Key { return block.Key(f.nodes.hashOf(id)) }

func (f *forest) lastKey(id entryID) block.Key { return f.handles.at(f.nodes.at(id).end - 1).key }

// standsFor returns the node of an alias, and any other node itself.
func (f *forest) standsFor(id entryID) entryID {
	if n := f.nodes.at(id); n.flags&isAlias != 0 {
		return n.parent
	}
	return id
}

// endingAt returns a node whose last block is the one that a hash stands for, or root if the hash is not known.
func (f *forest) endingAt(hash uint64) entryID {
	at, h := f.handles.find(hash)
	if h == nil {
		return root
	}
	f.split(h.node, at+1)
	return f.standsFor(h.node)
}

// isolate returns a node of just some handles, which are of one node now.
func (f *forest) isolate(first, end entryID) entryID {
	h := f.handles.at(first)
	f.split(h.node, end)
	f.split(h.node, first)
	return h.node
}

// split moves a node's handles from a position on into a new child, unless that is none or all of them.
func (f *forest) split(id, at entryID) {
	upper := f.nodes.at(id)
	if at == upper.first || at == upper.end {
		return
	}
	lowerID, lower := f.nodes.allocate(uint64(f.handles.at(at).key))
	*lower = *upper
	upper.end, upper.child = at, lowerID
	lower.first, lower.parent, lower.next, lower.depth, lower.flags = at, id, root, upper.endDepth(), 0
	for ; at < lower.end; at++ {
		f.handles.at(at).node = lowerID
	}
	for child := lower.child; child != root; child = f.nodes.at(child).next {
		f.nodes.at(child).parent = lowerID
	}
	if upper.flags&isDirty != 0 {
		f.touch(lowerID)
	}
}

// addChild gives a new handle the block of key below parent. It returns a node, or an alias if there is such a block.
func (f *forest) addChild(at, parent entryID, key block.Key) entryID {
	p := f.nodes.at(parent)
	twin := p.child
	if twin != root && f.firstKey(twin) != key {
		twin = f.forks[key].id
	}
	if twin != root {
		f.split(twin, f.nodes.at(twin).first+1)
		return f.addAlias(at, twin)
	}
	id, n := f.nodes.allocate(uint64(key))
	*n, *f.handles.at(at) = node{first: at, end: at + 1, parent: parent, depth: p.endDepth()}, handle{key: key, node: id}
	if p.child == root {
		p.child = id
		return id
	}
	eldest := f.nodes.at(p.child)
	n.next, n.flags = eldest.next, isFork
	eldest.next, f.forks[key] = id, fork{id, p.child}
	f.setPrevious(n.next, id)
	return id
}

func (f *forest) setPrevious(id, previous entryID) {
	if id != root {
		f.forks[f.firstKey(id)] = fork{id, previous}
	}
}

// addAlias is for a new handle, to which the caller must give a copy.
func (f *forest) addAlias(at, of entryID) entryID {
	id, n := f.nodes.allocate(0)
	*n, *f.handles.at(at) = node{first: at, end: at + 1, parent: of, flags: isAlias}, handle{node: id}
	if of == unexplainedNode {
		f.unexplained++
	}
	return id
}

func (f *forest) setCopies(id entryID, c copies) {
	n := f.nodes.at(id)
	before, after := n.copies.media(), c.media()
	n.copies = c
	switch {
	case before == after:
	case n.flags&isAlias == 0:
		f.mediaChanged(id)
	default:
		if n.parent >= firstNode {
			f.recountAliases(n.parent, before, after)
		}
		if after == 0 {
			f.free(id)
		}
	}
}

// recountAliases follows one of a node's aliases from one set of media to another.
func (f *forest) recountAliases(id entryID, before, after tierSet) {
	n, counts := f.nodes.at(id), f.aliases[id]
	for medium := range counts {
		counts[medium] += int32(after>>medium&1) - int32(before>>medium&1)
	}
	if counts == ([index.Tiers]int32{}) {
		n.flags &^= isAliased
		delete(f.aliases, id)
	} else {
		n.flags |= isAliased
		f.aliases[id] = counts
	}
	f.mediaChanged(id)
}

func (f *forest) mediaChanged(id entryID) {
	n := f.nodes.at(id)
	media := n.copies.media()
	if n.flags&isAliased != 0 {
		for medium, count := range f.aliases[id] {
			media |= tierSet(min(count, 1)) << medium
		}
	}
	n.held = media.andSlower()
	f.used |= media
	f.touch(id)
}

func (f *forest) touch(id entryID) {
	if n := f.nodes.at(id); n.flags&isDirty == 0 {
		n.flags |= isDirty
		f.dirty = append(f.dirty, id)
	}
}

// settle ends a flush.
func (f *forest) settle() {
	for _, id := range f.dirty {
		n := f.nodes.at(id)
		if n.flags &^= isDirty | isReviewed; n.flags&isFree == 0 {
			f.prune(id)
		}
	}
	f.dirty = f.dirty[:0]
}

// prune frees a node that nothing needs, and then its ancestors likewise.
func (f *forest) prune(id entryID) {
	for n := f.nodes.at(id); n.child == root && n.held == 0; id, n = n.parent, f.nodes.at(n.parent) {
		var previous entryID
		if n.flags&isFork != 0 {
			previous = f.forks[f.firstKey(id)].previous
			delete(f.forks, f.firstKey(id))
		}
		if previous == root {
			f.nodes.at(n.parent).child = n.next
		} else {
			f.nodes.at(previous).next = n.next
		}
		f.setPrevious(n.next, previous)
		f.free(id)
	}
}

func (f *forest) free(id entryID) {
	n := f.nodes.at(id)
	for at := n.first; at < n.end; at++ {
		f.handles.delete(at)
	}
	if n.parent == unexplainedNode {
		f.unexplained--
	}
	n.flags = isFree
	f.nodes.release(id)
}
