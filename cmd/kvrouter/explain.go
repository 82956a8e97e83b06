package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

type explainCommand struct {
	RequestID string     `arg:"" optional:"" name:"request-id" help:"The x-request-id of a recent response, or its trace id. Without it, recent misses are summed up."`
	Flags     adminFlags `embed:""`
}

// Run prints one request's account, or the summary.
func (c *explainCommand) Run(ctx context.Context) error {
	if c.RequestID == "" {
		var reply pb.SummarizeMissesResponse
		return c.Flags.show(ctx, http.MethodGet, "/v1/router/misses", nil, &reply, func(t *table) { printMisses(t, &reply) })
	}
	var reply pb.ExplainRequestResponse
	path := "/v1/router/requests/" + url.PathEscape(c.RequestID)
	return c.Flags.show(ctx, http.MethodGet, path, nil, &reply, func(t *table) { printExplanation(t, &reply) })
}

func printMisses(t *table, s *pb.SummarizeMissesResponse) {
	t.line("In the last %d minutes, %.0f requests missed %.0f of %.0f prompt tokens (%.0f%%).",
		s.WindowSeconds/60, s.Requests, s.MissedTokens, s.PromptTokens, 100*s.MissedTokens/max(s.PromptTokens, 1))
	if s.MissingReplicas > 0 {
		t.line("That leaves out %d of %d replicas, which did not answer.", s.MissingReplicas, s.Replicas+s.MissingReplicas)
	}
	if len(s.Totals) == 0 {
		return
	}
	t.line("")
	t.row("CAUSE", "MODEL", "TENANT", "TOKENS", "SHARE", "REQUESTS", "EXAMPLE")
	for _, total := range s.Totals {
		t.row(total.Cause, total.Model, cmp.Or(total.Tenant, "-"), int64(total.Tokens),
			fmt.Sprintf("%.0f%%", 100*total.Tokens/s.MissedTokens), int64(total.Requests), total.ExampleRequestId)
	}
	advised := map[string]bool{}
	for _, total := range s.Totals {
		if total.Advice == "" || advised[total.Cause] {
			continue
		}
		if len(advised) == 0 {
			t.line("")
		}
		advised[total.Cause] = true
		t.line("For %s: %s.", total.Cause, total.Advice)
	}
}

func printExplanation(t *table, e *pb.ExplainRequestResponse) {
	t.row("Request", fmt.Sprintf("%s, to %s at %s, status %d", e.RequestId, e.Endpoint, e.ReceivedAt.AsTime().Local().Format(time.DateTime), e.Status))
	if e.Cut {
		t.row("Failed", "its answer was cut, with the error "+e.ErrorCode)
	}
	if e.Tenant != "" {
		t.row("Tenant", e.Tenant)
	}
	for _, name := range slices.Sorted(maps.Keys(e.Sides)) {
		t.row("Side", e.Sides[name]+", of "+name)
	}
	if e.Attempts > 0 {
		delivered := "not reported"
		if e.DeliveredTokens != nil {
			delivered = fmt.Sprint(*e.DeliveredTokens)
		}
		t.row("Model", e.Model)
		t.row("Worker", fmt.Sprintf("%s (rank %d, %s), on attempt %d", e.WorkerId, e.DpRank, e.Mode, e.Attempts))
		if e.PrefillWorkerId != "" {
			t.row("Prefill", fmt.Sprintf("%s (rank %d), whose tokens follow", e.PrefillWorkerId, e.PrefillDpRank))
		}
		describeAttempts(t, e.AttemptDetails)
		describePulls(t, e.AttemptDetails)
		t.row("Tokens", fmt.Sprintf("prompt %d, available %d, predicted %d, delivered %s", e.PromptTokens, e.AvailableTokens, e.PredictedTokens, delivered))
	}
	t.row("Time", timings(e))
	t.row("Cause", e.Cause+": "+e.Summary)
	if e.Advice != "" {
		t.row("What helps", e.Advice)
	}
	if len(e.Misses) > 0 {
		t.line("")
		t.row("FROM TOKEN", "MISSED", "CAUSE", "DETAIL")
		for _, m := range e.Misses {
			t.row(m.FromToken, m.Tokens, m.Cause, m.Detail)
		}
	}
	printCandidates(t, "CANDIDATE", e.Candidates)
	printCandidates(t, "FOR PREFILL", e.PrefillCandidates)
	for _, problem := range e.Problems {
		t.line("")
		t.line("%s had %s: %s", cmp.Or(e.PrefillWorkerId, e.WorkerId), problem.Kind, problem.Cause)
		t.line("  Fix: %s", problem.Fix)
	}
}

func printCandidates(t *table, title string, candidates []*pb.ExplainedCandidate) {
	if len(candidates) == 0 {
		return
	}
	t.line("")
	t.row(title, "RANK", "CACHED", "QUEUE", "PREFILL", "DECODE", "ADAPTER", "TRANSFER", "COST")
	for _, c := range candidates {
		t.row(c.WorkerId, c.DpRank, c.CachedTokens, whole(c.QueueCost), whole(c.PrefillCost), whole(c.DecodeCost), whole(c.AdapterCost),
			whole(c.TransferCost), whole(c.Cost))
	}
}

func timings(e *pb.ExplainRequestResponse) string {
	text := fmt.Sprintf("queued %.1f ms, ", 1000*e.QueuedSeconds)
	if e.HeldSeconds > 0 {
		text += fmt.Sprintf("of which %.1f ms held until a cache had room for its run, ", 1000*e.HeldSeconds)
	}
	if e.FirstTokenSeconds > 0 {
		text += fmt.Sprintf("first token at %.1f ms, ", 1000*e.FirstTokenSeconds)
	}
	return text + fmt.Sprintf("done at %.1f ms", 1000*e.DurationSeconds)
}

func whole(cost float64) string { return fmt.Sprintf("%.0f", cost) }

// describeAttempts prints nothing for a request whose one attempt was served whole.
func describeAttempts(t *table, attempts []*pb.ExplainedAttempt) {
	if len(attempts) == 1 && attempts[0].Outcome == "served" && attempts[0].Prefill == nil {
		return
	}
	for i, a := range attempts {
		text := fmt.Sprintf("%s on %s, from %.3f s to %.3f s", a.Outcome, a.WorkerId, a.SentSeconds, a.EndedSeconds)
		if a.Status > http.StatusOK {
			text += fmt.Sprint(", with status ", a.Status)
		}
		if leg := a.Prefill; leg != nil {
			text += fmt.Sprintf("; its prefill was %s on %s, from %.3f s to %.3f s", leg.Outcome, leg.WorkerId, leg.SentSeconds, leg.EndedSeconds)
		}
		if a.IsPrefill {
			text += "; the prefill leg of a split"
		}
		if a.Resumed {
			text += "; it resumed the stream"
		}
		if a.Trial {
			text += "; a trial of an ejected worker"
		}
		if a.Ejected {
			text += "; the worker was ejected for it"
		}
		t.row(fmt.Sprint("Attempt ", i+1), text)
	}
}

func describePulls(t *table, attempts []*pb.ExplainedAttempt) {
	for _, a := range attempts {
		if p := a.Pull; p != nil {
			t.row("Pull", fmt.Sprintf("%s: %d of %d tokens, from %s to %s", p.Outcome, p.DeliveredTokens, p.Tokens, p.WorkerId, a.WorkerId))
		}
	}
}
