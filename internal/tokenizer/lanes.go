package tokenizer

import (
	"math/bits"
	"slices"
	"unicode/utf8"
)

const (
	// maxLanes is how many short words are merged side by side.
	maxLanes = 128

	laneBits   = 5
	laneSize   = 1 << laneBits
	laneMask   = laneSize - 1
	lanePlaces = maxLanes * laneSize
	// maxLaneSymbols leaves room for an edge on both sides.
	maxLaneSymbols = laneSize - 2
	noCandidate    = noRank << laneBits
	// edgeID is in no vocabulary, so it merges with nothing.
	edgeID = maxID + 1
)

// lanes merges several short words at once, each in place. Each merge needs the result of a lookup in a table
// that is too large for the processor's cache, so one word would mostly wait; the waits of several overlap.
// A place is the number of a lane, then an offset in it.
type lanes struct {
	ids        [lanePlaces]uint32
	candidates [lanePlaces]uint32 // the rank of merging with the next token, then the offset
	alive      [maxLanes]uint32   // the offsets where a token, or an edge, starts
	count      int

	queries [lanePlaces]uint64 // a pair of tokens, then the place whose candidate it is
	slots   [lanePlaces]uint32 // of the queries, in the table
	queued  uint

	lastRank uint32 // of the last merge in any lane
}

func pairQuery(left, right, place uint32) uint64 {
	return pairKey(left, right)<<rankBits | uint64(place)
}

// isToken returns 0 for an edge, and else 1.
func isToken(id uint32) uint { return uint((id - edgeID) >> 31) }

// add puts up to maxLaneSymbols symbols in the next lane.
func (l *lanes) add(symbols []uint32) {
	place, queued, previous := l.open(len(symbols)), l.queued, uint32(edgeID)
	for _, id := range symbols {
		l.queries[queued%lanePlaces] = pairQuery(previous, id, place)
		place, queued, previous = place+1, queued+isToken(previous), id
		l.ids[place%lanePlaces] = id
	}
	l.queued = queued
}

// addASCII is add for a word whose symbols are its bytes. It returns false for any other.
func (l *lanes) addASCII(m *model, word []byte) bool {
	if !m.byteLevel || len(word) > maxLaneSymbols || len(word) == 0 || word[0] >= utf8.RuneSelf || word[len(word)-1] >= utf8.RuneSelf || !m.hasBytes(word) {
		return false
	}
	place, previous := l.open(len(word))+1, word[0]
	l.ids[place%lanePlaces] = m.byteIDs[previous]
	for _, b := range word[1:] {
		l.candidates[place%lanePlaces] = m.byteRanks[bytePair(previous, b)]<<laneBits | place&laneMask
		place, previous = place+1, b
		l.ids[place%lanePlaces] = m.byteIDs[b]
	}
	return true
}

var noCandidates = [laneSize]uint32(slices.Repeat([]uint32{noCandidate}, laneSize))

// open starts the next lane, and returns the place of its first edge.
func (l *lanes) open(symbols int) uint32 {
	lane := uint32(l.count) % maxLanes
	l.count++
	ids := ofLane(&l.ids, lane)
	ids[0], ids[symbols+1] = edgeID, edgeID
	*ofLane(&l.candidates, lane), l.alive[lane] = noCandidates, 1<<(symbols+2)-1
	return lane << laneBits
}

func ofLane(places *[lanePlaces]uint32, lane uint32) *[laneSize]uint32 {
	return (*[laneSize]uint32)(places[lane%maxLanes*laneSize:])
}

// laneStep is the next merge of a lane.
type laneStep struct{ lane, candidate uint32 }

// run merges every lane to its end, one merge of each in turn.
func (l *lanes) run(m *model) {
	var buffer [maxLanes]laneStep
	steps := buffer[:l.count]
	for i := range steps {
		steps[i].lane = uint32(i)
	}
	for len(steps) > 0 {
		l.answerQueries(&m.pairs)
		unfinished := 0
		for _, s := range steps {
			s.candidate = lowest(ofLane(&l.candidates, s.lane))
			steps[unfinished] = s
			unfinished += int((s.candidate - noCandidate) >> 31)
		}
		steps = steps[:unfinished]
		l.merge(m, steps)
	}
}

// answerQueries reads the filter, the pilots and then the slots, in loops so short that many reads are under way at once.
func (l *lanes) answerQueries(table *pairTable) {
	pairs, passed := *table, uint64(0)
	for _, q := range l.queries[:l.queued] {
		l.queries[passed%lanePlaces] = q
		passed += pairs.passes(pairs.hash(q >> rankBits))
	}
	queries := l.queries[:passed]
	for i, q := range queries {
		l.slots[i] = uint32(pairs.find(pairs.hash(q >> rankBits)))
	}
	for i, q := range queries {
		rank := min(pairs.slots[l.slots[i]]^q&^noRank, noRank)
		l.candidates[q%lanePlaces] = uint32(rank<<laneBits | q&laneMask)
	}
	l.queued = 0
}

// merge joins the token of each step's candidate with the next, and asks about its new neighbours.
func (l *lanes) merge(m *model, steps []laneStep) {
	queued := l.queued
	for _, s := range steps {
		lane, i := s.lane%maxLanes, s.candidate&laneMask
		alive, start, id := l.alive[lane], lane<<laneBits, m.mergedID(s.candidate>>laneBits)
		after := alive & (^uint32(1) << i)
		l.alive[lane], l.lastRank = alive^after&-after, s.candidate>>laneBits
		place := start | i
		absorbed := start | uint32(bits.TrailingZeros32(after))&laneMask
		next := start | uint32(bits.TrailingZeros32(after&(after-1)))&laneMask
		previous := start | uint32(bits.Len32(alive&(1<<i-1))-1)&laneMask
		l.ids[place], l.candidates[previous], l.candidates[place], l.candidates[absorbed] = id, noCandidate, noCandidate, noCandidate
		// A query about an edge is overwritten, which costs less than a branch.
		l.queries[queued%lanePlaces] = pairQuery(l.ids[previous], id, previous)
		queued += isToken(l.ids[previous])
		l.queries[queued%lanePlaces] = pairQuery(id, l.ids[next], place)
		queued += isToken(l.ids[next])
	}
	l.queued = queued
}

// appendTokens appends what is between a lane's edges.
func (l *lanes) appendTokens(dst []uint32, lane int) []uint32 {
	ids := ofLane(&l.ids, uint32(lane))
	for alive := l.alive[lane] &^ 1; alive&(alive-1) != 0; alive &= alive - 1 {
		dst = append(dst, ids[bits.TrailingZeros32(alive)&laneMask])
	}
	return dst
}
