package dashboard

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// The page is polled every second, so its lists are cut short.
const (
	maxWorkers  = 256
	maxAdapters = 100
	maxRequests = 12
	maxUsage    = 100
)

// state is what the page shows. It is no public API.
type state struct {
	Ready     bool   `json:"ready"`
	Readiness string `json:"readiness"`
	Replica   string `json:"replica"`
	Peers     int    `json:"peers"`
	Policy    string `json:"policy"`
	Open      int    `json:"open_requests"`
	Queued    int    `json:"queued_requests"`

	Timeline explain.Timeline   `json:"timeline"`
	Misses   map[string]float64 `json:"misses"` // tokens by cause

	WorkerCount  int          `json:"worker_count"`
	HealthyCount int          `json:"healthy_count"`
	ExactCount   int          `json:"exact_count"`
	Workers      []workerRow  `json:"workers,omitempty"`
	AdapterCount int          `json:"adapter_count"`
	Adapters     []adapterRow `json:"adapters,omitempty"`
	Requests     []requestRow `json:"requests,omitempty"`

	UsageCount int   `json:"usage_count"`
	Usage      []any `json:"usage,omitempty"`
}

type workerRow struct {
	ID             string       `json:"id"`
	URL            string       `json:"url"`
	Model          string       `json:"model"`
	Engine         string       `json:"engine"`
	Mode           worker.Mode  `json:"mode"`
	Healthy        bool         `json:"healthy"`
	Draining       bool         `json:"draining"`
	Requests       int          `json:"requests"`
	CachedTokens   int          `json:"cached_tokens"`
	CapacityTokens int          `json:"capacity_tokens"`
	Adapters       int          `json:"adapters"`
	Problems       []problemRow `json:"problems,omitempty"`
}

type problemRow struct {
	Kind  worker.ProblemKind `json:"kind"`
	Cause string             `json:"cause"`
	Fix   string             `json:"fix"`
}

type adapterRow struct {
	Name    string `json:"name"`
	Model   string `json:"model"`
	Digest  string `json:"digest"` // empty if the engines came with it
	Ready   int    `json:"ready"`  // these three count workers
	Loading int    `json:"loading"`
	Failed  int    `json:"failed"`
	Error   string `json:"error"`
}

type requestRow struct {
	ID           string    `json:"id"`
	Time         time.Time `json:"time"`
	Model        string    `json:"model"`
	Tenant       string    `json:"tenant"`
	Worker       string    `json:"worker"`
	Status       uint32    `json:"status"`
	PromptTokens uint32    `json:"prompt_tokens"`
	MissedTokens uint32    `json:"missed_tokens"`
	FirstToken   float64   `json:"first_token_seconds"`
	Cause        string    `json:"cause"`
}

func (d Dashboard) state(now time.Time) state {
	s := state{
		Replica: d.Router.Replica(), Peers: len(d.Router.Peers()), Policy: d.Policy, Open: d.Router.OpenReservations(),
		Timeline: d.History.Timeline(now, explain.Filter{}), Misses: map[string]float64{},
	}
	s.Ready, s.Readiness = d.Router.Ready()
	for _, pool := range d.Router.Pools() {
		s.Queued += pool.Queued
	}
	for _, total := range d.History.Summary(now).Totals {
		s.Misses[total.Cause] += total.Tokens
	}
	for _, r := range d.History.Recent(maxRequests, explain.Filter{}, false) {
		s.Requests = append(s.Requests, requestRow{
			ID: r.RequestId, Time: r.ReceivedAt.AsTime(), Model: r.Model, Tenant: r.Tenant, Worker: r.WorkerId, Status: r.Status,
			PromptTokens: r.PromptTokens, MissedTokens: r.MissedTokens, FirstToken: r.FirstTokenSeconds, Cause: r.Cause,
		})
	}
	usage := d.Usage()
	s.UsageCount, s.Usage = len(usage), usage[:min(len(usage), maxUsage)]
	workers := d.Router.Workers()
	s.addAdapters(d.Catalog.List(), workers)
	s.addWorkers(workers)
	return s
}

// addWorkers puts first those that need attention, so that no cut hides one.
func (s *state) addWorkers(workers []router.WorkerState) {
	var fine []workerRow
	for _, w := range workers {
		row := workerRow{
			ID: w.ID, URL: w.URL, Model: w.Model, Engine: w.Engine, Mode: w.Mode, Healthy: w.Healthy, Draining: w.Draining,
			Requests: w.OwnRequests + w.PeerRequests, Adapters: len(w.ReadyAdapters()),
			CachedTokens: w.CachedBlocks * w.BlockSize, CapacityTokens: w.CacheBlocks * w.Ranks * w.BlockSize,
		}
		for _, p := range w.Problems {
			row.Problems = append(row.Problems, problemRow(p))
		}
		if w.Healthy {
			s.HealthyCount++
		}
		if w.Mode == worker.Exact {
			s.ExactCount++
		}
		if w.Healthy && len(w.Problems) == 0 {
			fine = append(fine, row)
		} else {
			s.Workers = append(s.Workers, row)
		}
	}
	s.WorkerCount, s.Workers = len(workers), append(s.Workers, fine...)[:min(len(workers), maxWorkers)]
}

func (s *state) addAdapters(registered []lora.Version, workers []router.WorkerState) {
	rows := map[string]*adapterRow{} // by engine-side name
	for _, version := range registered {
		rows[version.EngineName()] = &adapterRow{Name: version.Name, Model: version.BaseModel, Digest: version.Digest}
	}
	for _, w := range workers {
		for _, adapter := range w.Adapters {
			row := rows[adapter.EngineName]
			if row == nil && lora.IsEngineName(adapter.EngineName) {
				continue // an old version on its way out
			} else if row == nil {
				row = &adapterRow{Name: adapter.EngineName, Model: w.Model}
				rows[adapter.EngineName] = row
			}
			row.count(adapter)
		}
	}
	for _, row := range rows {
		s.Adapters = append(s.Adapters, *row)
	}
	slices.SortFunc(s.Adapters, func(a, b adapterRow) int {
		return cmp.Or(cmp.Compare(b.Failed, a.Failed), cmp.Compare(b.Ready, a.Ready), cmp.Compare(a.Name, b.Name))
	})
	s.AdapterCount, s.Adapters = len(rows), s.Adapters[:min(len(rows), maxAdapters)]
}

func (r *adapterRow) count(adapter worker.Adapter) {
	switch adapter.State {
	case worker.AdapterReady:
		r.Ready++
	case worker.AdapterLoading:
		r.Loading++
	case worker.AdapterFailed:
		r.Failed, r.Error = r.Failed+1, adapter.Error
	}
}
