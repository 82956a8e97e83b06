// Package mirror keeps a copy of one rank's KV cache, and turns the engine's
// events into the changes that routers index.
//
// Engines speak of single blocks: copies come and go, a parent may leave before
// its children and return, and blocks move between media. Routers want only how
// far each chain is held without a break. Apply does the counting, and Flush says
// how those lengths have moved since the last Flush.
//
// A hybrid model has several cache groups. The mirror follows the chains of the one with full
// attention, and from the window groups it works out at which blocks a hit can end.
//
// A Mirror is for one goroutine at a time. It does no I/O and reads no clock.
package mirror

import (
	"cmp"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

const (
	// DefaultMaxBlocks is far above a real cache with its offload tiers, even at one token per block.
	DefaultMaxBlocks = 1 << 24
	// maxUnplaced bounds the offloaded blocks that wait for their tokens. Some stores never announce a removal.
	maxUnplaced = 1 << 20
)

// Config describes the rank to mirror.
type Config struct {
	Model string // the canonical name, which seeds every key
	// BlockSize is the size that the engine itself states, or 0. It serves only to
	// tell a lone fragment of a block from a small block.
	BlockSize int
	MaxBlocks int // 0 means DefaultMaxBlocks, which is also the most
}

// Outcome is what became of an event.
type Outcome uint8

// The outcomes.
const (
	Applied  Outcome = iota
	Skipped          // it is about something that the mirror does not follow
	Noted            // its blocks are kept by their hashes, which tells nothing of the chains that are followed
	Orphaned         // its blocks match no prompt, because their scope or their past is unknown
	// Incomplete is like Orphaned, and proves that the engine holds blocks that the mirror lacks.
	Incomplete
	// Overflowed means that the mirror reached MaxBlocks, and emptied itself.
	Overflowed
)

// Mirror is one rank's cache. It hands each event to the part that keeps its group.
type Mirror struct {
	config    Config
	baseScope block.Scope

	layout    layout
	forest    *forest
	publisher publisher
	unflushed int
	renewed   bool // what was flushed before no longer counts

	keys []block.Key // scratch space
}

// New returns an empty mirror.
func New(config Config) *Mirror {
	config.MaxBlocks = min(cmp.Or(config.MaxBlocks, DefaultMaxBlocks), DefaultMaxBlocks)
	f := newForest()
	return &Mirror{config: config, baseScope: block.NewScope(config.Model, "", ""), forest: f, publisher: newPublisher(f)}
}

// BlockSize is the size that the keys use, or 0 before the first store.
func (m *Mirror) BlockSize() int { return m.layout.blockSize }

// Handles counts the engine's hashes that the mirror remembers.
func (m *Mirror) Handles() int { return m.forest.handles.used }

// Unexplained reports whether the engine holds blocks whose scope is unknown.
func (m *Mirror) Unexplained() bool { return m.forest.unexplained > 0 }

// Ambiguous reports whether the engine has used one hash for different blocks,
// so that its removals cannot be told apart.
func (m *Mirror) Ambiguous() bool { return m.forest.ambiguous }

// UpperBound reports whether hits also depend on blocks that the mirror cannot follow.
func (m *Mirror) UpperBound() bool {
	l := &m.layout
	return len(l.unfollowed) > 0 || slices.ContainsFunc(l.groups, func(g *hashGroup) bool { return g.isWindow() && g.blockSize < l.blockSize })
}

// Windowed reports whether hits also depend on a window group.
func (m *Mirror) Windowed() bool { return slices.ContainsFunc(m.layout.groups, (*hashGroup).isWindow) }

// Unflushed counts the blocks that events have named since the last Flush.
func (m *Mirror) Unflushed() int { return m.unflushed }

// Flush returns the changes since the last Flush, which the caller then owns. If
// renewed, all earlier changes are void and these start from an empty cache.
func (m *Mirror) Flush() (changes []index.Change, renewed bool) {
	changes = m.publisher.flush(&m.layout)
	m.forest.settle()
	renewed, m.renewed, m.unflushed = m.renewed, false, 0
	return changes, renewed
}

// Snapshot returns stores that add up to all that has been flushed. Call it straight after Flush.
func (m *Mirror) Snapshot() []index.Change { return m.publisher.snapshot() }

// Reset forgets every block. The next Flush starts anew.
func (m *Mirror) Reset() {
	m.renew(newForest())
	for _, g := range m.layout.groups {
		g.clear()
	}
}

// renew has the next Flush publish all of a forest, in place of what was published before.
func (m *Mirror) renew(f *forest) { m.forest, m.publisher, m.renewed = f, newPublisher(f), true }

// Apply takes in one valid event.
func (m *Mirror) Apply(event *engine.Event) Outcome {
	m.unflushed += len(event.Hashes)
	switch {
	case event.Kind == engine.Stored:
		return m.store(event)
	case event.Kind == engine.ClearedAll || event.Kind == engine.Cleared && m.forest.used == deviceOnly:
		m.Reset()
		return Applied
	case event.Kind == engine.Cleared:
		clearDevice(m.forest)
		m.renew(m.forest)
		for _, g := range m.layout.groups {
			g.clearDevice()
		}
		return Applied
	}
	if g := m.layout.findGroup(event.Group); g != nil {
		m.changeByHash(g, event)
		if !m.layout.isFollowed(event.Group) {
			return Noted
		}
	}
	if event.Group != m.layout.group {
		return Skipped
	}
	for hashes := event.Hashes; len(hashes) > 0; {
		// An unknown block is from before the mirror began, or a fragment that it left out.
		hashes = hashes[max(1, changeFirst(m.forest, event, hashes)):]
	}
	return Applied
}

func (m *Mirror) changeByHash(g *hashGroup, event *engine.Event) {
	g.blocks.preload(event.Hashes)
	for _, hash := range event.Hashes {
		g.change(hash, event)
	}
	if g.isWindow() {
		touchHashes(m.forest, event.Hashes)
	}
}

func (m *Mirror) store(event *engine.Event) Outcome {
	l, onGPU := &m.layout, event.Medium == engine.GPU
	if l.learnWindow(event) {
		m.publisher.hitPoints.known = false
	}
	switch g := l.findGroup(event.Group); {
	case g != nil && g.isWindow():
		return m.storeInWindow(g, event)
	case !onGPU && l.blockSize == 0 && len(l.unfollowed) == 0: // it is not known yet which group is which
		for _, hash := range event.Hashes {
			m.storeUnplaced(hash, event)
		}
		return Noted
	case event.Sparse:
		return m.giveUp(event.Group)
	case onGPU && len(event.Tokens) > 0:
		followed, replaced := l.follow(event, m.config.BlockSize)
		if !followed {
			return Skipped
		}
		if replaced {
			m.renew(newForest()) // nothing is lost: this is the first event of its kind
		}
	case !l.isFollowed(event.Group):
		return Skipped
	}
	if m.Handles()+len(event.Hashes) > m.config.MaxBlocks {
		m.Reset()
		return Overflowed
	}
	parent, placed := m.parentOf(event)
	if placed && len(event.Tokens) > 0 && event.BlockSize == l.blockSize && (onGPU || parent != unexplainedNode) {
		return m.storeKeyed(event, parent)
	}
	return m.storeKnown(event)
}

func (m *Mirror) storeInWindow(g *hashGroup, event *engine.Event) Outcome {
	if g.blocks.used+len(event.Hashes) > m.config.MaxBlocks {
		m.Reset()
		return Overflowed
	}
	m.changeByHash(g, event)
	m.forest.used |= 1 << event.Medium
	return Noted
}

// storeUnplaced keeps an offloaded block until its tokens are known. Forgetting such blocks can only undercount.
func (m *Mirror) storeUnplaced(hash uint64, event *engine.Event) {
	g := m.layout.claimGroup(event.Group)
	if g == nil {
		return
	}
	if g.blocks.used >= min(maxUnplaced, m.config.MaxBlocks) {
		g.clear()
	}
	g.change(hash, event)
	m.forest.used |= 1 << event.Medium
}

// giveUp stops following a group that keeps only parts of chains, by a rule that is not known.
func (m *Mirror) giveUp(group int) Outcome {
	m.layout.leaveUnfollowed(group)
	if !m.layout.isFollowed(group) {
		return Skipped
	}
	m.layout.blockSize = 0
	m.Reset()
	return Incomplete
}

func (m *Mirror) parentOf(event *engine.Event) (parent entryID, known bool) {
	switch {
	case event.HasParent:
		parent = m.forest.endingAt(event.Parent)
		return parent, parent != root
	case event.Origin == engine.Unknown:
		return unexplainedNode, true
	}
	return root, true
}

// storeKnown adds copies of blocks that cannot be keyed from this event, but may have been before.
func (m *Mirror) storeKnown(event *engine.Event) Outcome {
	outcome := Applied
	for hashes := event.Hashes; len(hashes) > 0; {
		known := changeFirst(m.forest, event, hashes)
		switch {
		case known > 0:
		case event.Medium == engine.GPU:
			outcome = Incomplete
		default:
			m.storeUnplaced(hashes[0], event)
			outcome = Noted
		}
		hashes = hashes[max(1, known):]
	}
	return outcome
}

// storeKeyed keys the event's blocks, which follow parent.
func (m *Mirror) storeKeyed(event *engine.Event, parent entryID) Outcome {
	m.keys = m.keys[:0]
	if text := event.Tokens[:(len(event.Hashes)-event.Media)*event.BlockSize]; parent == root {
		m.keys = m.seedOf(event).AppendChildrenWithMedia(m.keys, text, event.BlockSize, event.Items)
	} else if parent >= firstNode {
		m.keys = m.forest.lastKey(parent).AppendChildrenWithMedia(m.keys, text, event.BlockSize, event.Items)
	}
	last := storeChain(m.forest, event, parent, m.keys)
	if unplaced := m.layout.findGroup(event.Group); unplaced != nil && unplaced.blocks.used > 0 {
		m.place(event.Hashes, unplaced)
	}
	if last == unexplainedNode {
		return Orphaned
	}
	return Applied
}

// place gives new handles the offloaded copies that were announced before them.
func (m *Mirror) place(hashes []uint64, unplaced *hashGroup) {
	for _, hash := range hashes {
		if early := unplaced.take(hash); early != 0 {
			at, _ := m.forest.handles.find(hash)
			id := m.forest.isolate(at, at+1)
			m.forest.setCopies(id, m.forest.nodes.at(id).copies|early&^gpuCopies)
		}
	}
}

func (m *Mirror) seedOf(event *engine.Event) block.Key {
	switch {
	case event.Origin == engine.Seeded:
		return event.Seed
	case event.Adapter == "" && event.Salt == "":
		return m.baseScope.Seed()
	}
	return block.NewScope(m.config.Model, event.Adapter, event.Salt).Seed()
}
