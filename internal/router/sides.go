package router

import (
	"math"
	"slices"
	"sync"
	"time"

	"github.com/zeebo/xxh3"
)

// The sides of an adapter that has a canary.
const (
	CurrentSide = "current"
	CanarySide  = "canary"
)

// Side is one of the things that a name stands for while its conversations are shared out.
type Side struct {
	Name    string    // an alias, or an adapter that has a canary
	Side    string    // the alias's target, or CurrentSide or CanarySide
	Version string    // the digest, for an adapter
	Since   time.Time // when the canary began, or the alias last changed
}

// SideTotals is what one side has served. It leaves out the requests whose client left, and its times those that failed.
type SideTotals struct {
	Side
	Requests, Errors, FirstTokens      int
	FirstTokenSeconds, DurationSeconds float64 // sums
}

// Sides keeps each conversation on one side, on every replica. A new one draws its side from a hash, so replicas agree
// without a word. What they tell each other keeps it there when the weights change.
type Sides struct {
	// Totals gives what this replica has served on each side. It is set before the router serves.
	Totals func() []SideTotals

	replicas *Replicas

	mu     sync.RWMutex
	memory sideMemory
}

// Receive takes what another replica noted.
func (s *Sides) Receive(notes []SideNote) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, note := range notes {
		s.memory.put(note)
	}
}

func (s *Sides) share(notes []SideNote) {
	if len(notes) == 0 {
		return
	}
	s.Receive(notes)
	if !s.replicas.alone() {
		s.replicas.config.Fleet.ShareSides(notes)
	}
}

func (s *Sides) note(c *conversation, choices []choice) {
	var notes []SideNote
	s.mu.RLock()
	for _, made := range choices {
		notes = append(notes, s.memory.notesOf(c, made.seed, made.side)...)
	}
	s.mu.RUnlock()
	s.share(notes)
}

// NoteResponse keeps the requests that continue a stored response on the sides of the plan that made it.
func (s *Sides) NoteResponse(tenant, responseID string, p *Plan) {
	if len(p.choices) > 0 {
		s.note(&conversation{own: []uint64{responseKey(tenant, responseID)}}, p.choices)
	}
}

// choice is a side that was taken, and the seed of the name that offered it.
type choice struct{ seed, side uint64 }

// option is a side that can be taken.
type option struct {
	id        string
	weight    float64
	reachable bool // it has a worker for the request
	continued bool // it made the response that the request continues
}

// choose returns the index of the conversation's side. A side with no weight or no worker loses its conversations,
// unless the request can be served nowhere else.
func (s *Sides) choose(c *conversation, name string, options []option) (int, choice) {
	open := func(o option) bool { return o.weight > 0 && o.reachable }
	if !slices.ContainsFunc(options, open) {
		open = func(o option) bool { return o.weight > 0 }
	}
	seed := xxh3.HashString(name)
	s.mu.RLock()
	note, remembered := s.memory.find(c, seed)
	s.mu.RUnlock()
	chosen, best := 0, 0.0
	for i, o := range options {
		if !open(o) {
			continue
		}
		// Weighted rendezvous hashing: when a weight changes, draws move only to or from that side.
		side := xxh3.HashStringSeed(o.id, seed)
		score := o.weight / -math.Log((float64(mix(c.draw, side)>>12)+0.5)/(1<<52))
		if remembered && note.Side == side || !remembered && o.continued {
			score = math.Inf(1)
		}
		if score > best {
			chosen, best = i, score
		}
	}
	return chosen, choice{seed, xxh3.HashStringSeed(options[chosen].id, seed)}
}
