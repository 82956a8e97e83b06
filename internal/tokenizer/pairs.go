package tokenizer

import (
	"math"
	"math/rand/v2"
	"slices"
)

const (
	idBits   = 21
	rankBits = 64 - 2*idBits
	maxID    = 1<<idBits - 2
	noID     = math.MaxUint32
	noRank   = 1<<rankBits - 1

	emptyPair      = math.MaxUint64
	pairsPerBucket = 3
)

// pairTable gives the rank of merging two tokens. Lookups are bound by memory, so it is a perfect
// hash table, nearly full, behind a small filter: most pairs that do not merge never reach the
// slots, and no lookup has a branch to mispredict.
type pairTable struct {
	filter     *pairFilter
	pilots     []uint16 // for each bucket, chosen so that its pairs get slots of their own
	slots      []uint64 // left id, right id and rank
	multiplier uint64
}

// pairFilter has a bit set for the hash of each pair.
type pairFilter [1 << 15]uint64

func (f *pairFilter) add(hash uint64) { f[hash>>49] |= 1 << (hash >> 43 & 63) }

// passes returns 1 or 0.
func (f *pairFilter) passes(hash uint64) uint64 { return f[hash>>49] >> (hash >> 43 & 63) & 1 }

func pairKey(left, right uint32) uint64 { return uint64(left)<<idBits | uint64(right) }

// newPairTable ranks the merges in their order. Of equal pairs the last counts.
func newPairTable(merges []merge) pairTable {
	p := pairTable{filter: new(pairFilter), pilots: make([]uint16, len(merges)/pairsPerBucket+1), slots: make([]uint64, len(merges)*5/4+8)}
	for {
		if p.multiplier = rand.Uint64() | 1; p.fill(merges) {
			return p
		}
	}
}

func (p *pairTable) hash(key uint64) uint64 { return key * p.multiplier }

func (p *pairTable) bucket(hash uint64) uint64 { return hash >> 32 * uint64(len(p.pilots)) >> 32 }

func (p *pairTable) slot(hash uint64, pilot uint16) uint64 {
	return (hash ^ hash>>32 ^ uint64(pilot)) * hashMultiplier >> 32 * uint64(len(p.slots)) >> 32
}

// fill places the fullest buckets first, while there is most room. It fails if one finds none.
func (p *pairTable) fill(merges []merge) bool {
	clear(p.filter[:])
	clear(p.pilots)
	for i := range p.slots {
		p.slots[i] = emptyPair
	}
	// The merges of a bucket are a linked list of their ranks plus one, highest first.
	heads, next := make([]uint32, len(p.pilots)), make([]uint32, len(merges))
	sizes := make([]uint8, len(p.pilots))
	for rank, merge := range merges {
		p.filter.add(p.hash(merge.key()))
		i := p.bucket(p.hash(merge.key()))
		next[rank], heads[i], sizes[i] = heads[i], uint32(rank)+1, min(sizes[i]+1, 4*pairsPerBucket)
	}
	var entries []uint64
	for size := slices.Max(sizes); size > 0; size-- {
		for i := range sizes {
			if sizes[i] != size {
				continue
			}
			entries = entries[:0]
			for link := heads[i]; link != 0; link = next[link-1] {
				if key := merges[link-1].key(); !slices.ContainsFunc(entries, func(entry uint64) bool { return entry>>rankBits == key }) {
					entries = append(entries, key<<rankBits|uint64(link-1))
				}
			}
			for !p.place(p.pilots[i], entries) {
				if p.pilots[i]++; p.pilots[i] == 0 {
					return false
				}
			}
		}
	}
	return true
}

// place stores all of a bucket's entries under a pilot, or none.
func (p *pairTable) place(pilot uint16, entries []uint64) bool {
	for i, entry := range entries {
		hash := p.hash(entry >> rankBits)
		slot := &p.slots[p.slot(hash, pilot)]
		if *slot != emptyPair {
			for _, placed := range entries[:i] {
				p.slots[p.slot(p.hash(placed>>rankBits), pilot)] = emptyPair
			}
			return false
		}
		*slot = entry
	}
	return true
}

// find returns the only slot that a key can be in.
func (p *pairTable) find(hash uint64) uint64 { return p.slot(hash, p.pilots[p.bucket(hash)]) }

// rank returns the priority of merging two tokens, lowest first, or noRank.
func (p *pairTable) rank(left, right uint32) uint32 {
	key := pairKey(left, right)
	if hash := p.hash(key); p.filter.passes(hash) != 0 {
		return uint32(min(p.slots[p.find(hash)]^key<<rankBits, noRank))
	}
	return noRank
}
