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
)

// A leg is the part of a request that ranks are listed for.
type leg uint8

const (
	answeringLeg leg = iota // the whole request, or its decode
	prefillLeg
)

// shortlist fills s with the ranks of those allowed workers that have the least drawbacks.
func (v view) shortlist(request *Request, part leg, s *scratch) error {
	longest := 0
	for i := range request.Prompts {
		longest = max(longest, request.Prompts[i].Length)
	}
	needed, heedSuspicion := longest+max(request.MaxTokens, 1), v.fewAreSuspect()
	var excluded [len(exclusionWords)]int
	least := lacksRoute << 1
	s.ranks, s.candidates, s.mayPull = s.ranks[:0], s.candidates[:0], false
	for _, w := range v.workers {
		var state worker.AdapterState
		if request.Adapter != "" {
			state = w.Adapter(request.Adapter).State
		}
		reason := exclusionOf(request, w, state)
		if reason == allowed && !request.AnyRole && (v.prefillWorkers > 0 || part == prefillLeg || !w.Status.ServesAlone()) {
			reason = s.roleExclusion(request, part, w)
		}
		if reason != allowed {
			excluded[reason]++
			continue
		}
		drawbacks := flag(busy, w.Busy) | flag(ejected, w.Health == Ejected) |
			flag(meantForPrefill, part == answeringLeg && w.onlyPrefills() && !request.AnyRole) |
			flag(avoided, slices.Contains(request.Avoid, w.Status.ID)) |
			flag(transfersFail, w.TransfersFail && (part == prefillLeg || !w.Status.ServesAlone())) |
			flag(adapterFailed, state == worker.AdapterFailed) |
			flag(suspect, w.Health == Suspect && heedSuspicion) |
			flag(contextTooShort, w.Status.MaxContext > 0 && w.Status.MaxContext < needed) |
			flag(takesNoSalt, request.SaltedOn != "" && !w.Addressing.TakesSalt(request.SaltedOn)) |
			flag(lacksRoute, request.Route != "" && w.Addressing.Lacks(request.Route))
		if drawbacks > least {
			continue
		}
		if drawbacks < least {
			least, s.ranks, s.candidates = drawbacks, s.ranks[:0], s.candidates[:0]
		}
		s.mayPull = s.mayPull || (w.PeerTier && request.MayPull && part == answeringLeg)
		for _, rank := range w.Ranks {
			if request.Rank != nil && rank.Number != *request.Rank {
				continue
			}
			s.ranks = append(s.ranks, rank)
			s.candidates = append(s.candidates, scheduler.Candidate{}) // filling it in place spares a copy
			c := &s.candidates[len(s.candidates)-1]
			c.Rank, c.NeedsFetch = rank.load, state != worker.AdapterReady
		}
	}
	if len(s.ranks) == 0 {
		return explainExclusions(request, excluded[:])
	}
	s.drawbacks, s.offers = least, s.offers[:0]
	s.mirroredTokens, s.forkedTokens = zeroed(s.mirroredTokens, len(s.ranks)), zeroed(s.forkedTokens, len(s.ranks))
	return nil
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
	for _, w := range v.workers {
		count[w.Health]++
	}
	return count[Suspect] <= count[Healthy]
}

func exclusionOf(request *Request, w *Worker, adapter worker.AdapterState) exclusion {
	switch {
	case len(request.Workers) > 0 && !slices.Contains(request.Workers, w.Status.ID):
		return notAsked
	case request.Rank != nil && *request.Rank >= len(w.Ranks):
		return lacksRank
	case slices.Contains(request.Exclude, w.Status.ID):
		return tried
	case w.Health == Ejected && len(request.Exclude) > 0: // a retry there is no better than the answer in hand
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
