package explain

import (
	"cmp"
	"slices"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// Window is how far back summaries and timelines go.
const Window = 10 * time.Minute

const (
	periodSeconds = 20
	periods       = int(Window/time.Second) / periodSeconds
	maxTotals     = 1000
	// A gateway may name any number of tenants. Past so many pairs of model and tenant, the rest count as one.
	maxNames     = 1 << 10
	otherTenants = "(other)"
)

type group struct {
	cause         cause
	model, tenant string
}

type total struct {
	tokens, requests int
	example          string
}

type period struct {
	number                 int64
	requests, promptTokens int
	groups                 map[group]total
}

// totals sums misses over a ring of periods.
type totals struct {
	periods [periods]period
	named   map[Filter]bool
}

// name returns the model and the tenant that a request is counted under.
func (t *totals) name(e *entry) Filter {
	pair := Filter{text(e.model), text(e.tenant)}
	if t.named == nil {
		t.named = map[Filter]bool{}
	}
	if !t.named[pair] && len(t.named) >= maxNames {
		return Filter{pair.Model, otherTenants}
	}
	t.named[pair] = true
	return pair
}

func (t *totals) add(e *entry, pair Filter) {
	number := e.end().Unix() / periodSeconds
	p := &t.periods[number%int64(periods)]
	if p.number != number {
		*p = period{number: number, groups: map[group]total{}}
	}
	p.requests++
	p.promptTokens += e.promptTokens
	for _, m := range e.misses {
		g := group{m.cause, pair.Model, pair.Tenant}
		p.groups[g] = total{p.groups[g].tokens + m.tokens, p.groups[g].requests + 1, e.id}
	}
}

// byCause sums the missed tokens that a filter picks.
func (t *totals) byCause(now time.Time, filter Filter) map[string]int {
	sums := map[string]int{}
	for _, p := range t.periods {
		for g, sum := range p.groups {
			if p.number > now.Unix()/periodSeconds-int64(periods) && filter.Picks(g.model, g.tenant) {
				sums[string(g.cause)] += sum.tokens
			}
		}
	}
	return sums
}

func (t *totals) summarize(now time.Time) *pb.SummarizeMissesResponse {
	var parts []*pb.SummarizeMissesResponse
	for back := range int64(periods) {
		number := now.Unix()/periodSeconds - back
		p := &t.periods[number%int64(periods)]
		if p.number != number {
			continue
		}
		part := &pb.SummarizeMissesResponse{Requests: float64(p.requests), PromptTokens: float64(p.promptTokens)}
		for g, sum := range p.groups {
			part.MissedTokens += float64(sum.tokens)
			part.Totals = append(part.Totals, &pb.MissTotal{
				Cause: string(g.cause), Model: g.model, Tenant: g.tenant,
				Tokens: float64(sum.tokens), Requests: float64(sum.requests), ExampleRequestId: sum.example,
			})
		}
		parts = append(parts, part)
	}
	summary := Merge(parts...)
	summary.Replicas = 1
	return summary
}

// Merge adds up summaries. Each total keeps the example of the first that has one.
func Merge(summaries ...*pb.SummarizeMissesResponse) *pb.SummarizeMissesResponse {
	out := &pb.SummarizeMissesResponse{WindowSeconds: uint32(Window / time.Second)}
	merged := map[group]*pb.MissTotal{}
	for _, s := range summaries {
		out.Replicas += s.Replicas
		out.MissingReplicas += s.MissingReplicas
		out.Requests += s.Requests
		out.PromptTokens += s.PromptTokens
		out.MissedTokens += s.MissedTokens
		for _, t := range s.Totals {
			g := group{cause(t.Cause), t.Model, t.Tenant}
			if merged[g] == nil {
				merged[g] = &pb.MissTotal{Cause: t.Cause, Model: t.Model, Tenant: t.Tenant, ExampleRequestId: t.ExampleRequestId, Advice: advice[g.cause]}
				out.Totals = append(out.Totals, merged[g])
			}
			merged[g].Tokens += t.Tokens
			merged[g].Requests += t.Requests
		}
	}
	slices.SortFunc(out.Totals, func(a, b *pb.MissTotal) int {
		return cmp.Or(cmp.Compare(b.Tokens, a.Tokens), cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.Model, b.Model), cmp.Compare(a.Tenant, b.Tenant))
	})
	out.Totals = out.Totals[:min(len(out.Totals), maxTotals)]
	return out
}
