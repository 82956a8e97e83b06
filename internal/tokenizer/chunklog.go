package tokenizer

import (
	"slices"
	"unsafe"

	"github.com/zeebo/xxh3"
)

const (
	firstLogBytes   = 4 << 20
	maxSegmentBytes = 64 << 10
	// bytesPerRecord is half of what the ids of an English chunk take.
	bytesPerRecord = cachedChunkBytes / 2
)

// chunkLog holds the ids of chunks in the order in which they came, and drops the oldest segment
// when it is full. A chunk that is found in the older half is added again, so what is in use stays.
// Ids are never overwritten, so a caller may go on reading them after it has let go of its lock.
// A chunkLog is not safe for concurrent use.
type chunkLog struct {
	segments []segment // oldest first
	newest   uint32    // the number of the last segment; it may wrap around
	// index has room for a log of maxBytes, so it also knows what a smaller log has dropped.
	index []placeBucket

	bytes, segmentBytes int
	// wantedBytes is how far the log grows. It rises with each chunk that a larger log would still have had.
	wantedBytes, maxBytes int
}

type chunkKey struct {
	hash  xxh3.Uint128
	scope uint64
	first bool
}

type segment struct {
	records []record
	ids     []uint32
}

type record struct {
	key chunkKey
	ids span
}

// place is where the record of a key was put. It is only a hint: the record has the whole key.
type place struct {
	segment     uint32
	record, tag uint16
}

// placeBucket fills a cache line.
type placeBucket [8]place

func newChunkLog(maxBytes int) chunkLog {
	return chunkLog{
		index:        make([]placeBucket, tableSize(maxBytes/bytesPerRecord/len(placeBucket{}))),
		segmentBytes: min(maxSegmentBytes, maxBytes/8),
		wantedBytes:  firstLogBytes,
		maxBytes:     maxBytes,
	}
}

func (k chunkKey) tag() uint16 { return uint16(k.hash.Hi) | 1 } // an unused place has zero

// place returns the place with the tag of a key, or else the oldest that the key could take.
func (l *chunkLog) place(key chunkKey) *place {
	bucket := &l.index[key.hash.Lo&uint64(len(l.index)-1)]
	oldest := &bucket[0]
	for i := range bucket {
		if p := &bucket[i]; p.tag == key.tag() {
			return p
		} else if l.age(p) > l.age(oldest) {
			oldest = p
		}
	}
	return oldest
}

// age returns how many segments have been started since that of p.
func (l *chunkLog) age(p *place) int64 { return int64(l.newest - p.segment) }

// find returns the ids of a chunk, or nil.
func (l *chunkLog) find(key chunkKey) []uint32 {
	p := l.place(key)
	age, count := l.age(p), int64(len(l.segments))
	if p.tag != key.tag() || age*int64(l.segmentBytes) > int64(l.maxBytes) {
		return nil
	}
	if age >= count {
		l.wantedBytes = min(l.wantedBytes+2*cachedChunkBytes, l.maxBytes)
		return nil
	}
	s := &l.segments[count-1-age]
	if int(p.record) >= len(s.records) || s.records[p.record].key != key {
		return nil
	}
	at := s.records[p.record].ids
	if 2*age*int64(l.segmentBytes) >= int64(l.limit()) {
		return l.add(key, s.ids[at.start:at.end])
	}
	return s.ids[at.start:at.end]
}

func (l *chunkLog) limit() int { return min(l.wantedBytes, l.maxBytes) }

// add returns a copy of ids, which it keeps unless they would push out most others.
func (l *chunkLog) add(key chunkKey, ids []uint32) []uint32 {
	if 4*len(ids) > l.limit()/2 {
		return slices.Clone(ids)
	}
	if len(l.segments) == 0 || !l.segments[len(l.segments)-1].fits(ids) {
		l.startSegment(len(ids))
	}
	s := &l.segments[len(l.segments)-1]
	*l.place(key) = place{segment: l.newest, record: uint16(len(s.records)), tag: key.tag()}
	start := len(s.ids)
	s.ids = append(s.ids, ids...)
	s.records = append(s.records, record{key, span{uint32(start), uint32(len(s.ids))}})
	ids = s.ids[start:]
	for l.bytes > l.limit() {
		l.bytes -= l.segments[0].bytes()
		l.segments[0], l.segments = segment{}, l.segments[1:]
	}
	return ids
}

func (l *chunkLog) startSegment(leastIDs int) {
	s := segment{make([]record, 0, l.segmentBytes/bytesPerRecord+1), make([]uint32, 0, max(l.segmentBytes/4, leastIDs))}
	l.segments, l.bytes = append(l.segments, s), l.bytes+s.bytes()
	l.newest++
}

func (s *segment) fits(ids []uint32) bool {
	return len(s.records) < cap(s.records) && len(s.ids)+len(ids) <= cap(s.ids)
}

func (s *segment) bytes() int { return 4*cap(s.ids) + int(unsafe.Sizeof(record{}))*cap(s.records) }
