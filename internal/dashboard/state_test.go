package dashboard

import (
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

func TestChoosingAModelHidesTheRolloutsOfOthers(t *testing.T) {
	adapters := []lora.Adapter{{Version: lora.Version{Name: "sql", BaseModel: "small"}, Canary: &lora.Canary{Percent: 10}}}
	aliases := []lora.Alias{
		{Name: "to-sql", Targets: []lora.Target{{Model: "sql", Weight: 1}}},
		{Name: "to-big", Targets: []lora.Target{{Model: "big", Weight: 1}}},
	}
	for model, want := range map[string][]string{"": {"sql", "sql", "to-sql", "to-big"}, "small": {"sql", "sql", "to-sql"}, "big": {"to-big"}} {
		var got []string
		for _, row := range sideRows(adapters, aliases, nil, explain.Filter{Model: model}) {
			got = append(got, row.Name)
		}
		if !slices.Equal(got, want) {
			t.Errorf("with the model %q chosen, the rows are of %q, want %q", model, got, want)
		}
	}
}

func TestPreloadedAdaptersOfOneNameAreCountedByModel(t *testing.T) {
	workers := make([]router.WorkerState, 3)
	for i, model := range []string{"small", "big", "big"} {
		workers[i].Model, workers[i].Adapters = model, []worker.Adapter{{EngineName: "sql", State: worker.AdapterReady}}
	}
	var s state
	s.addAdapters(nil, workers, explain.Filter{})
	if want := []adapterRow{{Name: "sql", Model: "big", Ready: 2}, {Name: "sql", Model: "small", Ready: 1}}; !slices.Equal(s.Adapters, want) {
		t.Errorf("got %+v, want %+v", s.Adapters, want)
	}
}
