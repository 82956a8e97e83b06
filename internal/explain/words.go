package explain

import (
	"cmp"
	"fmt"
	"slices"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

func (e *entry) verdict(misses []*pb.Miss) (mainCause, summary string) {
	misses = slices.DeleteFunc(slices.Clone(misses), func(m *pb.Miss) bool { return m.Cause == string(lastBlock) })
	switch {
	case len(e.attempts) == 0:
		return "not_served", fmt.Sprintf("it reached no worker: %s", cmp.Or(e.code, fmt.Sprint("status ", e.status)))
	case !e.computed:
		return "not_served", fmt.Sprintf("no prompt is known to have been computed: status %d from %s", e.status, e.endpoint)
	case len(misses) == 0:
		return "none", "all that can be reused was reused"
	}
	largest := slices.MaxFunc(misses, func(a, b *pb.Miss) int { return cmp.Compare(a.Tokens, b.Tokens) })
	return largest.Cause, largest.Detail
}

func (e *entry) words(m miss) string {
	switch m.cause {
	case diverged:
		if e.scale != 1 {
			return fmt.Sprintf("diverged from an earlier prompt at about token %d", m.from)
		}
		return fmt.Sprintf("diverged from an earlier prompt at token %d, or in the block after it", m.from)
	case evicted:
		return evictionWords(m)
	case lostOnLoad:
		return e.tradeWords(m.worker)
	case holderUnavailable:
		return fmt.Sprintf("last served by worker %s, but %s", m.worker, m.note)
	case otherSalt:
		return "seen before, but under another cache salt or tenant"
	case otherAdapterVersion:
		return fmt.Sprintf("seen before, but under another version of the adapter %s", m.note)
	case otherAdapter:
		return fmt.Sprintf("seen before, but for %s, and adapters share no cache with each other or their base model", m.note)
	case workerProblem:
		return fmt.Sprintf("worker %s has the problem %s", m.worker, m.note)
	case notDelivered:
		return fmt.Sprintf("predicted on worker %s and not delivered: %s", m.worker, m.note)
	case pullMissed:
		return fmt.Sprintf("to be pulled from worker %s, which had lost them or could not be reached", m.worker)
	case cacheSkipped:
		return "the request asks for prompt logprobs or an echo, so the engine computed all of it"
	case outsideWindow:
		return fmt.Sprintf("worker %s holds them for full attention, but its hybrid model has no sliding window or state where they end", m.worker)
	case lastBlock:
		return "an engine always computes the end of a prompt"
	case estimated:
		return "the router goes by the prompt's bytes, so it cannot tell why the engine computed these"
	case notTracked:
		return m.note
	}
	if m.from > 0 {
		return fmt.Sprintf("never seen before, from token %d on", m.from)
	}
	return "never seen before"
}

func evictionWords(m miss) string {
	from := ""
	if m.worker != "" {
		from = " from worker " + m.worker
	}
	if m.timed {
		return fmt.Sprintf("evicted%s %.1f seconds before the request", from, m.age.Seconds())
	}
	return fmt.Sprintf("evicted or cleared%s at some time in the %.1f seconds before the request", from, m.age.Seconds())
}

// tradeWords names the cost term by which the holder lost most.
func (e *entry) tradeWords(holder string) string {
	i := slices.IndexFunc(e.candidates, func(c pool.Candidate) bool { return c.Worker == holder && c.CachedTokens == e.availableTokens })
	if i < 0 {
		return "cached on a worker that was too busy to be among the best candidates"
	}
	theirs, ours := e.candidates[i].Cost, e.chosen.Cost
	term, excess := "queue", theirs.Queue-ours.Queue
	if more := theirs.Decode - ours.Decode; more > excess {
		term, excess = "decode", more
	}
	if more := theirs.Adapter - ours.Adapter; more > excess {
		term, excess = "adapter", more
	}
	if excess <= 0 {
		return fmt.Sprintf("cached on worker %s, which the policy passed over", holder)
	}
	return fmt.Sprintf("cached on worker %s, which lost on load: its %s cost was %.0f higher", holder, term, excess)
}
