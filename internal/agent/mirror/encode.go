package mirror

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
)

// Append appends the mirror's state, for Restore. It holds hashes only, never
// tokens or salts. Call it straight after Flush.
func (m *Mirror) Append(data []byte) []byte {
	l, ambiguous := &m.layout, 0
	data = appendNumbers(data, len(l.groups))
	for _, g := range l.groups {
		data = appendNumbers(data, g.id, g.lookback, g.blockSize, g.blocks.used)
		for id, held := range g.blocks.all() {
			data = appendHandle(data, g.blocks.hashOf(id), *held)
		}
	}
	if m.forest.ambiguous {
		ambiguous = 1
	}
	data = appendNumbers(data, ambiguous, l.blockSize, l.group, l.window, len(l.unfollowed))
	return appendForest(appendNumbers(data, l.unfollowed...), m.forest)
}

// appendForest appends the blocks, numbered with parents first, and then the handles that have a copy.
func appendForest(data []byte, f *forest) []byte {
	const usualBytes = 2*3 + 3*8 + 1 // of a block and its handle
	// The number of each node's last block.
	numbers := make([]int32, len(f.nodes.pages)*pageEntries)
	numbers[mediaNode], numbers[unexplainedNode] = int32(mediaNode), int32(unexplainedNode)
	order, last := []entryID{root}, int32(firstNode)-1
	for i := 0; i < len(order); i++ {
		for child := f.nodes.at(order[i]).child; child != root; child = f.nodes.at(child).next {
			last += int32(f.nodes.at(child).end - f.nodes.at(child).first)
			order, numbers[child] = append(order, child), last
		}
	}
	data = appendNumbers(slices.Grow(data, usualBytes*f.handles.used), int(last)+1-int(firstNode))
	for _, id := range order[1:] {
		n := f.nodes.at(id)
		parent := int(numbers[n.parent])
		for at := n.first; at < n.end; at++ {
			data = appendNumbers(data, parent)
			data = binary.LittleEndian.AppendUint64(data, uint64(f.handles.at(at).key))
			data = binary.LittleEndian.AppendUint64(data, f.handles.hashOf(at))
			parent = int(numbers[id]) - int(n.end-1-at)
		}
	}
	for id, n := range f.nodes.all() {
		for at := n.first; at < n.end && n.copies != 0; at++ {
			data = appendHandle(appendNumbers(data, int(numbers[f.standsFor(id)])-int(n.end-1-at)), f.handles.hashOf(at), n.copies)
		}
	}
	return data
}

func appendNumbers(data []byte, numbers ...int) []byte {
	for _, n := range numbers {
		data = binary.AppendUvarint(data, uint64(n))
	}
	return data
}

func appendHandle(data []byte, hash uint64, held copies) []byte {
	return binary.AppendUvarint(binary.LittleEndian.AppendUint64(data, hash), uint64(held))
}

// FromFormat1 migrates the state that the first release appended. It kept no blocks by hash alone,
// so the window groups that it lists stay unfollowed for as long as the engine runs.
func FromFormat1(data []byte) []byte { return append([]byte{0}, data...) }

// ToFormat1 undoes FromFormat1. It reports false, and returns data, if that has blocks which are known by hash alone.
func ToFormat1(data []byte) ([]byte, bool) { return bytes.CutPrefix(data, []byte{0}) }

var errDamaged = errors.New("the mirror's blocks do not fit together")

// Restore returns the mirror that Append described. Its first Flush starts anew.
func Restore(config Config, data []byte) (*Mirror, error) {
	m, r := New(config), &cursor{data: data}
	l, f, limit := &m.layout, m.forest, m.config.MaxBlocks
	for range r.number(maxGroups) {
		f.used |= restoreGroup(r, l.claimGroup(r.number(math.MaxInt32)), limit)
	}
	f.ambiguous = r.number(1) == 1
	l.blockSize, l.group, l.window = r.number(engine.MaxBlockSize), r.number(math.MaxInt32), r.number(math.MaxInt32)
	for range r.number(maxGroups) {
		l.unfollowed = append(l.unfollowed, r.number(math.MaxInt32))
	}
	if !restoreForest(r, f, limit) || r.failed {
		return nil, errDamaged
	}
	m.renewed = true
	return m, nil
}

// restoreGroup returns the media that the group uses.
func restoreGroup(r *cursor, g *hashGroup, maxBlocks int) (media tierSet) {
	g.lookback, g.blockSize = r.number(math.MaxInt32), r.number(math.MaxInt32)
	for range r.number(min(maxBlocks, len(r.data))) {
		hash, held := r.word(), copies(r.number(math.MaxUint32))
		_, entry, added := g.blocks.claim(hash)
		if held == 0 || !added || g.blocks.used > maxBlocks {
			r.fail()
			break
		}
		*entry, media = held, media|held.media()
	}
	return media
}

// restoreForest makes a node of each block.
func restoreForest(r *cursor, f *forest, maxBlocks int) bool {
	count := r.number(min(maxBlocks, len(r.data)))
	numbered, keys := []entryID{root, mediaNode, unexplainedNode}, make(map[block.Key]bool, count)
	for range count {
		parent, key, hash := numbered[r.number(len(numbered)-1)], block.Key(r.word()), r.word()
		at, _, added := f.handles.claim(hash)
		if r.failed || keys[key] || !added || parent == mediaNode || parent == unexplainedNode {
			return false
		}
		id := f.addChild(at, parent, key)
		f.touch(id)
		numbered, keys[key] = append(numbered, id), true
	}
	for len(r.data) > 0 {
		of, hash, held := numbered[r.number(len(numbered)-1)], r.word(), copies(r.number(math.MaxUint32))
		at, h, added := f.handles.claim(hash)
		if added {
			f.addAlias(at, of)
		}
		if of == root || held == 0 || f.nodes.at(h.node).copies != 0 || f.standsFor(h.node) != of || f.handles.used > maxBlocks {
			return false
		}
		f.setCopies(h.node, held)
	}
	return true
}

// cursor reads numbers, and yields zeros once it has failed.
type cursor struct {
	data   []byte
	failed bool
}

func (c *cursor) fail() { c.data, c.failed = nil, true }

func (c *cursor) number(limit int) int {
	n, size := binary.Uvarint(c.data)
	if size <= 0 || n > uint64(limit) {
		c.fail()
		return 0
	}
	c.data = c.data[size:]
	return int(n)
}

func (c *cursor) word() uint64 {
	if len(c.data) < 8 {
		c.fail()
		return 0
	}
	word := binary.LittleEndian.Uint64(c.data)
	c.data = c.data[8:]
	return word
}
