package mirror

import (
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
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

// A node is one key, with the first handle that the engine gave it. It lives while the engine holds it or anything
// below it.
//
// Any other handle is an alias, which has only its copies and, as parent, the node that it stands for. Several handles
// share a key when the engine hashes more than the tokens, such as the token that follows.
type node struct {
	key           block.Key
	parent, child entryID
	next          entryID // its sibling
	depth         int32
	copies        copies

	held      tierSet // the tiers in which the block counts, by any of its handles
	published tierSet
	hitPoint  tierSet // the tiers in which it is published as one
	flags     uint8
}

const (
	isAlias    = 1 << iota
	isAliased  // listed in forest.aliases
	isDirty    // listed in forest.dirty
	isFork     // listed in forest.forks
	isFree     // pruned by this flush
	isReviewed // this flush has settled whether it is a hit point
)

// standsFor returns the node of the handle whose position is id.
func (n *node) standsFor(id entryID) entryID {
	if n.flags&isAlias != 0 {
		return n.parent
	}
	return id
}

func (n *node) gained(tier index.Tier) bool { return (n.held &^ n.published).has(tier) }

func (n *node) lost(tier index.Tier) bool { return (n.published &^ n.held).has(tier) }

// A forest is the chains of blocks that one cache group holds.
type forest struct {
	nodes table[node]
	// forks finds a child by its key. A parent's first child need not be in it, so plain chains never touch it.
	forks map[block.Key]fork
	// aliases counts, by medium, the aliases of a node that have a copy.
	aliases map[entryID][index.Tiers]int32

	// dirty lists the nodes whose media have changed since the last flush. Of a new chain it has only the first,
	// and unlisted counts the others, unless listsAll.
	dirty    []entryID
	unlisted int
	listsAll bool

	lastChanged entryID // where the next event may go on
	used        tierSet // the media that the engine has stored to
	unexplained int     // aliases of unexplainedNode
	ambiguous   bool    // one hash has stood for two keys
}

type fork struct{ id, previous entryID }

func newForest() *forest {
	f := &forest{forks: map[block.Key]fork{}, aliases: map[entryID][index.Tiers]int32{}, used: deviceOnly}
	f.nodes.addPage()
	*f.nodes.at(root) = node{depth: -1, held: allTiers, published: allTiers}
	return f
}

// nodeOf returns the node that a hash stands for, or root if the hash is not known.
func (f *forest) nodeOf(hash uint64) entryID {
	if id, n := f.nodes.find(hash); n != nil {
		return n.standsFor(id)
	}
	return root
}

// storeChain adds a copy of each of the event's blocks, which follow parent, and returns the node of the last.
// The blocks beyond the end of keys can match no prompt.
func (f *forest) storeChain(event *engine.Event, parent entryID, keys []block.Key) entryID {
	f.nodes.preload(event.Hashes)
	one := copies(0).after(event)
	held := one.media().andSlower()
	var fresh *node // the parent, if this event made it
	for i, hash := range event.Hashes {
		id, n, added := f.nodes.claim(hash)
		keyed := i < len(keys) && (parent == root || parent >= firstNode)
		if added && keyed && fresh != nil {
			// Nearly every block comes this way. It need not be dirty, since it is published with its parent.
			*n = node{}
			n.key, n.parent, n.depth, n.copies, n.held = keys[i], parent, fresh.depth+1, one, held
			fresh.child, parent, fresh = id, id, n
			f.unlisted++
			continue
		}
		switch fresh = nil; {
		case added && keyed:
			if f.makeChild(id, n, parent, keys[i]); n.flags&isAlias == 0 && !f.listsAll {
				fresh = n
			}
		case added && parent == unexplainedNode:
			f.makeAlias(n, unexplainedNode)
		case added:
			f.makeAlias(n, mediaNode)
		case keyed && n.standsFor(id) >= firstNode && f.nodes.at(n.standsFor(id)).key != keys[i]:
			// Offload tiers may describe a block less fully than the GPU did.
			f.ambiguous, keys = f.ambiguous || event.Medium == engine.GPU, nil
		}
		parent = n.standsFor(id)
		f.setCopies(id, n, n.copies.after(event))
	}
	return parent
}

// makeChild makes a new handle the node of key below parent, or an alias if there is such a node.
func (f *forest) makeChild(id entryID, n *node, parent entryID, key block.Key) {
	p := f.nodes.at(parent)
	*n = node{key: key, parent: parent, depth: p.depth + 1}
	if p.child == root {
		p.child = id
		return
	}
	eldest := f.nodes.at(p.child)
	if eldest.key == key {
		f.makeAlias(n, p.child)
		return
	}
	if twin, ok := f.forks[key]; ok {
		f.makeAlias(n, twin.id)
		return
	}
	n.next, n.flags = eldest.next, isFork
	eldest.next, f.forks[key] = id, fork{id, p.child}
	f.setPrevious(n.next, id)
}

func (f *forest) setPrevious(id, previous entryID) {
	if id != root {
		f.forks[f.nodes.at(id).key] = fork{id, previous}
	}
}

// makeAlias is for a new handle, to which the caller must give a copy.
func (f *forest) makeAlias(n *node, of entryID) {
	*n = node{parent: of, flags: isAlias}
	if of == unexplainedNode {
		f.unexplained++
	}
}

// change applies an event to those of its blocks that are known. The others are from before the mirror began,
// or fragments that it left out.
func (f *forest) change(event *engine.Event) {
	id := f.lastChanged
	for _, hash := range event.Hashes {
		// Blocks leave a chain at a time, from either end, so the table is seldom needed.
		switch {
		case f.nodes.holds(id-1, hash):
			id--
		case f.nodes.holds(id+1, hash):
			id++
		default:
			if id, _ = f.nodes.find(hash); id == root {
				continue
			}
		}
		n := f.nodes.at(id)
		f.setCopies(id, n, n.copies.after(event))
	}
	f.lastChanged = id
}

// clearDevice empties the GPU and keeps what was offloaded. Nothing counts as published any more.
func (f *forest) clearDevice() {
	for id, n := range f.nodes.all() {
		n.published, n.hitPoint = 0, 0
		f.setCopies(id, n, n.copies&^gpuCopies)
	}
}

func (f *forest) setCopies(id entryID, n *node, c copies) {
	before, after := n.copies.media(), c.media()
	n.copies = c
	switch {
	case before == after:
	case n.flags&isAlias != 0:
		f.recountAlias(id, n.parent, before, after)
	default:
		f.mediaChanged(id, n)
	}
}

// recountAlias follows an alias from one set of media to another, and deletes it with its last copy.
func (f *forest) recountAlias(alias, of entryID, before, after tierSet) {
	if after == 0 {
		f.nodes.delete(alias)
		if of == unexplainedNode {
			f.unexplained--
		}
	}
	if of < firstNode {
		return
	}
	n, counts := f.nodes.at(of), f.aliases[of]
	for medium := range counts {
		counts[medium] += int32(after>>medium&1) - int32(before>>medium&1)
	}
	f.aliases[of] = counts
	if n.flags |= isAliased; counts == ([index.Tiers]int32{}) {
		n.flags &^= isAliased
		delete(f.aliases, of)
	}
	f.mediaChanged(of, n)
}

func (f *forest) mediaChanged(id entryID, n *node) {
	media := n.copies.media()
	if n.flags&isAliased != 0 {
		for medium, count := range f.aliases[id] {
			media |= tierSet(min(count, 1)) << medium
		}
	}
	n.held = media.andSlower()
	f.used |= media
	f.touch(id, n)
}

func (f *forest) touch(id entryID, n *node) {
	if n.flags&isDirty == 0 {
		n.flags |= isDirty
		f.dirty = append(f.dirty, id)
	}
}

// touchHashes is for blocks that have changed in another group.
func (f *forest) touchHashes(hashes []uint64) {
	for _, hash := range hashes {
		if id := f.nodeOf(hash); id >= firstNode {
			f.touch(id, f.nodes.at(id))
		}
	}
}

// settle ends a flush.
func (f *forest) settle() {
	for _, id := range f.dirty {
		n := f.nodes.at(id)
		if n.flags &^= isDirty | isReviewed; n.flags&isFree == 0 {
			f.prune(id, n)
		}
	}
	f.dirty, f.unlisted = f.dirty[:0], 0
}

// prune frees a node that nothing needs, and then its ancestors likewise.
func (f *forest) prune(id entryID, n *node) {
	for n.child == root && n.held == 0 {
		parent := f.nodes.at(n.parent)
		var previous entryID
		if n.flags&isFork != 0 {
			previous = f.forks[n.key].previous
			delete(f.forks, n.key)
		}
		if previous == root {
			parent.child = n.next
		} else {
			f.nodes.at(previous).next = n.next
		}
		f.setPrevious(n.next, previous)
		n.flags = isFree
		f.nodes.delete(id)
		id, n = n.parent, parent
	}
}
