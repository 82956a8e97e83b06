package dashboard

import (
	"cmp"
	"context"
	"maps"
	"net/url"
	"slices"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/explain"
)

// The page is polled every second, so its lists are cut short. Each is filtered and sorted first.
const (
	maxWorkers       = 256
	maxProblemGroups = 20
	maxGroupWorkers  = 50
	maxAdapters      = 100
	maxSides         = 100
	maxRequests      = 12
	maxTenants       = 100
	maxUsage         = 100
)

func cut[T any](list []T, most int) []T { return list[:min(len(list), most)] }

// state is what the page shows. It is no public API.
type state struct {
	Headline headline `json:"headline"`
	Replica  string   `json:"replica"`
	Peers    int      `json:"peers"`
	Policy   string   `json:"policy"`
	// These can be chosen. All that follows is of the model that is, and its traffic of the tenant too.
	ModelNames  []string `json:"model_names"`
	TenantNames []string `json:"tenant_names"`

	Fleet           fleetCounts     `json:"fleet"`
	Problems        []*problemGroup `json:"problems,omitempty"`
	MatchingWorkers int             `json:"matching_workers"`
	Workers         []workerRow     `json:"workers,omitempty"`
	AdapterCount    int             `json:"adapter_count"`
	Adapters        []adapterRow    `json:"adapters,omitempty"`

	Sides       []sideRow        `json:"sides,omitempty"`
	Timeline    explain.Timeline `json:"timeline"`
	RateSeconds float64          `json:"rate_seconds"`
	Models      []modelRow       `json:"models,omitempty"`
	TenantCount int              `json:"tenant_count"`
	Misses      []missRow        `json:"misses"`
	Requests    []requestRow     `json:"requests,omitempty"`
	UsageCount  int              `json:"usage_count"`
	Usage       []call.UsageRow  `json:"usage,omitempty"`
}

type workerRow struct {
	*pb.Worker
	Health       string `json:"health"`
	AdapterCount int    `json:"adapter_count"`
}

type modelRow struct {
	explain.Total
	Fleet fleetCounts `json:"fleet"`
}

type missRow struct {
	Cause  string `json:"cause"`
	Tokens int    `json:"tokens"`
	Advice string `json:"advice"`
}

type requestRow struct {
	ID           string    `json:"id"`
	Time         time.Time `json:"time"`
	Model        string    `json:"model"`
	Tenant       string    `json:"tenant"`
	Worker       string    `json:"worker"`
	Status       uint32    `json:"status"`
	Cut          bool      `json:"cut"`
	PromptTokens uint32    `json:"prompt_tokens"`
	MissedTokens uint32    `json:"missed_tokens"`
	FirstToken   float64   `json:"first_token_seconds"`
	Cause        string    `json:"cause"`
	Notes        []string  `json:"notes"` // what was unusual in how it was served
}

// state takes the choices that the page keeps in its address.
func (d Dashboard) state(ctx context.Context, now time.Time, choices url.Values) (*state, error) {
	listed, err := d.API.ListWorkers(ctx, &pb.ListWorkersRequest{})
	if err != nil {
		return nil, err
	}
	filter := explain.Filter{Model: choices.Get("model"), Tenant: choices.Get("tenant")}
	byModel := countByModel(listed.Workers, d.Router.Pools())
	_, readiness := d.Router.Ready()
	s := &state{
		Headline: headlineOf(byModel, readiness, listed.RouterProblems),
		Replica:  d.Router.Replica(), Peers: len(d.Router.Peers()), Policy: d.Policy, ModelNames: slices.Sorted(maps.Keys(byModel)),
	}
	workers := slices.DeleteFunc(listed.Workers, func(w *pb.Worker) bool { return !filter.PicksModel(w.Model) })
	s.Problems = groupProblems(explain.PickWorkers(workers, "", "state"), listed.RouterProblems)
	s.addWorkers(explain.PickWorkers(workers, choices.Get("workers"), choices.Get("sort")))
	adapters := d.Catalog.Adapters()
	s.addAdapters(adapters, d.Router.Workers(), filter)
	s.Sides = sideRows(adapters, d.Aliases.List(), d.Router.Sides.Totals(), filter)
	s.addTraffic(d.History, now, filter)
	s.addModels(byModel, filter)
	s.addRequests(d.History.Recent(maxRequests, filter, choices.Get("requests") == "failed"))
	s.addUsage(d.Usage(), filter)
	return s, nil
}

func (s *state) addWorkers(workers []*pb.Worker) {
	s.MatchingWorkers = len(workers)
	for _, w := range cut(workers, maxWorkers) {
		s.Workers = append(s.Workers, workerRow{w, explain.Health(w), len(w.Adapters)})
		w.Adapters = nil // there may be thousands
	}
}

func (s *state) addTraffic(history *explain.History, now time.Time, filter explain.Filter) {
	s.Timeline, s.RateSeconds = history.Timeline(now, filter), explain.RateWindow.Seconds()
	s.TenantCount, s.Timeline.Tenants = len(s.Timeline.Tenants), cut(s.Timeline.Tenants, maxTenants)
	for cause, tokens := range history.MissedTokens(now, filter) {
		s.Misses = append(s.Misses, missRow{cause, tokens, explain.Advice(cause)})
	}
	slices.SortFunc(s.Misses, func(a, b missRow) int { return cmp.Or(cmp.Compare(b.Tokens, a.Tokens), cmp.Compare(a.Cause, b.Cause)) })
}

// addModels has a row for each model with workers or with traffic. Those with the most workers out of service come first.
func (s *state) addModels(byModel map[string]fleetCounts, filter explain.Filter) {
	traffic := map[string]explain.Total{}
	for model := range byModel {
		if filter.PicksModel(model) {
			traffic[model] = explain.Total{Name: model}
		}
	}
	for _, total := range s.Timeline.Models {
		traffic[total.Name] = total
	}
	for model, total := range traffic {
		s.Fleet.add(byModel[model])
		s.Models = append(s.Models, modelRow{total, byModel[model]})
	}
	out := func(m modelRow) int { return m.Fleet.Workers - m.Fleet.Healthy }
	slices.SortFunc(s.Models, func(a, b modelRow) int { return cmp.Or(cmp.Compare(out(b), out(a)), cmp.Compare(a.Name, b.Name)) })
}

func (s *state) addRequests(recent []*pb.ExplainRequestResponse) {
	for _, r := range recent {
		row := requestRow{
			ID: r.RequestId, Time: r.ReceivedAt.AsTime(), Model: r.Model, Tenant: r.Tenant, Worker: r.WorkerId, Status: r.Status, Cut: r.Cut,
			PromptTokens: r.PromptTokens, MissedTokens: r.MissedTokens, FirstToken: r.FirstTokenSeconds, Cause: r.Cause,
		}
		if slices.ContainsFunc(r.AttemptDetails, (*pb.ExplainedAttempt).GetResumed) {
			row.Notes = append(row.Notes, "resumed")
		} else if r.Attempts > 1 {
			row.Notes = append(row.Notes, "retried")
		}
		if r.PrefillWorkerId != "" {
			row.Notes = append(row.Notes, "split")
		}
		s.Requests = append(s.Requests, row)
	}
}

func (s *state) addUsage(usage []call.UsageRow, filter explain.Filter) {
	for _, row := range usage {
		s.TenantNames = append(s.TenantNames, row.Tenant)
	}
	slices.Sort(s.TenantNames)
	s.TenantNames = slices.Compact(s.TenantNames)
	usage = slices.DeleteFunc(usage, func(row call.UsageRow) bool { return !filter.Picks(row.Model, row.Tenant) })
	s.UsageCount, s.Usage = len(usage), cut(usage, maxUsage)
}
