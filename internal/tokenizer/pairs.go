package tokenizer

import (
	"math"
	"math/bits"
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
	pilotBits      = 10
	maxPilot       = 1<<pilotBits - 1
)

// pairTable gives the rank of merging two tokens. Lookups are bound by memory, so it is a perfect
// hash table, nearly full, behind a small filter: most pairs that do not merge never reach the
// slots, and no lookup has a branch to mispredict.
type pairTable struct {
	buckets    []pairBucket
	slots      []uint64 // left id, right id and rank
	multiplier uint64
}

// pairBucket is a filter, with three bits set for each of its pairs, above a pilot, which is chosen so that
// they get slots of their own.
type pairBucket uint32

// filterPatterns has the bits that a hash sets in a filter.
var filterPatterns = func() (patterns [1 << 10]pairBucket) {
	rng := rand.New(rand.NewPCG(0, 0))
	for i := range patterns {
		for bits.OnesCount32(uint32(patterns[i])) < 3 {
			patterns[i] |= 1 << pilotBits << rng.IntN(32-pilotBits)
		}
	}
	return patterns
}()

func filterPattern(hash uint64) pairBucket {
	return filterPatterns[hash>>32%uint64(len(filterPatterns))]
}

// passes returns 1 if a hash passes its bucket's filter, or else 0.
func (p *pairTable) passes(hash uint64) uint64 {
	return (uint64(filterPattern(hash)&^p.buckets[p.bucket(hash)]) - 1) >> 63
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

func (p *pairTable) hash(key uint64) uint64 { return key * p.multiplier }

func (p *pairTable) bucket(hash uint64) uint64 { return hash >> 32 * uint64(len(p.buckets)) >> 32 }

func (p *pairTable) slot(hash uint64, bucket pairBucket) uint64 {
	return (hash ^ hash>>32 ^ uint64(bucket)) * hashMultiplier >> 32 * uint64(len(p.slots)) >> 32
}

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
		hash := p.hash(merge.key())
		i := p.bucket(hash)
		p.buckets[i] |= filterPattern(hash)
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
			for !p.place(p.buckets[i], entries) {
				if p.buckets[i]++; p.buckets[i]&maxPilot == 0 {
					return false
				}
			}
		}
	}
	return true
}

// place stores all of a bucket's entries under its pilot, or none.
func (p *pairTable) place(bucket pairBucket, entries []uint64) bool {
	for i, entry := range entries {
		hash := p.hash(entry >> rankBits)
		slot := &p.slots[p.slot(hash, bucket)]
		if *slot != emptyPair {
			for _, placed := range entries[:i] {
				p.slots[p.slot(p.hash(placed>>rankBits), bucket)] = emptyPair
			}
			return false
		}
		*slot = entry
	}
	return true
}

// find returns the only slot that a key can be in.
func (p *pairTable) find(hash uint64) uint64 { return p.slot(hash, p.buckets[p.bucket(hash)]) }

// rank returns the priority of merging two tokens, lowest first, or noRank.
func (p *pairTable) rank(left, right uint32) uint32 {
	key := pairKey(left, right)
	if hash := p.hash(key); p.passes(hash) != 0 {
		return uint32(min(p.slots[p.find(hash)]^key<<rankBits, noRank))
	}
	return noRank
}
