package router

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// nameTable resolves the names that clients use. It never changes once published.
type nameTable struct {
	models   []*model // in order of name
	base     map[string]*model
	adapters map[string]*model // those that engines came with
	// listed has, for each name, the models whose workers list it. shared has only the names with several, as in a rolling rename.
	listed, shared map[string][]*model
	only           *model // the model that every worker serves; nil if there is none
}

// publishNames needs s.mu. Where two models claim a name, one with workers wins,
// and then the one that has it as its own.
func (s *Members) publishNames() {
	table := &nameTable{base: map[string]*model{}, adapters: map[string]*model{}, listed: map[string][]*model{}}
	table.models = slices.SortedFunc(maps.Values(s.byModel), func(a, b *model) int { return cmp.Compare(a.name, b.name) })
	strength := map[string]int{}
	for _, m := range table.models {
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
			for _, name := range append([]string{m.name}, w.Status.Aliases...) {
				if !slices.Contains(table.listed[name], m) {
					table.listed[name] = append(table.listed[name], m)
				}
			}
			for _, name := range preloadedAdapters(&w.Status) {
				table.adapters[name] = cmp.Or(table.adapters[name], m)
			}
		}
	}
	table.findShared()
	table.findOnly()
	s.names.Store(table)
}

// findShared has a configured alias go wherever its model's name does.
func (t *nameTable) findShared() {
	t.shared = map[string][]*model{}
	for name, m := range t.base {
		models := t.listed[name]
		if models == nil {
			models = t.listed[m.config.Name]
		}
		if len(models) > 1 {
			t.shared[name] = models
		}
	}
}

func (t *nameTable) findOnly() {
	named := map[*model]bool{}
	for _, m := range t.base {
		named[m] = true
	}
	for _, m := range t.models {
		if named[m] && len(named) == max(len(t.shared[m.name]), 1) {
			t.only = m
			return
		}
	}
}

// isListed reports whether workers serve a base model under the name. No alias can take it from them.
func (t *nameTable) isListed(name string) bool { return t.listed[name] != nil }

// sharing returns the models that serve a name, given the one that it resolves to, which may be nil.
func (t *nameTable) sharing(name string, first *model) []*model {
	if models := t.shared[name]; models != nil || first == nil {
		return models
	}
	return []*model{first}
}

// baseName is the name under which an adapter's base model is served: its canonical one, unless several models list the given one.
func (t *nameTable) baseName(baseModel string) string {
	if m := t.baseOf(baseModel); m != nil && t.shared[baseModel] == nil {
		return m.name
	}
	return baseModel
}

// BaseName returns the name to register for an adapter's base model, which may have been given in any spelling.
func (r *Router) BaseName(baseModel string) string { return r.Members.names.Load().baseName(baseModel) }

func (t *nameTable) basesOf(version lora.Version) []*model {
	name := t.baseName(version.BaseModel)
	return t.sharing(name, t.base[name])
}

// modelsOf returns the models that serve a base model or an adapter.
func (r *Router) modelsOf(t *nameTable, name string) []*model {
	if version, ok := r.config.Catalog.Lookup(name); ok && t.base[name] == nil {
		return t.basesOf(version)
	}
	return t.sharing(name, cmp.Or(t.base[name], t.adapters[name]))
}

func preloadedAdapters(status *worker.Status) (names []string) {
	for _, adapter := range status.Adapters {
		if adapter.Digest == "" && adapter.State == worker.AdapterReady && !lora.IsEngineName(adapter.EngineName) {
			names = append(names, adapter.EngineName)
		}
	}
	return names
}

// baseOf finds the model to run an adapter on, or nil.
func (t *nameTable) baseOf(baseModel string) *model {
	if m := t.serving(baseModel); m != nil {
		return m
	}
	// With one model there is nothing to choose, and its agents check the adapter themselves.
	return t.only
}

// serving finds the model that a name, hub id or folder stands for, or nil.
func (t *nameTable) serving(baseModel string) *model {
	if m := t.base[baseModel]; m != nil || baseModel == "" {
		return m
	}
	for _, serves := range []func(worker.Info, string) bool{lora.ServesExactly, lora.Serves} {
		for _, m := range t.models {
			if info, ok := m.anyWorker(); ok && serves(info, baseModel) {
				return m
			}
		}
	}
	return nil
}

// lists reports whether the table already has every name that a worker brings.
func (t *nameTable) lists(m *model, status *worker.Status) bool {
	return !slices.ContainsFunc(status.Aliases, func(name string) bool { return !slices.Contains(t.listed[name], m) }) &&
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
	table := r.Members.names.Load()
	var names, aliases []ModelName
	for _, name := range slices.Sorted(maps.Keys(table.base)) {
		m := table.base[name]
		info, _ := m.anyWorker()
		if described := (ModelName{Name: name, Created: m.created, MaxContext: info.MaxContext}); name == m.name {
			names = append(names, described)
		} else {
			aliases = append(aliases, described)
		}
	}
	names = append(names, aliases...) // clients that take the first entry should get a canonical name
	for _, alias := range r.config.Aliases.List() {
		if table.base[alias.Name] == nil {
			names = append(names, ModelName{Name: alias.Name, Created: alias.Since, MaxContext: r.shortestContext(table, alias)})
		}
	}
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

func (r *Router) shortestContext(table *nameTable, alias lora.Alias) (tokens int) {
	for _, target := range alias.Targets {
		for _, m := range r.modelsOf(table, target.Model) {
			if info, _ := m.anyWorker(); target.Weight > 0 && info.MaxContext > 0 {
				tokens = min(cmp.Or(tokens, info.MaxContext), info.MaxContext)
			}
		}
	}
	return tokens
}

// ModelsKnownToEngines returns every name of a base model, served or only wanted by an adapter, and of the engines' own adapters.
func (r *Router) ModelsKnownToEngines() []string {
	table := r.Members.names.Load()
	names := slices.AppendSeq(slices.Collect(maps.Keys(table.base)), maps.Keys(table.adapters))
	for _, version := range r.config.Catalog.List() {
		if version.BaseModel != "" {
			names = append(names, version.BaseModel)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// AdapterNames returns the public name of each registered adapter, by the lora.Stem of its engine-side names.
func (r *Router) AdapterNames() map[string]string {
	names := map[string]string{}
	for _, version := range r.config.Catalog.List() {
		names[lora.Stem(version.EngineName())] = version.Name
	}
	return names
}

// CheckAdapter refuses an adapter that takes a base model's name, or is meant for a model that is not served. baseModel may be empty.
func (r *Router) CheckAdapter(ctx context.Context, name, baseModel string) error {
	r.AwaitStart(ctx)
	_, isAlias := r.config.Aliases.Lookup(name)
	switch table := r.Members.names.Load(); {
	case table.base[name] != nil:
		return apierror.Invalid("lora_name", "%q is the name of a base model; give the adapter another", name)
	case isAlias:
		return apierror.Invalid("lora_name", "%q is the name of an alias; give the adapter another", name)
	case baseModel != "" && len(table.base) > 0 && table.serving(baseModel) == nil:
		return apierror.Invalid("base_model", "no worker serves the model %q; /v1/models lists those that are served", baseModel)
	}
	return nil
}

// CheckAlias refuses an alias that takes a name from the workers, or gives weight to a target that is not served.
func (r *Router) CheckAlias(ctx context.Context, alias lora.Alias) error {
	r.AwaitStart(ctx)
	if table := r.Members.names.Load(); table.isListed(alias.Name) || table.adapters[alias.Name] != nil {
		return apierror.Invalid("name", "workers serve a model as %q; give the alias another name", alias.Name)
	}
	for _, target := range alias.Targets {
		if _, isAlias := r.config.Aliases.Lookup(target.Model); isAlias || target.Model == alias.Name {
			return apierror.Invalid("targets", "%q is an alias, and a target must be a base model or an adapter", target.Model)
		}
		if target.Weight > 0 && !r.Serves(target.Model) {
			return apierror.Invalid("targets", "no worker serves the model %q; /v1/models lists those that are served", target.Model)
		}
	}
	return nil
}

// Serves reports whether a base model or an adapter has a worker that takes requests.
func (r *Router) Serves(name string) bool {
	return slices.ContainsFunc(r.modelsOf(r.Members.names.Load(), name), func(m *model) bool { return m.workersFor(&Request{}) != nil })
}

// LacksBase is true if models are served, and none of them is one for an adapter with this base model.
func (r *Router) LacksBase(baseModel string) bool {
	table := r.Members.names.Load()
	return len(table.base) > 0 && table.baseOf(baseModel) == nil
}
