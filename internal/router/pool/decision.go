package pool

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Candidate is one rank's offer for a request.
type Candidate struct {
	Worker       string
	InstanceID   uint64
	URL          string
	Rank         int
	CachedTokens int // what its engine would report
	Cost         scheduler.Cost
}

// Decision is where a request should go, and why.
type Decision struct {
	Candidate
	Mode         worker.Mode
	Target       engine.Target // without the salt, and without the adapter if it has yet to be loaded
	Addressing   engine.Addressing
	PromptTokens int
	// MirroredTokens is the part of CachedTokens that events vouch for.
	MirroredTokens int
	// ForkedTokens follow CachedTokens. A hybrid model holds them, but lacks the window that a hit there needs.
	ForkedTokens int
	// AvailableTokens is the most that any eligible rank has cached.
	AvailableTokens int
	Candidates      []Candidate // the chosen one first, then the cheapest
	// Held is how long the request waited for a cache to have room for its run.
	Held time.Duration

	// Prefill is the prefill leg of a split, and the rest of the decision is then the decode leg's.
	Prefill *Decision
	Pull    *Pull // never together with Prefill
}

func (s *scratch) decision(request *Request) Decision {
	rank := s.ranks[s.best]
	w := rank.Worker
	d := Decision{
		Candidate: s.candidate(s.best), Mode: rank.Mode(), Addressing: w.Addressing,
		Target:       engine.Target{Worker: w.Status.Info, Rank: rank.Number, Ranks: len(w.Ranks)},
		PromptTokens: request.variantFor(w).promptTokens(), MirroredTokens: s.mirroredTokens[s.best],
		ForkedTokens: s.forkedTokens[s.best],
	}
	if adapter := w.Adapter(request.Adapter); adapter.State == worker.AdapterReady {
		d.Target.Adapter = adapter
	}
	s.order = s.order[:0]
	for i := range s.candidates {
		d.AvailableTokens = max(d.AvailableTokens, s.candidates[i].CachedTokens)
		if i != s.best {
			s.rankAmong(i, request.Candidates-1)
		}
	}
	if request.Candidates > 0 {
		d.Candidates = append(make([]Candidate, 0, 1+len(s.order)), d.Candidate)
		for _, i := range s.order {
			d.Candidates = append(d.Candidates, s.candidate(i))
		}
	}
	switch chosen := &s.candidates[s.best]; chosen.Way {
	case scheduler.Split:
		s.senders.best = s.offers[s.best].sender
		d.Prefill = new(s.senders.decision(request))
		d.AvailableTokens = max(d.AvailableTokens, d.Prefill.AvailableTokens)
	case scheduler.Pull:
		source := s.offers[s.best].holder
		d.Pull = &Pull{Source: source.Worker.Status.Info, Rank: source.Number, Tokens: chosen.Sources.PullTokens}
	case scheduler.Compute:
	}
	return d
}

// rankAmong keeps in s.order the best limit candidates seen so far.
func (s *scratch) rankAmong(candidate, limit int) {
	at := len(s.order)
	for at > 0 && s.candidates[candidate].Before(&s.candidates[s.order[at-1]]) {
		at--
	}
	if at < limit {
		s.order = slices.Insert(s.order[:min(len(s.order), limit-1)], at, candidate)
	}
}

func (s *scratch) candidate(i int) Candidate {
	rank := s.ranks[i]
	return Candidate{
		Worker: rank.Worker.Status.ID, InstanceID: rank.Worker.InstanceID, URL: rank.Worker.Status.URL,
		Rank: rank.Number, CachedTokens: s.candidates[i].CachedTokens, Cost: s.candidates[i].Cost,
	}
}
