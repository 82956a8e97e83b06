package explain

import (
	"cmp"
	"math"
	"net/http"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// An entry is what is kept of one request. It never changes once it is in the history.
type entry struct {
	id, name, model, tenant, code      string
	traceID                            string
	endpoint                           openai.Endpoint
	status                             int
	cut, resumed                       bool
	attempts                           []call.AttemptRecord
	start                              time.Time
	queued, held, firstToken, duration time.Duration

	sides       map[string]string
	chosen      pool.Candidate
	candidates  []pool.Candidate
	mode        worker.Mode
	problems    []worker.Problem
	tokenSource tokens.Source
	decode      *decodeLeg // nil unless it was split; the fields above are then of its prefill leg

	computed, reported                             bool
	promptTokens, availableTokens, deliveredTokens int
	misses                                         []miss
	// scale is how many of the engine's tokens each of the router's stands for. It is 1 unless the router went by bytes.
	scale float64
}

type decodeLeg struct {
	chosen     pool.Candidate
	candidates []pool.Candidate
}

func newEntry(r *call.Record) *entry {
	e := &entry{
		id: r.ID, name: strings.Clone(r.Name), model: cmp.Or(r.Model, r.PlannedModel), tenant: r.Tenant, code: r.Code,
		endpoint: r.Endpoint, status: r.Status, cut: r.IsCut(), resumed: r.Resumes() > 0, attempts: r.Attempts, sides: r.SidesByName(),
		traceID: r.TraceID, start: r.Start, queued: r.Queued, held: r.Held, firstToken: r.FirstToken, duration: r.Duration,
		chosen: r.Candidate, candidates: r.Candidates, mode: r.Mode, problems: r.Problems, tokenSource: r.TokenSource,
		computed: r.Computed(), promptTokens: r.PromptTokens, availableTokens: r.AvailableTokens, scale: 1,
	}
	if r.Usage.HasPrompt && r.Usage.Prompt > 0 {
		e.promptTokens = r.Usage.Prompt
		// A request that continues a stored response is longer than its bytes, but not in proportion to them.
		if r.TokenSource == tokens.FromBytes && len(r.Tokens) > 0 && r.PromptTokens <= len(r.Tokens)+1 {
			e.scale = float64(e.promptTokens) / float64(r.PromptTokens)
		}
	}
	// Of a batch, an engine reports one prompt's cached tokens.
	e.reported = r.Usage.HasCached && !r.Batch
	if e.reported {
		e.deliveredTokens = max(r.Usage.Cached, 0)
	}
	return e
}

func (e *entry) end() time.Time { return e.start.Add(e.duration) }

// failed leaves out what is the client's own fault.
func (e *entry) failed() bool {
	return e.cut || e.status >= http.StatusInternalServerError || e.status == http.StatusTooManyRequests
}

func (e *entry) inEngineTokens(count int) int { return int(math.Round(float64(count) * e.scale)) }

// reused is the engine's figure, or else the prediction.
func (e *entry) reused() int {
	if e.reported {
		return min(e.deliveredTokens, e.promptTokens)
	}
	return min(e.inEngineTokens(e.chosen.CachedTokens), e.promptTokens)
}

// text makes a client's bytes fit for protobuf.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

func (e *entry) describe() *pb.ExplainRequestResponse {
	out := &pb.ExplainRequestResponse{
		RequestId: e.id, ReceivedAt: timestamppb.New(e.start), Model: text(e.name), Tenant: text(e.tenant), Endpoint: string(e.endpoint),
		Status: uint32(e.status), ErrorCode: e.code, Attempts: uint32(len(e.attempts)),
		WorkerId: e.chosen.Worker, DpRank: uint32(e.chosen.Rank), Mode: string(e.mode), TokenSource: string(e.tokenSource),
		PromptTokens: uint32(e.promptTokens), AvailableTokens: uint32(e.inEngineTokens(e.availableTokens)),
		PredictedTokens: uint32(e.inEngineTokens(e.chosen.CachedTokens)), Cut: e.cut,
		QueuedSeconds: e.queued.Seconds(), FirstTokenSeconds: e.firstToken.Seconds(), DurationSeconds: e.duration.Seconds(),
		HeldSeconds: e.held.Seconds(), Problems: Problems(e.problems), Sides: e.sides,
	}
	if e.reported {
		out.DeliveredTokens = new(uint32(e.deliveredTokens))
	}
	for i := range e.attempts {
		out.AttemptDetails = append(out.AttemptDetails, describeAttempt(&e.attempts[i]))
	}
	out.Candidates = e.describeCandidates(e.candidates)
	if leg := e.decode; leg != nil {
		out.PrefillWorkerId, out.PrefillDpRank, out.PrefillCandidates = out.WorkerId, out.DpRank, out.Candidates
		out.WorkerId, out.DpRank, out.Candidates = leg.chosen.Worker, uint32(leg.chosen.Rank), e.describeCandidates(leg.candidates)
	}
	for _, m := range e.misses {
		described := &pb.Miss{
			Cause: string(m.cause), FromToken: uint32(m.from), Tokens: uint32(m.tokens), WorkerId: m.worker,
			Detail: text(e.words(m)), Advice: advice[m.cause],
		}
		if m.timed {
			described.EvictedSecondsAgo = new(m.age.Seconds())
		}
		out.Misses, out.MissedTokens = append(out.Misses, described), out.MissedTokens+uint32(m.tokens)
	}
	out.Cause, out.Summary = e.verdict(out.Misses)
	out.Advice = Advice(out.Cause)
	return out
}

func describeAttempt(a *call.AttemptRecord) *pb.ExplainedAttempt {
	out := &pb.ExplainedAttempt{
		WorkerId: a.Worker, DpRank: uint32(a.Rank), Outcome: a.Verdict.String(), Status: uint32(a.Status),
		Resumed: a.Resumed, Trial: a.Trial, Ejected: a.Ejected,
		SentSeconds: a.Sent.Seconds(), FirstTokenSeconds: a.FirstToken.Seconds(), EndedSeconds: a.Ended.Seconds(),
		IsPrefill: a.IsPrefill,
	}
	if a.Prefill != nil {
		out.Prefill = describeAttempt(a.Prefill)
	}
	if pull := &a.Pull; pull.Source != "" {
		out.Pull = &pb.ExplainedPull{
			WorkerId: pull.Source, DpRank: uint32(pull.Rank), Outcome: string(pull.Outcome),
			Tokens: uint32(pull.Tokens), DeliveredTokens: uint32(pull.Delivered),
		}
	}
	return out
}

func (e *entry) describeCandidates(candidates []pool.Candidate) (out []*pb.ExplainedCandidate) {
	for _, c := range candidates {
		out = append(out, &pb.ExplainedCandidate{
			WorkerId: c.Worker, DpRank: uint32(c.Rank), CachedTokens: uint32(e.inEngineTokens(c.CachedTokens)), Cost: c.Cost.Total(),
			QueueCost: c.Cost.Queue, PrefillCost: c.Cost.Prefill, DecodeCost: c.Cost.Decode, AdapterCost: c.Cost.Adapter,
			TransferCost: c.Cost.Transfer,
		})
	}
	return out
}

// Problems returns a worker's problems as the API shows them.
func Problems(problems []worker.Problem) (described []*pb.Problem) {
	for _, p := range problems {
		described = append(described, &pb.Problem{Kind: string(p.Kind), Cause: p.Cause, Fix: p.Fix})
	}
	return described
}
