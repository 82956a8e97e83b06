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
	buckets    []pairBucket
	slots      []uint64 // left id, right id and rank
	multiplier uint64
}

type pairBucket struct {
	filter uint16 // two bits for each of its pairs
	pilot  uint16 // chosen so that its pairs get slots of their own
}

func pairKey(left, right uint32) uint64 { return uint64(left)<<idBits | uint64(right) }

// newPairTable ranks the merges in their order. Of equal pairs the last counts.
func newPairTable(merges []merge) pairTable {
	p := pairTable{buckets: make([]pairBucket, len(merges)/pairsPerBucket+1), slots: make([]uint64, len(merges)*5/4+8)}
	for {
		if p.multiplier = rand.Uint64() | 1; p.fill(merges) {
			return p
		}
	}
}

func (p *pairTable) hash(key uint64) uint64 {
	key *= p.multiplier
	return (key ^ key>>32) * hashMultiplier
}

func (p *pairTable) bucket(hash uint64) uint64 { return hash >> 32 * uint64(len(p.buckets)) >> 32 }

func (p *pairTable) slot(hash uint64, pilot uint16) uint64 {
	return hash * (uint64(pilot)*hashMultiplier + 1<<32 + 1) >> 32 * uint64(len(p.slots)) >> 32
}

func filterBits(hash uint64) uint16 { return 1<<(hash>>24&15) | 1<<(hash>>28&15) }

// fill places the fullest buckets first, while there is most room. It fails if one finds none.
func (p *pairTable) fill(merges []merge) bool {
	clear(p.buckets)
	for i := range p.slots {
		p.slots[i] = emptyPair
	}
	// The merges of a bucket are a linked list of their ranks plus one, highest first.
	heads, next := make([]uint32, len(p.buckets)), make([]uint32, len(merges))
	sizes := make([]uint8, len(p.buckets))
	for rank, merge := range merges {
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
			for bucket := &p.buckets[i]; !p.place(bucket, entries); {
				if bucket.pilot++; bucket.pilot == 0 {
					return false
				}
			}
		}
	}
	return true
}

// place stores all of a bucket's entries under its pilot, or none.
func (p *pairTable) place(bucket *pairBucket, entries []uint64) bool {
	for i, entry := range entries {
		hash := p.hash(entry >> rankBits)
		slot := &p.slots[p.slot(hash, bucket.pilot)]
		if *slot != emptyPair {
			for _, placed := range entries[:i] {
				p.slots[p.slot(p.hash(placed>>rankBits), bucket.pilot)] = emptyPair
			}
			return false
		}
		*slot = entry
		bucket.filter |= filterBits(hash)
	}
	return true
}

// sift returns the pilot of a hash's bucket, and 1 if the hash passes its filter or else 0.
func (p *pairTable) sift(hash uint64) (pilot uint16, passes uint32) {
	bucket := p.buckets[p.bucket(hash)]
	return bucket.pilot, (uint32(filterBits(hash)&^bucket.filter) - 1) >> 31
}

// rank returns the priority of merging two tokens, lowest first, or noRank.
func (p *pairTable) rank(left, right uint32) uint32 {
	key := pairKey(left, right)
	hash := p.hash(key)
	if pilot, passes := p.sift(hash); passes != 0 {
		return uint32(min(p.slots[p.slot(hash, pilot)]^key<<rankBits, noRank))
	}
	return noRank
}
