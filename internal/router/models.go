package router

import (
	"context"
	"iter"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A model whose last worker left answers 503 for this long, and 404 after that.
const modelRetention = 10 * time.Minute

type model struct {
	name      string
	config    ModelConfig
	created   time.Time
	tokenizer *tokens.Tokenizer
	retire    context.CancelFunc
	weights   recent[string, knownWeights] // by worker id; under Members.mu, as are config and pending
	pending   []pendingStatus

	mu         sync.RWMutex // guards the pool, and its members' fields
	pool       *pool.Pool
	group      monitor.Group
	members    map[string]*member // written under Members.mu too
	byInstance map[uint64]*member
	nextTicked int       // in the pool's workers; for Run's goroutine alone
	departed   []*member // they have left, and still have requests
	emptiedAt  time.Time
}

// locked runs a step under the model's lock, and lets go even if the step panics.
func (m *model) locked(step func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	step()
}

// ensureModel needs s.mu, or a router that is not yet shared.
func (s *Members) ensureModel(name string, aliases []string) *model {
	if m := s.byModel[name]; m != nil {
		return m
	}
	m := &model{name: name, config: s.config.modelFor(name, aliases), created: s.now(), pool: pool.New(s.config.Pool), members: map[string]*member{}}
	m.byInstance = map[uint64]*member{}
	ctx, retire := context.WithCancel(s.background)
	m.retire = retire
	m.tokenizer = tokens.New(ctx, tokens.Config{
		Source: m.config.Source, Limit: s.tokenizing, RenderTimeout: 2 * time.Second,
		HTTP: s.config.HTTP, Start: s.start, Now: s.now, Log: s.config.Log.With(zap.String("model", name)),
		Renderer: func(workers []string, hash uint64) (pool.Decision, error) {
			return m.query(s.now(), &pool.Request{Prompts: []pool.Prompt{{Length: 1}}, Workers: workers, Hash: hash, AnyRole: true})
		},
	})
	s.byModel[name] = m
	return m
}

// SetModels replaces the configured models and their aliases.
func (s *Members) SetModels(models []ModelConfig) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.config.Models = models
	for _, m := range s.byModel {
		info, _ := m.anyWorker()
		m.config = s.config.modelFor(m.name, info.Aliases)
		m.tokenizer.SetSource(m.config.Source)
	}
	for _, configured := range models {
		if configured.Name != "" {
			s.ensureModel(configured.Name, nil)
		}
	}
	s.publishNames()
}

func (c *Config) modelFor(name string, aliases []string) ModelConfig {
	var fallback ModelConfig
	for _, config := range c.Models {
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

// takesRequests needs the model's lock.
func (w *member) takesRequests() bool {
	return !w.Draining && (w.Health == pool.Healthy || w.Health == pool.Suspect)
}

// openTo yields the workers that a request could go to now. It needs the model's lock.
func (m *model) openTo(request *Request) iter.Seq[*member] {
	return func(yield func(*member) bool) {
		if request.Pin != "" {
			if w := m.members[m.pinnedID(request.Pin)]; w != nil {
				yield(w)
			}
			return
		}
		asked := pool.NewIDs(request.Workers...)
		for _, w := range m.members {
			if w.takesRequests() && (len(request.Workers) == 0 || asked.Has(w.id)) && !yield(w) {
				return
			}
		}
	}
}

// workersFor lists the ids of the workers that a request could go to now.
func (m *model) workersFor(request *Request) (ids []string) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for w := range m.openTo(request) {
		ids = append(ids, w.id)
	}
	return ids
}

func (m *model) hasLoaded(engineName string) bool {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for w := range m.pool.WorkersWith(engineName) {
		if w.Adapter(engineName).State == worker.AdapterReady {
			return true
		}
	}
	return false
}

func (m *model) query(now time.Time, request *pool.Request) (pool.Decision, error) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.pool.Query(now, request)
}

// retireIfUnused needs s.mu.
func (s *Members) retireIfUnused(now time.Time, m *model) {
	if len(m.members) == 0 && m.config.Name != m.name && now.Sub(m.emptiedAt) > modelRetention {
		m.retire()
		delete(s.byModel, m.name)
		s.publishNames()
	}
}
