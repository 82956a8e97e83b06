package router

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A model whose last worker left answers 503 for this long, and 404 after that.
const modelRetention = 10 * time.Minute

type model struct {
	name       string
	config     ModelConfig
	created    time.Time
	stopTasks  context.CancelFunc
	background context.Context

	encoder        atomic.Pointer[prompt.Encoder]
	encoderPending atomic.Bool  // the first attempt to load it has not ended
	tokensDiffer   atomic.Bool  // a worker counts other tokens than the encoder does
	renderAfter    atomic.Int64 // Unix nanoseconds before which the engines are not asked to render
	complaints     rate.Sometimes

	mu        sync.RWMutex // guards the pool, and its members' fields
	pool      *pool.Pool
	members   map[string]*member
	emptiedAt time.Time
	seeksHint bool // an encoder has yet to be looked for, where a worker points
}

// nameTable resolves the names that clients use. It never changes once published.
type nameTable struct {
	models   []*model // in order of name
	base     map[string]*model
	adapters map[string]*model // those that engines came with
}

// ensureModel needs r.mu, or a router that is not yet shared.
func (r *Router) ensureModel(name string, aliases []string) *model {
	if m := r.models[name]; m != nil {
		return m
	}
	m := &model{
		name: name, config: r.configFor(name, aliases), created: r.now(), complaints: rate.Sometimes{Interval: 10 * time.Minute},
		pool: pool.New(r.config.Pool), members: map[string]*member{},
	}
	m.background, m.stopTasks = context.WithCancel(r.background)
	r.models[name] = m
	if m.seeksHint = m.config.Source.Tokenizer == ""; !m.seeksHint {
		r.loadEncoder(m, []string{m.config.Source.Tokenizer})
	}
	return m
}

func (r *Router) configFor(name string, aliases []string) ModelConfig {
	var fallback ModelConfig
	for _, config := range r.config.Models {
		if config.Name == name || slices.Contains(config.Aliases, name) || slices.Contains(aliases, config.Name) {
			return config
		}
		if config.Name == "" {
			fallback = config
		}
	}
	return fallback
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

func (m *model) anyWorker() (worker.Info, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if workers := m.pool.Workers(); len(workers) > 0 {
		return workers[0].Status.Info, true
	}
	return worker.Info{}, false
}

// retireIfUnused needs r.membership.
func (r *Router) retireIfUnused(now time.Time, m *model) {
	m.mu.RLock()
	unused := len(m.members) == 0 && m.config.Name != m.name && now.Sub(m.emptiedAt) > modelRetention
	m.mu.RUnlock()
	if unused {
		r.mu.Lock()
		defer r.mu.Unlock()
		m.stopTasks()
		delete(r.models, m.name)
		r.publishNames()
	}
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
		return flag(table.base[b.Name].name == b.Name) - flag(table.base[a.Name].name == a.Name)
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

func flag(set bool) int {
	if set {
		return 1
	}
	return 0
}
