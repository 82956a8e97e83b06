package pool

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// A split request has two legs. A sender computes the prompt, and the chosen rank takes the KV from it and answers.

// A request that pins both legs to one worker is served whole there.
func (r *Request) maySplit() bool {
	return (r.Split == scheduler.SplitAuto || r.Split == scheduler.SplitAlways) && len(r.Prompts) == 1 && r.Choices <= 1 &&
		(!r.Pinned || !slices.Contains(r.Workers, r.PrefillWorker))
}

func (r *Request) pinsSender() bool { return r.PrefillWorker != "" && r.maySplit() }

// HasRoles reports whether any worker is meant for prefill legs.
func (p *Pool) HasRoles() bool { return p.prefillWorkers > 0 }

// listSenders fills s.senders with the ranks that could run the request's prefill leg.
func (v view) listSenders(request *Request, s *scratch) error {
	if s.senders != nil {
		s.senders.ranks = s.senders.ranks[:0]
	}
	pinned := request.pinsSender()
	if !pinned && (v.prefillWorkers == 0 || !request.maySplit()) {
		return nil
	}
	if s.senders == nil {
		s.senders = new(scratch)
	}
	leg := *request
	leg.Workers, leg.Pinned, leg.Rank = nil, pinned, request.PrefillRank
	if pinned {
		leg.Workers = []string{request.PrefillWorker}
	}
	if err := v.shortlist(&leg, prefillLeg, s.senders); err != nil && pinned {
		return err
	}
	return nil
}

func (s *scratch) hasSenders() bool { return s.senders != nil && len(s.senders.ranks) > 0 }

func (r *Request) canPair(sender, w *Worker) bool {
	return sender.Status.CanSendTo(&w.Status.Info) && r.VariantOf(sender.Status.ID) == r.VariantOf(w.Status.ID)
}

func (s *scratch) hasSenderFor(request *Request, w *Worker) bool {
	return s.hasSenders() && slices.ContainsFunc(s.senders.ranks, func(sender *Rank) bool { return request.canPair(sender.Worker, w) })
}

// offerSenders gives each candidate the cheapest sender that it can pair with.
func (v view) offerSenders(now time.Time, request *Request, s *scratch) {
	senders := s.senders
	v.priceAll(request, senders)
	s.demand.Sharers, s.demand.Senders = max(s.demand.Sharers, senders.demand.Sharers), len(senders.ranks)
	v.favouringSession(request, senders, func() { v.scorer.ScoreSenders(now, &s.demand, senders.candidates, s.candidates) })
	pinned, cheapest := request.pinsSender(), -1
	for i, rank := range s.ranks {
		w := rank.Worker
		needsSender := pinned || !w.Status.ServesAlone()
		if (senders.drawbacks > 0 || w.TransfersFail) && !needsSender {
			continue
		}
		// Neighbours nearly always pair alike, and then one search does for all.
		if cheapest < 0 || !request.canPair(senders.ranks[cheapest].Worker, w) {
			cheapest = senders.cheapestFor(request, w)
		}
		if cheapest >= 0 {
			sources := s.sourcesOf(i)
			sources.Sender, sources.MustSplit = &senders.candidates[cheapest], needsSender || request.Split == scheduler.SplitAlways
			s.offers[i].sender = cheapest
		}
	}
}

// cheapestFor returns the index of the best scored sender that can pair with a worker, or -1.
func (s *scratch) cheapestFor(request *Request, w *Worker) int {
	cheapest := -1
	for i, rank := range s.ranks {
		if (cheapest < 0 || s.candidates[i].Before(&s.candidates[cheapest])) && request.canPair(rank.Worker, w) {
			cheapest = i
		}
	}
	return cheapest
}

// An offer is where one candidate could get KV from.
type offer struct {
	scheduler.Sources
	sender int   // in scratch.senders
	holder *Rank // to pull from
}

func (s *scratch) sourcesOf(candidate int) *scheduler.Sources {
	if len(s.offers) == 0 {
		s.offers = zeroed(s.offers, len(s.candidates))
	}
	s.candidates[candidate].Sources = &s.offers[candidate].Sources
	return s.candidates[candidate].Sources
}

// bookPrefillLeg books the sender of the choice in p.scratch.
func (p *Pool) bookPrefillLeg(now time.Time, r *Reservation) {
	s := &p.scratch
	leg, demand := &Reservation{Decision: *r.Prefill, request: r.request, decodeLeg: r}, s.demand
	if demand.PrefillEnd == scheduler.Estimated {
		demand.PrefillEnd = scheduler.Observed // the leg's own answer shows it
	}
	sender := s.offers[s.best].sender
	p.place(now, leg, s.senders.ranks[sender], &demand, &s.senders.candidates[sender])
	r.PrefillLeg = leg
}

// awaits reports whether so many blocks of a prompt are in flight on the rank for a request whose KV has yet
// to arrive. Another request that went there for them now would compute them all.
func (r *Rank) awaits(prompt []block.Key, blocks int) bool {
	return slices.ContainsFunc(r.receiving, func(other *Reservation) bool {
		keys := other.keys(0)
		isShared := blocks <= min(len(keys), len(prompt)) && keys[blocks-1] == prompt[blocks-1]
		return isShared && blocks*other.Target.Worker.BlockSize > other.CachedTokens
	})
}

func (r *Reservation) stopReceiving() {
	r.rank.receiving = slices.DeleteFunc(r.rank.receiving, func(other *Reservation) bool { return other == r })
}
