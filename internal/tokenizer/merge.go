package tokenizer

import (
	"math/bits"
	"slices"
)

// mergeWindow is how many symbols of a very long word are merged at a time.
const mergeWindow = 1024

// merger applies a model's merges: always the pair of lowest rank, and of those the leftmost.
// It holds only scratch space.
type merger struct {
	lanes      lanes
	symbols    []uint32
	nodes      []mergeNode
	heap       []uint64 // rank, then offset
	lastWindow []uint32 // the symbols that nodes was made from, if they were a window
	junction   *merger
}

// mergeNode is a token in a linked list, stored at the offset of its first symbol.
type mergeNode struct {
	id, rank       uint32 // rank is that of merging with the next token
	previous, next int32
}

// merge appends the tokens of word. If that is one token, it also returns the rank of the merge that
// made it, or noRank if none did. No other word may be waiting in a lane.
func (g *merger) merge(m *model, dst []uint32, word []byte) (ids []uint32, lastRank uint32) {
	if !g.addLane(m, word) {
		lastRank = g.mergeByHeap(m, g.symbols)
		for i := 0; i < len(g.nodes); i = int(g.nodes[i].next) {
			dst = append(dst, g.nodes[i].id)
		}
		return dst, lastRank
	}
	g.lanes.lastRank = noRank
	g.lanes.run(m)
	g.lanes.count = 0
	return g.lanes.appendTokens(dst, 0), g.lanes.lastRank
}

// addLane puts word in a lane. If it is too long for one, it is left in g.symbols.
func (g *merger) addLane(m *model, word []byte) bool {
	if g.lanes.addASCII(m, word) {
		return true
	}
	if g.symbols = m.appendSymbols(g.symbols[:0], word); len(g.symbols) > maxLaneSymbols {
		return false
	}
	g.lanes.add(g.symbols)
	return true
}

// mergeInWindows merges g.symbols in time proportional to their number, unless the vocabulary lets
// a symbol change tokens hundreds of symbols before it; then the window grows until it does not.
func (g *merger) mergeInWindows(m *model, dst []uint32) []uint32 {
	for window := mergeWindow; ; window *= 4 {
		if out, ok := g.tryWindows(m, dst, window); ok {
			return out
		}
	}
}

// tryWindows keeps the tokens of the first three quarters of each window and starts the next one
// after them. Two lists of tokens join into the tokens of their joined text exactly when the two
// tokens that meet, merged afresh on their own, stay apart. It fails if they do not.
func (g *merger) tryWindows(m *model, dst []uint32, window int) (out []uint32, ok bool) {
	if g.junction == nil {
		g.junction = new(merger)
	}
	g.lastWindow = nil
	for start, lastToken := 0, 0; start < len(g.symbols); {
		symbols := g.symbols[start:min(start+window, len(g.symbols))]
		if !slices.Equal(symbols, g.lastWindow) { // a run of one character repeats its window
			g.mergeByHeap(m, symbols)
			g.lastWindow = symbols
		}
		if start > 0 {
			g.junction.mergeByHeap(m, g.symbols[lastToken:start+int(g.nodes[0].next)])
			if int(g.junction.nodes[0].next) != start-lastToken {
				return nil, false
			}
		}
		keep := len(symbols)
		if start+keep < len(g.symbols) {
			keep -= window / 4
		}
		i := 0
		for ; i < keep; i = int(g.nodes[i].next) {
			dst, lastToken = append(dst, g.nodes[i].id), start+i
		}
		start += i
	}
	return dst, true
}

// mergeByHeap leaves the tokens of symbols in g.nodes, and returns the rank of the last merge.
func (g *merger) mergeByHeap(m *model, symbols []uint32) (lastRank uint32) {
	lastRank = noRank
	g.nodes, g.heap = g.nodes[:0], g.heap[:0]
	for i, id := range symbols {
		g.nodes = append(g.nodes, mergeNode{id: id, previous: int32(i - 1), next: int32(i + 1)})
	}
	for i := range symbols {
		g.offer(m, int32(i))
	}
	for len(g.heap) > 0 {
		rank, i := g.pop()
		node := &g.nodes[i]
		if node.rank != rank {
			continue // a neighbour has merged since
		}
		lastRank = rank
		absorbed := &g.nodes[node.next]
		node.id, node.next, absorbed.rank = m.mergedID(rank), absorbed.next, noRank
		if int(node.next) < len(g.nodes) {
			g.nodes[node.next].previous = i
		}
		g.offer(m, i)
		if node.previous >= 0 {
			g.offer(m, node.previous)
		}
	}
	return lastRank
}

// offer queues the merge of the token at i with the next.
func (g *merger) offer(m *model, i int32) {
	node := &g.nodes[i]
	node.rank = noRank
	if int(node.next) < len(g.nodes) {
		node.rank = m.pairs.rank(node.id, g.nodes[node.next].id)
	}
	if node.rank == noRank {
		return
	}
	entry, at := uint64(node.rank)<<32|uint64(i), len(g.heap)
	g.heap = append(g.heap, entry)
	for ; at > 0 && g.heap[(at-1)/2] > entry; at = (at - 1) / 2 {
		g.heap[at] = g.heap[(at-1)/2]
	}
	g.heap[at] = entry
}

func (g *merger) pop() (rank uint32, offset int32) {
	heap, n := g.heap, len(g.heap)-1
	top, last, at := heap[0], heap[n], 0
	for child := 1; child < n; child = 2*at + 1 {
		_, rightIsLess := bits.Sub64(heap[child+1], heap[child], 0)
		child += int(rightIsLess)
		if heap[child] >= last {
			break
		}
		heap[at], at = heap[child], child
	}
	heap[at], g.heap = last, heap[:n]
	return uint32(top >> 32), int32(top)
}
