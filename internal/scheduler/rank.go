package scheduler

import (
	"math"
	"slices"
	"time"
)

// recentSeconds is how long it takes recent bookings to fade by a factor of e.
const recentSeconds = 16

// Load is a sum over unfinished requests.
type Load struct {
	Requests      int
	Sequences     int
	Context       int     // prompt tokens of every sequence; shared prefixes count each time
	Prefill       float64 // work, as PrefillWork measures it, of those with no first token yet
	PrefillTokens int     // the uncached tokens behind Prefill
}

// Add adds other to l.
func (l *Load) Add(other Load) {
	l.Requests += other.Requests
	l.Sequences += other.Sequences
	l.Context += other.Context
	l.Prefill += other.Prefill
	l.PrefillTokens += other.PrefillTokens
}

// A Rank is one data-parallel rank of one worker.
type Rank struct {
	hash          uint64
	reservations  []*Reservation
	own           Load      // always recomputed from reservations, so it cannot drift
	since         time.Time // the latest first token, or when the prefill work last left zero
	lastBooking   uint64
	unkeyedTokens int // of the reservations
	keyedTokens   int // in the distinct blocks of its prompts in flight

	cacheHeld, cacheSize int // tokens

	// The prefill work and the requests that this replica has booked, fading, as of recentAt.
	recentWork, recentCount float64
	recentAt                time.Time

	usage usage

	prefill, decode pace
	odometer        odometer
	links           links // of the transfers to it

	peers Load
	// foreign counts requests that the engine reports and no replica booked.
	foreign int
	// The most sequences booked in each of the last periods between reports, newest first.
	peaks [4]int
	limit sequenceLimit

	adapterSlots int
	adapters     []string // those probably on the GPU, least recently used first
	busyAdapters []string // those of the reservations, sorted, once each

	// overtaker is the latest request that was booked while others waited, of a tenant with no more waiting.
	overtaker *Reservation

	set      *RankSet // nil unless it is in one
	tickedAt time.Time
	leaf     *setNode
	counted  Totals    // as the set has them
	dueAt    time.Time // when it was last advanced out of turn

	// These describe requests held ahead in the queue, and last for one walk.
	held    float64
	awaited bool
}

// NewRank returns an idle rank. Its hash breaks ties, and should be the same on every replica.
func NewRank(hash uint64) *Rank {
	return &Rank{hash: hash, prefill: pace{slowness: 1}, decode: pace{slowness: 1}}
}

// SetCache says how many tokens the KV cache holds, and how many it can hold; size is 0 if unknown.
func (s *Rank) SetCache(held, size int) {
	if held != s.cacheHeld || size != s.cacheSize {
		s.cacheHeld, s.cacheSize = held, size
		s.changed()
	}
}

// SetKeyedTokens says how many tokens the distinct blocks of its prompts in flight have.
func (s *Rank) SetKeyedTokens(tokens int) {
	if tokens != s.keyedTokens {
		s.keyedTokens = tokens
		s.changed()
	}
}

// KeyedTokens is what SetKeyedTokens was last given.
func (s *Rank) KeyedTokens() int { return s.keyedTokens }

// Hash is what NewRank was given.
func (s *Rank) Hash() uint64 { return s.hash }

// Requests counts this replica's reservations.
func (s *Rank) Requests() int { return s.own.Requests }

// PeerRequests counts the other replicas' reservations.
func (s *Rank) PeerRequests() int { return s.peers.Requests }

// SetPeers replaces the load that all other replicas have on the rank.
func (s *Rank) SetPeers(load Load) {
	if load != s.peers {
		s.peers = load
		s.notePeak()
		s.changed()
	}
}

// Report takes the engine's own count of its requests, about once a second. The count
// is a few seconds old, so only what exceeds everything booked lately is foreign traffic.
func (s *Rank) Report(requests int) {
	if foreign := max(requests-slices.Max(s.peaks[:]), 0); foreign != s.foreign {
		s.foreign = foreign
		s.changed()
	}
	copy(s.peaks[1:], s.peaks[:])
	s.peaks[0] = s.own.Sequences + s.peers.Sequences
}

func (s *Rank) derive() {
	s.own, s.unkeyedTokens = Load{}, 0
	for _, r := range s.reservations {
		s.own.Add(r.load)
		s.unkeyedTokens += r.unkeyed
	}
	s.notePeak()
	s.changed()
}

func (s *Rank) recent(now time.Time) (work, requests float64) {
	if s.recentCount == 0 {
		return 0, 0
	}
	left := math.Exp(-max(now.Sub(s.recentAt).Seconds(), 0) / recentSeconds)
	return s.recentWork * left, s.recentCount * left
}

func (s *Rank) notePeak() { s.peaks[0] = max(s.peaks[0], s.own.Sequences+s.peers.Sequences) }

func (s *Rank) sequences() int { return s.own.Sequences + s.peers.Sequences + s.foreign }
