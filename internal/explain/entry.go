package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// An entry is what is kept of one request. It never changes once it is in the history.
type entry struct {
	id, name, model, tenant, code string
	endpoint                      openai.Endpoint
	status, attempts              int
	start                         time.Time
	queued, firstToken, duration  time.Duration

	chosen      pool.Candidate
	candidates  []pool.Candidate
	mode        worker.Mode
	problems    []worker.Problem
	tokenSource router.TokenSource

	computed, reported                             bool
	promptTokens, availableTokens, deliveredTokens int
	misses                                         []miss
}

func newEntry(r *router.Record) *entry {
	e := &entry{
		id: r.ID, name: strings.Clone(r.Name), model: r.Model, tenant: r.Tenant, code: r.Code,
		endpoint: r.Endpoint, status: r.Status, attempts: r.Attempts,
		start: r.Start, queued: r.Queued, firstToken: r.FirstToken, duration: r.Duration,
		chosen: r.Candidate, candidates: r.Candidates, mode: r.Mode, problems: r.Problems, tokenSource: r.TokenSource,
		computed: r.Computed(), promptTokens: r.PromptTokens, availableTokens: r.AvailableTokens,
	}
	if r.Usage.HasPrompt && r.Usage.Prompt > 0 {
		e.promptTokens = r.Usage.Prompt
	}
	// Of a batch, an engine reports one prompt's cached tokens.
	if e.reported = r.Usage.HasCached && !r.Batch; e.reported {
		e.deliveredTokens = max(r.Usage.Cached, 0)
	}
	return e
}

func (e *entry) end() time.Time { return e.start.Add(e.duration) }

// reused is the engine's figure, or else the prediction.
func (e *entry) reused() int {
	if e.reported {
		return min(e.deliveredTokens, e.promptTokens)
	}
	return min(e.chosen.CachedTokens, e.promptTokens)
}

// text makes a client's bytes fit for protobuf.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

func (e *entry) describe() *pb.ExplainRequestResponse {
	out := &pb.ExplainRequestResponse{
		RequestId: e.id, ReceivedAt: timestamppb.New(e.start), Model: text(e.name), Tenant: text(e.tenant), Endpoint: string(e.endpoint),
		Status: uint32(e.status), ErrorCode: e.code, Attempts: uint32(e.attempts),
		WorkerId: e.chosen.Worker, DpRank: uint32(e.chosen.Rank), Mode: string(e.mode), TokenSource: string(e.tokenSource),
		PromptTokens: uint32(e.promptTokens), AvailableTokens: uint32(e.availableTokens), PredictedTokens: uint32(e.chosen.CachedTokens),
		QueuedSeconds: e.queued.Seconds(), FirstTokenSeconds: e.firstToken.Seconds(), DurationSeconds: e.duration.Seconds(),
		Problems: Problems(e.problems),
	}
	if e.reported {
		out.DeliveredTokens = new(uint32(e.deliveredTokens))
	}
	for _, c := range e.candidates {
		out.Candidates = append(out.Candidates, &pb.ExplainedCandidate{
			WorkerId: c.Worker, DpRank: uint32(c.Rank), CachedTokens: uint32(c.CachedTokens), Cost: c.Cost.Total(),
			QueueCost: c.Cost.Queue, PrefillCost: c.Cost.Prefill, DecodeCost: c.Cost.Decode, AdapterCost: c.Cost.Adapter,
		})
	}
	for _, m := range e.misses {
		described := &pb.Miss{Cause: string(m.cause), FromToken: uint32(m.from), Tokens: uint32(m.tokens), Detail: text(e.words(m)), WorkerId: m.worker}
		if m.timed {
			described.EvictedSecondsAgo = new(m.age.Seconds())
		}
		out.Misses, out.MissedTokens = append(out.Misses, described), out.MissedTokens+uint32(m.tokens)
	}
	out.Cause, out.Summary = e.verdict(out.Misses)
	return out
}

// Problems returns a worker's problems as the API shows them.
func Problems(problems []worker.Problem) (described []*pb.Problem) {
	for _, p := range problems {
		described = append(described, &pb.Problem{Kind: string(p.Kind), Cause: p.Cause, Fix: p.Fix})
	}
	return described
}

func (e *entry) verdict(misses []*pb.Miss) (mainCause, summary string) {
	misses = slices.DeleteFunc(slices.Clone(misses), func(m *pb.Miss) bool { return m.Cause == string(lastBlock) })
	switch {
	case e.attempts == 0:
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
	case cacheSkipped:
		return "the request asks for prompt logprobs or an echo, so the engine computed all of it"
	case lastBlock:
		return "an engine always computes the end of a prompt"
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
