// Package agent is the worker's side of kvrouter. It follows one engine, mirrors
// each rank's cache, and tells routers what the worker holds and how it is doing.
//
// The logic is in the pure sub-packages mirror and feed; this package gives them
// sockets, a clock and a disk. An event comes in through subscribe.go, replay.go or
// poll.go, passes its rank's feed, and leaves through the Uplink. An Agent is safe for concurrent use: one mutex
// guards all its state, and is never held during I/O or a log write.
package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Uplink carries an agent's messages to routers. Its calls never block, may lose
// messages, and must not call the agent before they return.
type Uplink interface {
	PublishUpdate(index.Update)
	PublishStatus(worker.Status)
	// PublishWaiting is called without the agent's lock.
	PublishWaiting(worker.Waiting)
	// MaxUpdateKeys bounds the keys of one update, counting 4 extra for each change.
	MaxUpdateKeys() int
}

// AdapterLoader keeps an engine's adapters in line with the registry.
type AdapterLoader interface {
	// Sync is called after each check of the engine, and does not block. Listed is nil if the
	// engine cannot list its adapters. Restarted says that it may have lost them all.
	Sync(host engine.AdapterHost, client *engine.Client, info worker.Info, listed []string, restarted bool)
	Adapters() []worker.Adapter
}

// Config describes an agent. Only Spec and Uplink are needed.
type Config struct {
	Spec      worker.Spec
	Advertise string // the URL at which routers reach the engine; default Spec.URL
	Model     string // the canonical name; default the engine's own
	StateDir  string // holds checkpoints; empty for none
	InRouter  bool
	// HearsTwins reports whether the worker's other agents can be heard now. It is nil for an agent that polls whatever they do.
	HearsTwins func() bool
	HTTP       *http.Client
	Heartbeat  time.Duration // default 1s; the agent's other periods follow it
	Uplink     Uplink
	Adapters   AdapterLoader
	Log        *zap.Logger
}

// Agent follows one engine.
type Agent struct {
	config       Config
	id, instance string
	client       *engine.Client
	log          *zap.Logger
	notified     chan struct{}
	toldWaiting  time.Time // belongs to Run's goroutine

	mu        sync.Mutex
	session   *session           // nil until the engine has answered
	loaded    []worker.Adapter   // as the loader last told
	published worker.Status      // it has no ranks before the first
	unlogged  []worker.Problem   // new ones, which unlock logs
	earlier   worker.EventCounts // of past sessions
	answered  time.Time          // when the engine last did, or else when the agent was made
	draining  bool
	turn      turn
}

// New returns an agent that does nothing until Run.
func New(config Config) *Agent {
	config.Advertise = cmp.Or(config.Advertise, config.Spec.URL)
	config.Heartbeat = cmp.Or(max(0, config.Heartbeat), time.Second)
	id, instance := config.Spec.ID(config.Advertise), rand.Text()
	return &Agent{
		config: config, id: id, instance: instance, answered: time.Now(),
		turn:     turn{self: instance, heartbeat: config.Heartbeat, twins: map[string]twin{}},
		client:   &engine.Client{URL: config.Spec.URL, HTTP: config.HTTP},
		log:      cmp.Or(config.Log, zap.NewNop()).With(zap.String("worker", id)),
		notified: make(chan struct{}, 1),
	}
}

// ID is the worker's id.
func (a *Agent) ID() string { return a.id }

// Instance tells this run of the agent from any other. It is Status.Agent.
func (a *Agent) Instance() string { return a.instance }

// Run follows the engine, waiting for it if it is not up yet. It returns once
// ctx has ended and the last checkpoint is written.
func (a *Agent) Run(ctx context.Context) {
	found, ok := a.awaitEngine(ctx)
	for restarted := false; ok; restarted = true {
		found, ok = newSession(a, found, restarted).run(ctx)
	}
}

// DeleteCheckpoints is for a worker that is gone for good. Call it after Run has returned.
func (a *Agent) DeleteCheckpoints() {
	if a.session == nil || a.config.StateDir == "" {
		return
	}
	for _, r := range a.session.ranks {
		_ = os.Remove(r.checkpointPath()) // a rank that never changed has none
	}
}

// Status returns the worker's state, or false until the first has been published.
func (a *Agent) Status() (worker.Status, bool) {
	a.mu.Lock()
	defer a.unlock()
	if a.published.Ranks == nil {
		return worker.Status{}, false
	}
	return a.session.status(time.Now()), true
}

// Snapshot returns all that a rank holds, cut at a sequence.
func (a *Agent) Snapshot(rank int) (index.Snapshot, error) {
	a.mu.Lock()
	defer a.unlock()
	r, err := a.rank(rank)
	if err != nil {
		return index.Snapshot{}, err
	}
	return r.feed.Snapshot(), nil
}

func (a *Agent) rank(number int) (*rank, error) {
	switch {
	case a.session == nil:
		return nil, fmt.Errorf("worker %s has not answered yet", a.id)
	case number < 0 || number >= len(a.session.ranks):
		return nil, fmt.Errorf("worker %s has no rank %d", a.id, number)
	}
	return a.session.ranks[number], nil
}

// Hint tells the agent of a scope that the engine's events hide. Repeats are
// cheap, and needed: a restart of the agent or the engine forgets hints.
func (a *Agent) Hint(hint worker.ScopeHint) {
	a.mu.Lock()
	defer a.unlock()
	if a.session != nil {
		a.session.hint(time.Now(), hint)
	}
}

// Distrust says that a rank does not deliver the hits that its mirror predicts.
// The mirror starts again under a new epoch, as partial.
func (a *Agent) Distrust(rank int, knowsWindows bool) {
	a.mu.Lock()
	defer a.unlock()
	if r, err := a.rank(rank); err == nil {
		r.feed.Distrust(knowsWindows)
		r.changed(time.Now())
	}
}

// Notify has a status published at once. It does not block, so a loader may call it at any time.
func (a *Agent) Notify() { signal(a.notified) }

// publish sends a status. The mutex is held.
func (a *Agent) publish(status worker.Status) {
	for _, problem := range status.Problems {
		if !a.config.InRouter && !worker.HasProblem(a.published.Problems, problem.Kind) { // a router logs them itself
			a.unlogged = append(a.unlogged, problem)
		}
	}
	a.published = status
	a.config.Uplink.PublishStatus(status)
}

// unlock releases the mutex and then logs, since a write to the log can block.
func (a *Agent) unlock() {
	problems := a.unlogged
	a.unlogged = nil
	a.mu.Unlock()
	for _, problem := range problems {
		a.log.Warn("the worker has a problem",
			zap.String("problem", string(problem.Kind)), zap.String("cause", problem.Cause), zap.String("fix", problem.Fix))
	}
}

func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
