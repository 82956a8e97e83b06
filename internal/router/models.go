package router

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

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
	onTrial        atomic.Bool  // an engine is being tried, to see whether it renders at all
	complaints     rate.Sometimes

	mu        sync.RWMutex // guards the pool, and its members' fields
	pool      *pool.Pool
	members   map[string]*member
	emptiedAt time.Time
	seeksHint bool // an encoder has yet to be looked for, where a worker points
}

// locked runs a step under the model's lock, and lets go even if the step panics.
func (m *model) locked(step func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	step()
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

func oneIf(set bool) int {
	if set {
		return 1
	}
	return 0
}
