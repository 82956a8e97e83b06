package discovery

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/agent"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	tickInterval = 100 * time.Millisecond
	// joinWait is the longest that a worker is kept in service for a newcomer that may be taking its place.
	joinWait = 3 * time.Second
	// goneAfter is how long a worker that is only left over may fail to answer.
	goneAfter = 3 * time.Second
)

// Agents runs agents, one for each worker id.
type Agents interface {
	// Replace starts a worker's agent, in place of any that has its id.
	Replace(worker.Spec) (*agent.Agent, error)
	Remove(id string) bool
}

// Config configures a Follower.
type Config struct {
	Sources []Source
	// Store holds the workers that were added through the API. Copy may be nil.
	Store Store
	Copy  Copy
	Log   *zap.Logger
}

// Follower keeps an agent running for each worker that a source lists.
type Follower struct {
	sources []Source
	added   *addedWorkers
	log     *zap.Logger
	wake    chan struct{}

	// Start sets these.
	agents    Agents
	hasJoined func(id string) bool

	mu            sync.Mutex
	roster        roster
	settings, api *listing
	entries       map[string]entry // the roster's; replaced, and never changed
	// running is written by one goroutine, which reads it without the lock.
	running map[string]*running
}

type running struct {
	entry
	agent   *agent.Agent // nil if it could not start
	started time.Time
	joined  bool
	// leaving is when the roster first had it drain or leave, while it is kept in service all the same.
	leaving time.Time
}

// NewFollower returns a Follower that does nothing until Start.
func NewFollower(config Config) *Follower {
	f := &Follower{
		sources: config.Sources, log: config.Log, wake: make(chan struct{}, 1), running: map[string]*running{},
		settings: &listing{name: "--worker", deliberate: true}, api: &listing{name: "the admin API", deliberate: true},
	}
	f.roster = roster{f.settings, f.api}
	for _, source := range config.Sources {
		f.roster = append(f.roster, &listing{name: source.Name})
	}
	f.added = newAddedWorkers(config, func(list []endpoint, err error) { f.take(f.api, list, err) })
	return f
}

// Start starts the agents of the workers in the settings. hasJoined tells whether the router can use a worker.
func (f *Follower) Start(agents Agents, hasJoined func(id string) bool, specs []worker.Spec) {
	f.agents, f.hasJoined = agents, hasJoined
	f.SetWorkers(specs)
	f.reconcile(time.Now())
}

// SetWorkers replaces the workers that the settings name.
func (f *Follower) SetWorkers(specs []worker.Spec) {
	list := make([]endpoint, len(specs))
	for i, spec := range specs {
		list[i].spec = spec
	}
	f.take(f.settings, list, nil)
}

// Run follows the sources until ctx ends, and leaves the agents running. Call it after Start.
func (f *Follower) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { f.added.follow(ctx) })
	for i, l := range f.discovered() {
		tasks.Go(func() {
			f.sources[i].follow(ctx, func(list []endpoint, err error) {
				if ctx.Err() == nil {
					f.take(l, list, err)
				}
			})
		})
	}
	for {
		var tick <-chan time.Time
		if waiting := f.reconcile(time.Now()); waiting {
			tick = time.After(tickInterval)
		}
		select {
		case <-ctx.Done():
			return
		case <-tick:
		case <-f.wake:
		}
	}
}

// discovered has a listing for each of the sources.
func (f *Follower) discovered() roster { return f.roster[len(f.roster)-len(f.sources):] }

func (f *Follower) locked(step func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	step()
}

func (f *Follower) take(l *listing, list []endpoint, err error) {
	var before, after error
	f.locked(func() {
		before = l.failure
		if l.take(list, err) {
			f.rosterChanged()
		}
		after = l.failure
	})
	switch source := zap.String("source", l.name); {
	case after == nil && before != nil:
		f.log.Info("a source of workers answers again", source)
	case after != nil && (before == nil || errors.Is(before, errEmpty) != errors.Is(after, errEmpty)):
		f.log.Warn("a source of workers gives no list; those that still answer stay", source, zap.Error(after))
	}
}

// rosterChanged needs the lock.
func (f *Follower) rosterChanged() {
	f.entries = f.roster.entries()
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

// reconcile starts, drains and stops agents to match the roster. It reports whether it waits for a worker to join or to go.
func (f *Follower) reconcile(now time.Time) (waiting bool) {
	waiting = f.dropGone(now)
	var entries map[string]entry
	f.locked(func() { entries = f.entries })
	for id, e := range entries {
		if r := f.running[id]; r == nil || r.spec != e.spec {
			f.start(now, id, e)
		}
	}
	// A rollout ends the old pod once the new one is ready, which is a moment before the router can use it.
	joining := map[*listing]bool{}
	for id, r := range f.running {
		if !r.joined && f.hasJoined(id) {
			f.locked(func() { r.joined = true })
		}
		joining[r.from] = joining[r.from] || !r.joined && now.Sub(r.started) < joinWait
		waiting = waiting || !r.joined
	}
	for id, r := range f.running {
		e, listed := entries[id]
		if listed && (!e.draining || r.draining) {
			r.leaving = time.Time{}
		} else if r.leaving.IsZero() {
			r.leaving = now
		}
		switch {
		case e == r.entry, joining[r.from] && r.joined && r.from != f.api && now.Sub(r.leaving) < joinWait:
		case listed:
			f.locked(func() { r.entry = e })
			r.setDraining()
			waiting = true // it may now be left over
		default:
			f.agents.Remove(id)
			f.locked(func() { delete(f.running, id) })
		}
	}
	return waiting
}

func (f *Follower) start(now time.Time, id string, e entry) {
	r := &running{entry: e, started: now}
	var err error
	if r.agent, err = f.agents.Replace(e.spec); err != nil {
		f.log.Error("a listed worker gets no agent", zap.String("source", e.from.name), zap.Error(err))
	}
	r.setDraining()
	f.locked(func() { f.running[id] = r })
}

func (r *running) setDraining() {
	if r.agent != nil {
		r.agent.SetDraining(r.draining)
	}
}

// dropGone lets go of the workers that an empty answer left over, once they have stopped answering too.
// It reports whether any was left over.
func (f *Follower) dropGone(now time.Time) bool {
	var leftOver []*running
	f.locked(func() {
		for _, r := range f.running {
			if r.from.isEmpty() {
				leftOver = append(leftOver, r)
			}
		}
	})
	for _, r := range leftOver {
		if r.agent == nil || r.agent.DownFor(now) > goneAfter {
			f.dropLeftOver(r.spec.URL)
		}
	}
	return len(leftOver) > 0
}

func (f *Follower) dropLeftOver(url string) {
	f.locked(func() {
		for _, l := range f.roster {
			if l.drop(func(spec worker.Spec) bool { return spec.URL == url }) {
				f.rosterChanged()
			}
		}
	})
}

// Lacking names what keeps the router from having all its workers, or returns "".
func (f *Follower) Lacking() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	missing := map[*listing]int{}
	for id, e := range f.entries {
		if r := f.running[id]; r == nil || !r.joined && !f.hasJoined(id) {
			missing[e.from]++
		}
	}
	for _, l := range f.roster {
		switch {
		case !l.heard:
			return "the workers given with " + l.name + " are not known yet"
		case l.failure != nil && !l.deliberate:
			return fmt.Sprintf("%s: %v", l.name, l.failure)
		case missing[l] > 0:
			return fmt.Sprintf("%d of the workers given with %s have not answered", missing[l], l.name)
		}
	}
	return ""
}

// Loss says why the copy of the added workers cannot be read, while the store has no list of them either.
func (f *Follower) Loss() error {
	if cause := f.added.loss.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Specs lists the workers that should have an agent.
func (f *Follower) Specs() (specs []worker.Spec) {
	f.locked(func() {
		for _, e := range f.entries {
			specs = append(specs, e.spec)
		}
	})
	return specs
}

// SourceState is how one source is doing.
type SourceState struct {
	Name    string
	Up      bool  // its latest answer was a list, which may be empty
	Workers int   // in that list, once they have been ready
	Failure error // why it is not up; nil before its first answer
}

// Sources describes each source that was configured.
func (f *Follower) Sources() (states []SourceState) {
	f.locked(func() {
		for _, l := range f.discovered() {
			state := SourceState{Name: l.name, Up: l.heard && (l.failure == nil || l.isEmpty())}
			if !l.isEmpty() {
				state.Workers, state.Failure = len(l.endpoints), l.failure
			}
			states = append(states, state)
		}
	})
	return states
}
