package tokenizer

import (
	"math/bits"
	"slices"
	"unicode/utf8"
)

const (
	// maxLanes is how many short words are merged side by side.
	maxLanes = 128

	laneBits = 5
	laneSize = 1 << laneBits
	laneMask = laneSize - 1
	// maxLaneSymbols leaves room for an edge on both sides.
	maxLaneSymbols = laneSize - 2
	noCandidate    = noRank << laneBits
	// edgeID is in no vocabulary, so it merges with nothing.
	edgeID = maxID + 1
)

// lane is a short word that is being merged in place.
type lane struct {
	ids        [laneSize]uint32
	candidates [laneSize]uint32 // the rank of merging with the next token, then the offset
	alive      uint32           // the offsets where a token, or an edge, starts
	lastRank   uint32
}

// lanes merges several words at once. Each merge needs the result of a lookup in a table that is too
// large for the processor's cache, so one word would mostly wait; the waits of several overlap.
type lanes struct {
	lanes   [maxLanes]lane
	count   int
	queries [maxLanes * laneSize]pairQuery
	queued  int
}

// pairQuery asks for the candidate at an offset of a lane.
type pairQuery struct {
	key   uint64
	slot  uint32
	place uint32 // lane, then offset
}

// add puts up to maxLaneSymbols symbols in the next lane.
func (l *lanes) add(symbols []uint32) {
	lane := l.open(len(symbols))
	copy(lane.ids[1:], symbols)
	for i := 1; i < len(symbols); i++ {
		l.queries[l.queued] = pairQuery{key: pairKey(symbols[i-1], symbols[i]), place: uint32((l.count-1)<<laneBits | i)}
		l.queued++
	}
}

// addASCII is add for a word whose symbols are its bytes. It returns false for any other.
func (l *lanes) addASCII(m *model, word []byte) bool {
	if !m.byteLevel || len(word) > maxLaneSymbols || len(word) == 0 || word[0] >= utf8.RuneSelf || word[len(word)-1] >= utf8.RuneSelf || !m.hasBytes(word) {
		return false
	}
	lane, previous := l.open(len(word)), word[0]
	lane.ids[1] = m.byteIDs[previous]
	for i, b := range word[1:] {
		lane.ids[(i+2)&laneMask] = m.byteIDs[b]
		lane.candidates[(i+1)&laneMask] = m.byteRanks[bytePair(previous, b)]<<laneBits | uint32(i+1)
		previous = b
	}
	return true
}

var noCandidates = [laneSize]uint32(slices.Repeat([]uint32{noCandidate}, laneSize))

func (l *lanes) open(symbols int) *lane {
	lane := &l.lanes[l.count]
	l.count++
	lane.ids[0], lane.ids[symbols+1] = edgeID, edgeID
	lane.candidates, lane.alive = noCandidates, 1<<(symbols+2)-1
	return lane
}

// run merges every lane to its end, one merge of each in turn.
func (l *lanes) run(m *model) {
	type step struct{ lane, best, id uint32 }
	var buffer [maxLanes]step
	steps := buffer[:l.count]
	for i := range steps {
		steps[i].lane = uint32(i)
	}
	for len(steps) > 0 {
		l.answerQueries(&m.pairs)
		unfinished := 0
		for i := range steps {
			index := steps[i].lane
			best := lowest(&l.lanes[index%maxLanes].candidates)
			steps[unfinished] = step{lane: index, best: best}
			unfinished += int((best - noCandidate) >> 31)
		}
		steps = steps[:unfinished]
		for i := range steps {
			steps[i].id = m.mergedID(steps[i].best >> laneBits)
		}
		for _, s := range steps {
			l.merge(s.lane, s.best, s.id)
		}
	}
}

// answerQueries reads all filters and then all slots, in loops so short that many reads are under way at once.
func (l *lanes) answerQueries(table *pairTable) {
	queries, pairs := l.queries[:l.queued], *table
	for i := range queries {
		hash := pairs.hash(queries[i].key)
		pilot, passes := pairs.sift(hash)
		queries[i].slot = uint32(pairs.slot(hash, pilot)) & -passes // slot 0 is always at hand
	}
	for i := range queries {
		q := &queries[i]
		q.key = pairs.slots[q.slot] ^ q.key<<rankBits
	}
	for _, q := range queries {
		offset := q.place & laneMask
		l.lanes[q.place>>laneBits%maxLanes].candidates[offset] = uint32(min(q.key, noRank))<<laneBits | offset
	}
	l.queued = 0
}

// merge joins the token of a candidate with the next into id, and asks about its new neighbours.
func (l *lanes) merge(index, candidate, id uint32) {
	lane, i := &l.lanes[index%maxLanes], candidate&laneMask
	lane.lastRank = candidate >> laneBits
	after := lane.alive >> i >> 1 << i << 1
	absorbed := bits.TrailingZeros32(after) & laneMask
	next := bits.TrailingZeros32(after&(after-1)) & laneMask
	previous := (bits.Len32(lane.alive&(1<<i-1)) - 1) & laneMask
	lane.alive &^= 1 << absorbed
	lane.ids[i], lane.candidates[previous], lane.candidates[i], lane.candidates[absorbed] = id, noCandidate, noCandidate, noCandidate
	// A query about an edge is overwritten, which costs less than a branch.
	l.queries[l.queued] = pairQuery{key: pairKey(lane.ids[previous], id), place: index<<laneBits | uint32(previous)}
	l.queued += int((lane.ids[previous] - edgeID) >> 31)
	l.queries[l.queued] = pairQuery{key: pairKey(id, lane.ids[next]), place: index<<laneBits | i}
	l.queued += int((lane.ids[next] - edgeID) >> 31)
}

// appendTokens appends what is between the lane's edges.
func (lane *lane) appendTokens(dst []uint32) []uint32 {
	for alive := lane.alive &^ 1; alive&(alive-1) != 0; alive &= alive - 1 {
		dst = append(dst, lane.ids[bits.TrailingZeros32(alive)&laneMask])
	}
	return dst
}
