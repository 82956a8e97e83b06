package mirror

import (
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
)

// storeChain adds a copy of each of the event's blocks, which follow parent, and returns the node of the last.
// The blocks beyond the end of keys can match no prompt.
func storeChain(f *forest, event *engine.Event, parent entryID, keys []block.Key) entryID {
	hashes, one := event.Hashes, copies(0).after(event)
	f.handles.preload(hashes)
	p, growsUntil := f.nodes.at(parent), roomToGrow(f, parent, one)
	for i := 0; i < len(hashes); i++ {
		at, h, added := f.handles.claim(hashes[i])
		if added && at == p.end && at < growsUntil && i < len(keys) { // nearly every block
			*h = handle{key: keys[i], node: parent}
			p.end++
			continue
		}
		var id entryID
		switch keyed := i < len(keys); {
		case added && keyed && (parent == root || parent >= firstNode):
			id = f.addChild(at, parent, keys[i])
		case added && parent == unexplainedNode:
			id = f.addAlias(at, unexplainedNode)
		case added:
			id = f.addAlias(at, mediaNode)
		default:
			end := at + 1
			if keyed {
				end = matchForwards(f, at, hashes[i:len(keys)])
			}
			id, i = f.isolate(at, end), i+int(end-at)-1
			// Keys are chained, so the last speaks for all.
			if of := f.standsFor(id); keyed && of >= firstNode && f.lastKey(of) != keys[i] {
				// Offload tiers may describe a block less fully than the GPU did.
				f.ambiguous, keys = f.ambiguous || event.Medium == engine.GPU, nil
			}
		}
		f.setCopies(id, f.nodes.at(id).copies.after(event))
		parent = f.standsFor(id)
		p, growsUntil = f.nodes.at(parent), roomToGrow(f, parent, one)
	}
	return parent
}

// roomToGrow returns the handle before which a node may end once blocks with some copies have joined it, or 0 if none may.
func roomToGrow(f *forest, id entryID, c copies) entryID {
	if n := f.nodes.at(id); n.copies == c && n.child == root && n.published == 0 && n.flags&(isDirty|isAliased) == isDirty {
		return n.first + maxRun
	}
	return 0
}

// changeFirst applies an event to the first of hashes, and to those after it that are of the same node.
// It returns how many that was, which is 0 if the first is not known.
func changeFirst(f *forest, event *engine.Event, hashes []uint64) int {
	// Blocks leave a chain at a time, from either end, so the table is seldom needed.
	at := f.lastChanged
	switch {
	case f.handles.holds(at-1, hashes[0]):
		at--
	case f.handles.holds(at+1, hashes[0]):
		at++
	default:
		if at, _ = f.handles.find(hashes[0]); at == 0 {
			return 0
		}
	}
	first, end := matchBackwards(f, at, hashes), at+1
	if f.lastChanged = first; first == at {
		end = matchForwards(f, at, hashes)
		f.lastChanged = end - 1
	}
	if before := f.nodes.at(f.handles.at(at).node).copies; before.after(event) != before {
		f.setCopies(f.isolate(first, end), before.after(event))
	}
	return int(end - first)
}

// matchForwards follows hashes down the node of their first, whose handle is at, and returns where they end.
func matchForwards(f *forest, at entryID, hashes []uint64) (end entryID) {
	n := f.nodes.at(f.handles.at(at).node)
	for end = at + 1; end < n.end && int(end-at) < len(hashes) && f.handles.hashOf(end) == hashes[end-at]; {
		end++
	}
	return end
}

// matchBackwards follows them up the node, and returns the last handle that matches.
func matchBackwards(f *forest, at entryID, hashes []uint64) (first entryID) {
	top := f.nodes.at(f.handles.at(at).node).first
	first = at
	for _, hash := range hashes[1:min(len(hashes), int(at-top)+1)] {
		if f.handles.hashOf(first-1) != hash {
			break
		}
		first--
	}
	return first
}

// touchHashes is for blocks that have changed in another group.
func touchHashes(f *forest, hashes []uint64) {
	for len(hashes) > 0 {
		matched := 1
		if at, h := f.handles.find(hashes[0]); h != nil {
			matched = int(max(matchForwards(f, at, hashes)-at, at+1-matchBackwards(f, at, hashes)))
			if id := f.standsFor(h.node); id >= firstNode {
				f.touch(id)
			}
		}
		hashes = hashes[matched:]
	}
}

// clearDevice empties the GPU and keeps what was offloaded. Nothing counts as published any more.
func clearDevice(f *forest) {
	for _, h := range f.handles.all() {
		h.hitPoint = 0
	}
	for id, n := range f.nodes.all() {
		n.published = 0
		f.setCopies(id, n.copies&^gpuCopies)
	}
}
