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
	return (r.Split == scheduler.SplitAuto || r.Split == scheduler.SplitAlways) && len(r.Prompts) == 1 && r.Choices <= 1 && !r.AnyRole &&
		(!r.Pinned || !slices.Contains(r.Workers, r.PrefillWorker))
}

func (r *Request) pinsSender() bool { return r.PrefillWorker != "" && r.maySplit() }

// HasRoles reports whether any worker is meant for prefill legs.
func (p *Pool) HasRoles() bool { return p.prefillWorkers > 0 }

// prepareSenders empties s.senders, and reports whether ranks are to be listed there for a prefill leg.
func (v view) prepareSenders(request *Request, s *scratch) bool {
	if s.senders != nil {
		s.senders.startList(false)
	}
	pinned := request.pinsSender()
	if !pinned && (v.prefillWorkers == 0 || !request.maySplit()) {
		return false
	}
	if s.senders == nil {
		s.senders = new(scratch)
	}
	s.leg = *request
	s.leg.Workers, s.leg.Pinned, s.leg.Rank = nil, pinned, request.PrefillRank
	if pinned {
		s.leg.Workers = []string{request.PrefillWorker}
	}
	s.senders.filter = v.filterFor(&s.leg, prefillLeg, s.senders)
	return true
}

func (s *scratch) hasSenders() bool { return s.senders != nil && s.senders.anyWorker() != nil }

func (r *Request) canPair(sender, w *Worker) bool {
	return sender.Status.CanSendTo(&w.Status.Info) && r.VariantOf(sender.Status.ID) == r.VariantOf(w.Status.ID)
}

func (s *scratch) hasSenderFor(request *Request, w *Worker) bool {
	return s.hasSenders() && (request.canPair(s.senders.anyWorker(), w) ||
		slices.ContainsFunc(s.senders.ranks, func(sender *Rank) bool { return request.canPair(sender.Worker, w) }))
}

// mayHaveSender says whether a worker is offered a sender that it can pair with, and whether it must then take it.
func (s *scratch) mayHaveSender(request *Request, w *Worker) (may, must bool) {
	needsSender := request.pinsSender() || !w.Status.ServesAlone()
	may = s.hasSenders() && (needsSender || (s.senders.drawbacks == 0 && !w.TransfersFail))
	return may, needsSender || request.Split == scheduler.SplitAlways
}

// offerSenders gives each candidate the cheapest sender that it can pair with.
func (v view) offerSenders(now time.Time, request *Request, s *scratch) {
	senders := s.senders
	v.priceAll(request, senders)
	s.demand.Sharers, s.demand.Senders = max(s.demand.Sharers, senders.demand.Sharers), len(senders.ranks)
	if senders.isPartial {
		s.demand.Senders, s.demand.AllSenders = senders.totals.Ranks, &senders.totals
	}
	v.favouringSession(request, senders, func() { v.scorer.ScoreSenders(now, &s.demand, senders.candidates, s.candidates) })
	cheapest := -1
	for i, rank := range s.ranks {
		w := rank.Worker
		may, must := s.mayHaveSender(request, w)
		if !may {
			continue
		}
		// Neighbours nearly always pair alike, and then one search does for all.
		if cheapest < 0 || !request.canPair(senders.ranks[cheapest].Worker, w) {
			cheapest = senders.cheapestFor(request, w)
		}
		if cheapest >= 0 {
			sources := s.sourcesOf(i)
			sources.Sender, sources.MustSplit = &senders.candidates[cheapest], must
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
