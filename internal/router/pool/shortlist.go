package pool

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// An exclusion is a reason why a worker cannot take a request.
type exclusion uint8

const (
	allowed exclusion = iota
	notAsked
	lacksRank
	tried
	down
	draining
	lacksAdapter
	notSender
	lacksSender
	needsSplit
	cannotDecode
)

var exclusionWords = [...]string{
	notAsked: "not among the ids asked for", lacksRank: "without the rank asked for", tried: "already tried",
	down: "down", draining: "draining", lacksAdapter: "unable to serve the adapter",
	notSender: "not a prefill worker", lacksSender: "without a prefill worker to pair with",
	needsSplit: "unable to serve a request that is not split", cannotDecode: "only able to prefill",
}

// Drawbacks make a worker a last resort, the larger the later. A worker with one
// still beats a refusal of ours, since its engine has the last word.
const (
	busy = 1 << iota
	meantForPrefill
	transfersFail
	avoided
	adapterFailed
	suspect
	ejected
	contextTooShort
	takesNoSalt
	lacksRoute
	noWorker // is worse than any
)

// A leg is the part of a request that ranks are listed for.
type leg uint8

const (
	answeringLeg leg = iota // the whole request, or its decode
	prefillLeg
)

// A filter says which workers can take one leg of a request.
type filter struct {
	request       *Request
	part          leg
	context       int // that the request needs
	heedSuspicion bool
	hasRoles      bool
	scratch       *scratch // has the senders
}

func (v view) filterFor(request *Request, part leg, s *scratch) filter {
	longest := 0
	for i := range request.Prompts {
		longest = max(longest, request.Prompts[i].Length)
	}
	return filter{request, part, longest + max(request.MaxTokens, 1), v.fewAreSuspect(), v.prefillWorkers > 0 || part == prefillLeg, s}
}

// judge takes a worker that the request has asked for, or any if it names none.
func (f *filter) judge(w *Worker) (_ exclusion, drawbacks int) {
	request, part := f.request, f.part
	var state worker.AdapterState
	if request.Adapter != "" {
		state = w.Adapter(request.Adapter).State
	}
	reason := exclusionOf(request, w, state)
	if reason == allowed && !request.AnyRole && (f.hasRoles || !w.Status.ServesAlone()) {
		reason = f.scratch.roleExclusion(request, part, w)
	}
	if reason != allowed {
		return reason, noWorker
	}
	return allowed, flag(busy, w.Busy) | flag(ejected, w.Health == Ejected) |
		flag(meantForPrefill, f.hasRoles && part == answeringLeg && w.onlyPrefills() && !request.AnyRole) |
		flag(avoided, request.Avoid.Has(w.Status.ID)) |
		flag(transfersFail, w.TransfersFail && (part == prefillLeg || !w.Status.ServesAlone())) |
		flag(adapterFailed, state == worker.AdapterFailed || w.AgentCutOff && request.AdapterSource == Registry && state != worker.AdapterReady) |
		flag(suspect, w.Health == Suspect && f.heedSuspicion) |
		flag(contextTooShort, w.Status.MaxContext > 0 && w.Status.MaxContext < f.context) |
		flag(takesNoSalt, request.SaltedOn != "" && !w.Addressing.TakesSalt(request.SaltedOn)) |
		flag(lacksRoute, request.Route != "" && w.Addressing.Lacks(request.Route))
}

func (f *filter) drawbacksOf(w *Worker) int {
	_, drawbacks := f.judge(w)
	return drawbacks
}

func (f *filter) takesRank(rank *Rank) bool {
	return f.request.Rank == nil || rank.Number == *f.request.Rank
}

// shortlist fills s with the ranks of those allowed workers that have the least drawbacks.
func (v view) shortlist(s *scratch) error {
	request, asked := s.filter.request, v.workers
	if len(request.Workers) > 0 {
		s.special = v.named(request.Workers, s.special[:0])
		asked = s.special
	}
	excluded := [len(exclusionWords)]int{notAsked: len(v.workers) - len(asked)}
	s.startList(false)
	s.drawbacks = noWorker
	for _, w := range asked {
		reason, drawbacks := s.filter.judge(w)
		if excluded[reason]++; reason != allowed || drawbacks > s.drawbacks {
			continue
		}
		if drawbacks < s.drawbacks {
			s.drawbacks, s.ranks, s.candidates = drawbacks, s.ranks[:0], s.candidates[:0]
		}
		for _, rank := range w.Ranks {
			if s.filter.takesRank(rank) {
				s.list(rank)
			}
		}
	}
	if len(s.ranks) == 0 {
		return explainExclusions(request, excluded[:])
	}
	return nil
}

// named adds the workers with these ids, and leaves them all in order of id, once each.
func (v view) named(ids []string, workers []*Worker) []*Worker {
	for _, id := range ids {
		if at, found := findWorker(v.workers, id); found {
			workers = append(workers, v.workers[at])
		}
	}
	slices.SortFunc(workers, func(a, b *Worker) int { return strings.Compare(a.Status.ID, b.Status.ID) })
	return slices.Compact(workers)
}

func (s *scratch) startList(isPartial bool) {
	s.ranks, s.candidates, s.offers, s.classes = s.ranks[:0], s.candidates[:0], s.offers[:0], s.classes[:0]
	s.isPartial, s.mayPull, s.totals = isPartial, false, scheduler.Totals{}
}

func (s *scratch) list(rank *Rank) {
	request, w := s.filter.request, rank.Worker
	s.mayPull = s.mayPull || (w.PeerTier && request.MayPull && s.filter.part == answeringLeg)
	s.ranks = append(s.ranks, rank)
	s.candidates = append(s.candidates, scheduler.Candidate{}) // filling it in place spares a copy
	c := &s.candidates[len(s.candidates)-1]
	c.Rank, c.NeedsFetch = rank.load, request.Adapter != "" && w.Adapter(request.Adapter).State != worker.AdapterReady
}

func flag(value int, set bool) int {
	if set {
		return value
	}
	return 0
}

// fewAreSuspect heeds slow probes for at most half of the pool. Past that, the probes
// are the likelier fault, and the rest could not carry the load anyway.
func (v view) fewAreSuspect() bool {
	var count [Down + 1]int
	for w, workers := range v.Representatives {
		count[w.Health] += workers
	}
	return count[Suspect] <= count[Healthy]
}

func exclusionOf(request *Request, w *Worker, adapter worker.AdapterState) exclusion {
	switch {
	case request.Rank != nil && *request.Rank >= len(w.Ranks):
		return lacksRank
	case request.Exclude.Has(w.Status.ID):
		return tried
	case w.Health == Ejected && request.Exclude.len() > 0: // a retry there is no better than the answer in hand
		return down
	case w.Health == Down:
		return down
	case w.Draining && !request.Pinned:
		return draining
	case request.Adapter == "" || adapter == worker.AdapterReady || request.AdapterSource == Forwarded:
		return allowed
	case request.AdapterSource == Registry && w.Status.LoadsAdapters:
		return allowed
	}
	return lacksAdapter
}

func (s *scratch) roleExclusion(request *Request, part leg, w *Worker) exclusion {
	switch {
	case part == prefillLeg && !w.onlyPrefills():
		return notSender
	case part == prefillLeg || (w.Status.ServesAlone() && !request.pinsSender()):
		return allowed
	case w.onlyPrefills():
		return cannotDecode
	case !request.maySplit():
		return needsSplit
	case !s.hasSenderFor(request, w):
		return lacksSender
	}
	return allowed
}

func explainExclusions(request *Request, excluded []int) error {
	var reasons []string
	for reason, count := range excluded {
		if count > 0 {
			reasons = append(reasons, fmt.Sprintf("%d %s", count, exclusionWords[reason]))
		}
	}
	if reasons == nil {
		return errNoWorker("the model has no workers at present")
	}
	advice := ""
	if excluded[lacksAdapter] > 0 && request.AdapterSource == Registry {
		advice = "; an engine must allow adapters to be loaded while it runs " +
			"(--enable-lora, and for vLLM also VLLM_ALLOW_RUNTIME_LORA_UPDATING=True)"
	}
	return errNoWorker("no worker can take the request: %s%s", strings.Join(reasons, ", "), advice)
}
