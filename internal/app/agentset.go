package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/agent"
	"github.com/kvrouter/kvrouter/internal/agent/adapters"
	"github.com/kvrouter/kvrouter/internal/fleet"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	maxAgents = 1 << 14
	// handOverWait is the longest that a worker stays in service for an agent that has been replaced.
	handOverWait = 3 * time.Second
)

var (
	errRemoved  = errors.New("the worker was removed")
	errReplaced = fmt.Errorf("%w, and another has its id", errRemoved)
)

// localRouter hears from the agents in its own process directly, so that it knows their workers while NATS is down.
type localRouter interface {
	Announce(worker.Status)
	AnnounceWaiting(worker.Waiting)
	Disown(agent string)
	Goodbye(workerID, agent string)
}

// AgentSet runs the agents of a process, one for each worker id. It is safe for concurrent use.
type AgentSet struct {
	process    *process
	router     localRouter // nil in a sidecar
	advertise  string      // a sidecar's --advertise
	takesTurns bool        // its agents may have twins in other processes, and leave the polling to those

	mu      sync.Mutex
	agents  map[string]*runningAgent // an agent stays here until it has stopped
	closed  bool
	running sync.WaitGroup
}

type runningAgent struct {
	*agent.Agent
	stop    context.CancelCauseFunc
	stopped chan struct{}
	goodbye func() // to be said once it has stopped
}

func (p *process) newAgentSet(router localRouter, advertise string) *AgentSet {
	s := &AgentSet{process: p, router: router, advertise: advertise, agents: map[string]*runningAgent{}}
	p.onClose(s.close)
	return s
}

// Add starts a worker's agent, which waits for the engine without limit. It fails if the worker's id is taken.
func (s *AgentSet) Add(spec worker.Spec) (*agent.Agent, error) { return s.start(spec, nil) }

// Replace is Add in place of any agent with the worker's id. The router goes on using the worker until the new agent speaks for it.
func (s *AgentSet) Replace(spec worker.Spec) (*agent.Agent, error) {
	former := s.find(spec.ID(spec.URL))
	if former == nil {
		return s.Add(spec)
	}
	former.stop(errReplaced)
	<-former.stopped
	s.router.Disown(former.Instance())
	a, err := s.start(spec, former.goodbye)
	if err != nil {
		former.goodbye()
	}
	return a, err
}

// start says the goodbye of a former agent, if there is one, once the new one has taken over.
func (s *AgentSet) start(spec worker.Spec, formerGoodbye func()) (*agent.Agent, error) {
	p, o := s.process, s.process.options
	link, statusChanged := fleet.NewAgentLink(p.conn), make(chan struct{}, 1)
	config := agent.Config{
		Spec: spec, Advertise: cmp.Or(s.advertise, spec.URL), Model: o.Model, InRouter: s.router != nil,
		HTTP: p.engines.client, Uplink: signallingUplink{link, statusChanged, s.router}, Log: p.log,
	}
	if s.takesTurns {
		config.HearsTwins = p.conn.Connected
	}
	if o.StateDir != "" {
		config.StateDir = filepath.Join(o.StateDir, "checkpoints")
	}
	id := spec.ID(config.Advertise)
	var a *agent.Agent
	loader := adapters.New(adapters.Config{
		Store: p.files, Grace: o.LoraGrace, Timeout: o.LoraFetchTimeout, MaxLoaded: o.LoraMaxLoaded,
		SkipBaseCheck: o.LoraSkipBaseCheck, Notify: func() { a.Notify() }, Log: p.log.With(zap.String("worker", id)),
	})
	config.Adapters = loader
	a = agent.New(config)

	running := &runningAgent{Agent: a, stopped: make(chan struct{})}
	ctx, release, err := s.reserve(running)
	if err != nil {
		return nil, err
	}
	leave, err := link.Serve(a, loader)
	if err != nil {
		release()
		return nil, err
	}
	running.goodbye = func() {
		leave()
		if s.router != nil {
			s.router.Goodbye(id, a.Instance())
		}
	}
	go func() {
		defer release()
		var tasks sync.WaitGroup
		tasks.Go(func() { loader.Run(ctx) })
		tasks.Go(func() { a.Run(ctx) })
		handOver, handedOver := context.WithTimeout(ctx, handOverWait)
		defer handedOver()
		if s.router != nil {
			tasks.Go(func() { s.announce(ctx, a, statusChanged, handedOver) })
		}
		if formerGoodbye != nil {
			<-handOver.Done()
			formerGoodbye()
		}
		tasks.Wait()
		if errors.Is(context.Cause(ctx), errRemoved) {
			a.DeleteCheckpoints()
		}
		if !errors.Is(context.Cause(ctx), errReplaced) {
			running.goodbye()
		}
	}()
	return a, nil
}

// reserve takes an agent's id until release is called. The context ends when its agent must stop.
func (s *AgentSet) reserve(a *runningAgent) (_ context.Context, release func(), _ error) {
	id := a.ID()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return nil, nil, fmt.Errorf("worker %q is not added, because kvrouter is stopping", id)
	case s.agents[id] != nil:
		return nil, nil, fmt.Errorf("two workers have the id %q; give each its own name=, or drop one", id)
	case len(s.agents) >= maxAgents:
		return nil, nil, fmt.Errorf("worker %q is not added, because one process follows at most %d", id, maxAgents)
	}
	ctx, stop := context.WithCancelCause(context.Background())
	a.stop, s.agents[id] = stop, a
	s.running.Add(1)
	return ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		stop(nil)
		delete(s.agents, id)
		close(a.stopped)
		s.running.Done()
	}, nil
}

func (s *AgentSet) find(id string) *runningAgent {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.agents[id]
}

// HearTwin implements fleet.Twins.
func (s *AgentSet) HearTwin(status *worker.Status) {
	if running := s.find(status.ID); running != nil && status.Agent != running.Instance() {
		running.HearTwin(status)
	}
}

// TwinLeft implements fleet.Twins.
func (s *AgentSet) TwinLeft(workerID, agent string) {
	if running := s.find(workerID); running != nil {
		running.TwinLeft(agent)
	}
}

// Remove stops one worker's agent, and reports whether there was one. When it returns, the agent
// has said goodbye, closed its sockets, released its adapter files and deleted its checkpoints.
func (s *AgentSet) Remove(id string) bool {
	running := s.find(id)
	if running == nil {
		return false
	}
	running.stop(errRemoved)
	<-running.stopped
	return true
}

// close stops every agent, and keeps their checkpoints for the next start.
func (s *AgentSet) close() {
	s.mu.Lock()
	s.closed = true
	for _, running := range s.agents {
		running.stop(nil)
	}
	s.mu.Unlock()
	s.running.Wait()
}

// announce has a goroutine of its own because an agent publishes under its lock, and the router logs.
func (s *AgentSet) announce(ctx context.Context, a *agent.Agent, statusChanged <-chan struct{}, announced func()) {
	for first := true; ; first = false {
		select {
		case <-ctx.Done():
			return
		case <-statusChanged:
		}
		status, _ := a.Status()
		s.router.Announce(status)
		if first {
			announced()
			a.Notify() // until now, the router may have ignored this agent in favour of another replica's
		}
	}
}

// signallingUplink signals each status that it publishes.
type signallingUplink struct {
	*fleet.AgentLink
	statusChanged chan<- struct{}
	router        localRouter // nil in a sidecar
}

func (u signallingUplink) PublishWaiting(waiting worker.Waiting) {
	if u.router != nil {
		u.router.AnnounceWaiting(waiting)
	}
	u.AgentLink.PublishWaiting(waiting)
}

func (u signallingUplink) PublishStatus(status worker.Status) {
	select {
	case u.statusChanged <- struct{}{}:
	default:
	}
	u.AgentLink.PublishStatus(status)
}
