package router

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	maxWorkers = 1 << 14
	maxModels  = 1 << 10
	maxRanks   = 1 << 10
)

// Members is the fleet's workers and models, as their agents report them.
type Members struct {
	*environment
	replicas   *Replicas
	evictions  *Evictions
	tokenizing *tokens.Limit

	// These two are read without a lock.
	byID  sync.Map // of *member
	names atomic.Pointer[nameTable]

	// mu orders joins, statuses and departures. Whoever holds it may read any member's status.
	mu        sync.Mutex
	count     int
	byModel   map[string]*model // by canonical name
	ownAgents map[string]bool   // by instance
	lastJoin  time.Time
	absent    *Absent
}

func (s *Members) get(id string) *member {
	w, _ := s.byID.Load(id)
	found, _ := w.(*member)
	return found
}

// Has reports whether a worker has joined. It takes no lock.
func (s *Members) Has(id string) bool { return s.get(id) != nil }

func (s *Members) models() []*model { return s.names.Load().models }

// each reads every member under its model's lock. One that joins or leaves meanwhile may be missed.
func (s *Members) each(read func(*member)) {
	for _, m := range s.models() {
		m.eachUnder(m.mu.RLocker(), read)
	}
}

// eachUnder lets go of the lock after every few members, so that requests do not wait for a whole fleet.
func (m *model) eachUnder(lock sync.Locker, visit func(*member)) {
	const atOnce = 128
	lock.Lock()
	defer lock.Unlock()
	visited := 0
	for _, w := range m.members {
		visit(w)
		if visited++; visited%atOnce == 0 {
			lock.Unlock()
			runtime.Gosched()
			lock.Lock()
		}
	}
}

// Update takes an agent's update, and returns at once. It never creates a worker.
func (s *Members) Update(agent string, update index.Update) {
	if w := s.get(update.Worker); w != nil {
		w.monitor.Working()
		w.post(agent, message{Update: update})
	}
}

// Heartbeat takes a status that came over NATS. The first one makes a worker routable.
func (s *Members) Heartbeat(status worker.Status) { s.admit(status, true) }

// Announce takes a status straight from an agent inside this router, so that its
// worker is served even while NATS is down.
func (s *Members) Announce(status worker.Status) { s.admit(status, false) }

func (s *Members) admit(status worker.Status, overNATS bool) {
	defer s.exitOnPanic()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.background.Err() != nil || !s.isUsable(&status) {
		return
	}
	if !overNATS {
		s.ownAgents[status.Agent] = true
	}
	now, w := s.now(), s.get(status.ID)
	if w != nil && !overNATS {
		w.ownStatus = &status
	}
	if w != nil && !s.believes(now, w, &status, overNATS) {
		return
	}
	if w != nil && !w.Fits(&status) {
		s.remove(w, "it came back as another worker")
		w = nil
	}
	if w == nil {
		w = s.add(now, status)
	}
	if w == nil {
		return
	}
	s.refresh(now, w, status, overNATS)
}

func (s *Members) isUsable(status *worker.Status) bool {
	err := worker.CheckID(status.ID)
	if err == nil {
		_, err = worker.ParseURL(status.URL)
	}
	if err != nil || status.Model == "" || status.BlockSize <= 0 || len(status.Ranks) == 0 || len(status.Ranks) > maxRanks {
		s.log(zap.WarnLevel, "an agent's status is malformed", "worker", status.ID, zap.Error(err))
		return false
	}
	return true
}

// believes picks one agent for each worker. There can be several: each replica that is given the same
// --worker runs its own, and a restarted sidecar's last messages may arrive after its first new one.
func (s *Members) believes(now time.Time, w *member, status *worker.Status, overNATS bool) bool {
	if overNATS && status.Agent == w.Status.Agent {
		return true
	}
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	current, silent := &w.Status, w.monitor.AgentIsSilent(now)
	switch {
	case status.Agent == current.Agent:
		return silent
	case status.URL == current.URL && (status.Poller == worker.StandbyPoller) != (current.Poller == worker.StandbyPoller):
		return current.Poller == worker.StandbyPoller || silent // only the one that polls knows the cache
	case s.ownAgents[current.Agent]:
	case s.ownAgents[status.Agent] || silent:
		return true
	case status.URL == current.URL && !status.InRouter && status.Agent != w.formerAgent:
		return true
	}
	if status.URL != current.URL && w.rival != status.Agent {
		w.rival = status.Agent
		s.log(zap.WarnLevel, "two workers have one id, and the second is ignored while the first lives; give each its own name=",
			"worker", status.ID, "first", current.URL, "second", status.URL)
	}
	return false
}

// add needs s.mu. It returns nil if the router is full.
func (s *Members) add(now time.Time, status worker.Status) *member {
	if s.count >= maxWorkers || (len(s.byModel) >= maxModels && s.byModel[status.Model] == nil) {
		s.log(zap.WarnLevel, "a worker is ignored, because the router is full", "worker", status.ID, "max_workers", maxWorkers, "max_models", maxModels)
		return nil
	}
	m := s.ensureModel(status.Model, status.Aliases)
	w := &member{environment: s.environment, id: status.ID, model: m, syncs: make([]rankSync, len(status.Ranks))}
	w.sent, w.probeSoon = map[*monitor.Attempt]*Reservation{}, make(chan struct{}, 1)
	interval := s.probeInterval(len(m.members))
	w.watched, w.unwatch = context.WithCancel(s.background)
	w.present, w.leave = context.WithCancel(w.watched)
	m.locked(func() {
		w.Worker = m.pool.Add(status, dialects.Named(status.Engine))
		w.tokens = m.tokenizer.Join(&status, w.Addressing)
		w.monitor = monitor.New(now, w.Worker, &m.group, monitor.Surroundings{LastEviction: s.evictions.Last, MayRender: w.tokens.MayRender})
		for _, rank := range w.Ranks {
			rank.Follower.Watch(s.evictions.note)
		}
		w.probesSeldom = interval > s.config.ProbeInterval
		m.members[w.id], m.byInstance[w.InstanceID] = w, w
		s.byID.Store(w.id, w) // first, or a drain or a load that came in between would never reach it
		s.replicas.applyTo(w)
	})
	s.absent.joined(now, &status)
	s.count, s.lastJoin = s.count+1, now
	if len(m.members) == 1 || !s.names.Load().lists(m, &status) {
		s.publishNames()
	}
	s.start(func() { w.probe(status.URL, interval) })
	s.log(zap.InfoLevel, "worker joined", "worker", w.id, "url", status.URL, "model", status.Model, "engine", status.Engine, "block_size", status.BlockSize)
	return w
}
