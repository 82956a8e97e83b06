package dashboard

import (
	"cmp"
	"slices"

	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

type adapterRow struct {
	Name    string `json:"name"`
	Model   string `json:"model"`
	Digest  string `json:"digest"` // empty if the engines came with it
	Ready   int    `json:"ready"`  // these three count workers
	Loading int    `json:"loading"`
	Failed  int    `json:"failed"`
	Error   string `json:"error"`

	Canary     bool             `json:"canary"`
	MinWorkers int              `json:"min_workers"`
	Problem    lora.ProblemKind `json:"problem"`
}

func (s *state) addAdapters(registered []lora.Adapter, workers []router.WorkerState, filter explain.Filter) {
	// Engines of two models may each have come with an adapter of the same name.
	type key struct{ engineName, preloadedOn string }
	rows := map[key]*adapterRow{}
	for _, a := range registered {
		rows[key{engineName: a.EngineName()}] = &adapterRow{Name: a.Name, Model: a.BaseModel, Digest: a.Digest, MinWorkers: a.MinWorkers, Problem: a.Problem.Kind}
		if c := a.Canary; c != nil {
			rows[key{engineName: c.Version.EngineName()}] = &adapterRow{Name: a.Name, Model: a.BaseModel, Digest: c.Version.Digest, Canary: true}
		}
	}
	for _, w := range workers {
		for _, adapter := range w.Adapters {
			row := cmp.Or(rows[key{engineName: adapter.EngineName}], rows[key{adapter.EngineName, w.Model}])
			if row == nil && lora.IsEngineName(adapter.EngineName) {
				continue // an old version on its way out
			} else if row == nil {
				row = &adapterRow{Name: adapter.EngineName, Model: w.Model}
				rows[key{adapter.EngineName, w.Model}] = row
			}
			row.count(adapter)
		}
	}
	for _, row := range rows {
		if filter.PicksModel(row.Model) {
			s.Adapters = append(s.Adapters, *row)
		}
	}
	slices.SortFunc(s.Adapters, func(a, b adapterRow) int {
		return cmp.Or(cmp.Compare(b.Failed, a.Failed), cmp.Compare(b.Problem, a.Problem), cmp.Compare(b.Ready, a.Ready),
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.Model, b.Model), cmp.Compare(a.Digest, b.Digest))
	})
	s.AdapterCount, s.Adapters = len(s.Adapters), cut(s.Adapters, maxAdapters)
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
