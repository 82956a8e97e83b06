package mirror

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

// Append appends the mirror's state, for Restore. It holds hashes only, never
// tokens or salts. Call it straight after Flush.
func (m *Mirror) Append(data []byte) []byte {
	data = m.appendGroups(data)
	ambiguous := 0
	if m.ambiguous {
		ambiguous = 1
	}
	for _, n := range append([]int{ambiguous, m.blockSize, m.group, m.window, len(m.unfollowed)}, m.unfollowed...) {
		data = binary.AppendUvarint(data, uint64(n))
	}
	// Nodes are numbered anew, parents first.
	numbers, order := make([]nodeID, len(m.nodes)), []nodeID{root, mediaNode, unexplainedNode}
	for i := 0; i < len(order); i++ {
		numbers[order[i]] = nodeID(i)
		for child := m.nodes[order[i]].child; child != root; child = m.nodes[child].next {
			order = append(order, child)
		}
	}
	data = binary.AppendUvarint(data, uint64(len(order[firstNode:])))
	for _, id := range order[firstNode:] {
		n := &m.nodes[id]
		data = binary.AppendUvarint(data, uint64(numbers[n.parent]))
		data = binary.LittleEndian.AppendUint64(data, uint64(n.key))
		data = binary.LittleEndian.AppendUint64(data, n.hash)
	}
	for _, s := range m.handles.slots {
		if s.copies != 0 {
			data = binary.AppendUvarint(data, uint64(numbers[s.node]))
			data = binary.LittleEndian.AppendUint64(data, s.hash)
			data = binary.AppendUvarint(data, uint64(s.copies))
		}
	}
	return data
}

func (m *Mirror) appendGroups(data []byte) []byte {
	data = binary.AppendUvarint(data, uint64(len(m.groups)))
	for _, g := range m.groups {
		for _, n := range []int{g.id, g.lookback, g.blockSize, g.blocks.used} {
			data = binary.AppendUvarint(data, uint64(n))
		}
		for _, s := range g.blocks.slots {
			if s.node != 0 {
				data = binary.AppendUvarint(binary.LittleEndian.AppendUint64(data, s.hash), uint64(s.copies))
			}
		}
	}
	return data
}

func (m *Mirror) restoreGroups(r *cursor) bool {
	for range r.number(maxGroups) {
		g := m.claimGroup(r.number(math.MaxInt32))
		g.lookback, g.blockSize = r.number(math.MaxInt32), r.number(math.MaxInt32)
		for range r.number(min(m.config.MaxBlocks, len(r.data))) {
			s := g.blocks.claim(r.word())
			s.node, s.copies = mediaNode, copies(r.number(math.MaxUint32))
			if s.copies == 0 {
				return false
			}
			for medium := range engine.Medium(index.Tiers) {
				if s.copies.in(medium) {
					m.used |= 1 << medium
				}
			}
		}
	}
	return true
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
	if !m.restoreGroups(r) {
		return nil, errDamaged
	}
	m.ambiguous = r.number(1) == 1
	m.blockSize, m.group, m.window = r.number(engine.MaxBlockSize), r.number(math.MaxInt32), r.number(math.MaxInt32)
	for range r.number(maxGroups) {
		m.unfollowed = append(m.unfollowed, r.number(math.MaxInt32))
	}
	nodes := r.number(min(m.config.MaxBlocks, len(data)))
	keys := make(map[block.Key]struct{}, nodes)
	for range nodes {
		parent, key, hash := nodeID(r.number(len(m.nodes)-1)), block.Key(r.word()), r.word()
		_, repeated := keys[key]
		s := m.handles.claim(hash)
		if r.failed || repeated || s.node != 0 || parent == mediaNode || parent == unexplainedNode {
			return nil, errDamaged
		}
		keys[key] = struct{}{}
		s.node = m.childOf(parent, key, hash)
		m.touch(s.node)
	}
	for len(r.data) > 0 {
		id, hash, held := nodeID(r.number(len(m.nodes)-1)), r.word(), copies(r.number(math.MaxUint32))
		if !m.restoreHandle(id, hash, held) {
			return nil, errDamaged
		}
	}
	if r.failed {
		return nil, errDamaged
	}
	m.renewed = true
	return m, nil
}

func (m *Mirror) restoreHandle(id nodeID, hash uint64, held copies) bool {
	s := m.handles.claim(hash)
	if id == root || held == 0 || s.copies != 0 || s.node != 0 && s.node != id || m.handles.used > m.config.MaxBlocks {
		return false
	}
	s.node = id
	if id == unexplainedNode {
		m.unexplained++
	}
	for medium := range engine.Medium(index.Tiers) {
		if held.in(medium) {
			m.addCopy(s, medium, true)
			if !s.copies.in(medium) {
				return false
			}
		}
	}
	s.copies = held
	return true
}

// cursor reads numbers, and yields zeros once it has failed.
type cursor struct {
	data   []byte
	failed bool
}

func (c *cursor) number(limit int) int {
	n, size := binary.Uvarint(c.data)
	if size <= 0 || n > uint64(limit) {
		c.data, c.failed = nil, true
		return 0
	}
	c.data = c.data[size:]
	return int(n)
}

func (c *cursor) word() uint64 {
	if len(c.data) < 8 {
		c.data, c.failed = nil, true
		return 0
	}
	word := binary.LittleEndian.Uint64(c.data)
	c.data = c.data[8:]
	return word
}
