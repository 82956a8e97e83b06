package router

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// nameTable resolves the names that clients use. It never changes once published.
type nameTable struct {
	models   []*model // in order of name
	base     map[string]*model
	adapters map[string]*model // those that engines came with
}

// publishNames needs r.mu. Where two models claim a name, one with workers wins,
// and then the one that has it as its own.
func (r *Router) publishNames() {
	table := &nameTable{base: map[string]*model{}, adapters: map[string]*model{}}
	table.models = slices.SortedFunc(maps.Values(r.models), func(a, b *model) int { return cmp.Compare(a.name, b.name) })
	strength := map[string]int{}
	for _, m := range table.models {
		m.mu.RLock()
		claim := func(names ...string) {
			for _, name := range names {
				claimed := 1 + 2*min(len(m.members), 1)
				if name == m.name {
					claimed++
				}
				if name != "" && claimed > strength[name] {
					table.base[name], strength[name] = m, claimed
				}
			}
		}
		claim(m.name, m.config.Name)
		claim(m.config.Aliases...)
		for _, w := range m.members {
			claim(w.Status.Aliases...)
			for _, name := range preloadedAdapters(&w.Status) {
				table.adapters[name] = cmp.Or(table.adapters[name], m)
			}
		}
		m.mu.RUnlock()
	}
	r.names.Store(table)
}

func preloadedAdapters(status *worker.Status) (names []string) {
	for _, adapter := range status.Adapters {
		if adapter.Digest == "" && adapter.State == worker.AdapterReady && !lora.IsEngineName(adapter.EngineName) {
			names = append(names, adapter.EngineName)
		}
	}
	return names
}

// only returns the one model that clients can name, or nil if there are more or none.
func (t *nameTable) only() *model {
	var only *model
	for _, m := range t.base {
		if only != nil && only != m {
			return nil
		}
		only = m
	}
	return only
}

// baseOf finds the model to run an adapter on, or nil.
func (t *nameTable) baseOf(baseModel string) *model {
	if m := t.serving(baseModel); m != nil {
		return m
	}
	// With one model there is nothing to choose, and its agents check the adapter themselves.
	return t.only()
}

// serving finds the model that a name, hub id or folder stands for, or nil.
func (t *nameTable) serving(baseModel string) *model {
	if m := t.base[baseModel]; m != nil || baseModel == "" {
		return m
	}
	for _, m := range t.models {
		if info, ok := m.anyWorker(); ok && lora.Serves(info, baseModel) {
			return m
		}
	}
	return nil
}

// lists reports whether the table already has every name that a worker brings.
func (t *nameTable) lists(m *model, status *worker.Status) bool {
	return !slices.ContainsFunc(status.Aliases, func(name string) bool { return t.base[name] != m }) &&
		!slices.ContainsFunc(preloadedAdapters(status), func(name string) bool { return t.adapters[name] != m })
}

// ModelName is one name that clients may send as model.
type ModelName struct {
	Name       string
	Parent     string // the base model, if Name is an adapter
	Created    time.Time
	MaxContext int // 0 if unknown
}

// Models lists the base models, their aliases, and then the adapters.
func (r *Router) Models() []ModelName {
	table := r.names.Load()
	var names []ModelName
	for _, name := range slices.Sorted(maps.Keys(table.base)) {
		m := table.base[name]
		info, _ := m.anyWorker()
		names = append(names, ModelName{Name: name, Created: m.created, MaxContext: info.MaxContext})
	}
	// Clients that take the first entry should get a canonical name.
	slices.SortStableFunc(names, func(a, b ModelName) int {
		return oneIf(table.base[b.Name].name == b.Name) - oneIf(table.base[a.Name].name == a.Name)
	})
	adapters := map[string]ModelName{}
	for name, m := range table.adapters {
		adapters[name] = ModelName{Name: name, Parent: m.name, Created: m.created}
	}
	for _, version := range r.config.Catalog.List() {
		if m := table.baseOf(version.BaseModel); m != nil {
			adapters[version.Name] = ModelName{Name: version.Name, Parent: m.name, Created: version.Created}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(adapters)) {
		if table.base[name] == nil {
			names = append(names, adapters[name])
		}
	}
	return names
}

// AdapterNames returns the public name of each registered adapter, by the lora.Stem of its engine-side names.
func (r *Router) AdapterNames() map[string]string {
	names := map[string]string{}
	for _, version := range r.config.Catalog.List() {
		names[lora.Stem(version.EngineName())] = version.Name
	}
	return names
}
