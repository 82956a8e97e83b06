package router

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// absentRetention is how long an absent worker stays listed once its agent is silent too.
const absentRetention = time.Hour

// Absent is the workers that should be in the fleet and are not: those whose engine has yet to answer its agent, and those
// that died with their agent. They are in no pool, so they are only ever listed. It shares the lock of Members.
type Absent struct {
	members *Members
	byID    map[string]*absentWorker
	ids     sync.Map // the keys of byID, for readers without the lock
}

type absentWorker struct {
	info    worker.Info
	agent   string
	own     bool // its agent runs inside this router
	sidecar bool // its agent runs inside none
	problem worker.Problem
	heard   time.Time
}

// Heartbeat takes the word of a waiting agent that came over NATS.
func (a *Absent) Heartbeat(waiting worker.Waiting) { a.note(waiting, false) }

// AnnounceWaiting takes it straight from an agent inside this router.
func (s *Members) AnnounceWaiting(waiting worker.Waiting) { s.absent.note(waiting, true) }

func (a *Absent) note(waiting worker.Waiting, own bool) {
	s := a.members
	defer s.exitOnPanic()
	if _, err := worker.ParseURL(waiting.URL); err != nil || worker.CheckID(waiting.ID) != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	known := cmp.Or(a.byID[waiting.ID], &absentWorker{})
	if s.get(waiting.ID) != nil || known.own && !own {
		return
	}
	a.put(&absentWorker{
		info:  worker.Info{ID: waiting.ID, URL: waiting.URL, Model: cmp.Or(waiting.Model, known.info.Model)},
		agent: waiting.Agent, own: own, sidecar: !waiting.InRouter, heard: s.now(),
		problem: worker.Problem{
			Kind: worker.Unreachable, Cause: fmt.Sprintf("it has not joined: %.500s", strings.ToValidUTF8(waiting.Cause, "?")),
			Fix: "check the worker's URL and the engine's log; it joins by itself once the engine has started",
		},
	})
}

// keep lists a member that is about to be removed for having died with its agent. It needs the lock.
func (a *Absent) keep(w *member) {
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	joined, heard := w.monitor.Times()
	if heard.IsZero() {
		heard = joined
	}
	cause := "its agent has been silent since " + heard.UTC().Format(time.DateTime) + " UTC"
	for _, problem := range w.monitor.Problems() {
		if problem.Kind == worker.Down {
			cause += ", and when last probed " + problem.Cause
		}
	}
	a.put(&absentWorker{info: w.Status.Info, agent: w.Status.Agent, sidecar: !w.Status.InRouter, heard: heard, problem: worker.Problem{
		Kind: worker.Down, Cause: cause, Fix: "start the engine and its agent again; if it is gone for good, remove it, or it leaves this list in an hour",
	}})
}

func (a *Absent) put(w *absentWorker) {
	known := a.byID[w.info.ID]
	if known == nil && len(a.byID) >= maxWorkers {
		return
	}
	a.byID[w.info.ID] = w
	a.ids.Store(w.info.ID, nil)
	if known == nil && !w.own { // an agent in this process logs its own wait
		a.members.log(zap.WarnLevel, "worker is absent", "worker", w.info.ID, "cause", w.problem.Cause, "fix", w.problem.Fix)
	}
}

func (a *Absent) drop(id string) {
	delete(a.byID, id)
	a.ids.Delete(id)
}

// has takes no lock.
func (a *Absent) has(id string) bool {
	_, listed := a.ids.Load(id)
	return listed
}

// joined drops a worker that has come, and any whose agent is silent and whose address it has taken. It needs the lock.
func (a *Absent) joined(now time.Time, status *worker.Status) {
	for id, w := range a.byID {
		if id == status.ID || w.info.URL == status.URL && w.agentIsSilent(now) {
			a.drop(id)
		}
	}
}

// goodbye needs the lock.
func (a *Absent) goodbye(id, agent string) {
	if w := a.byID[id]; w != nil && w.agent == agent {
		a.drop(id)
		if w.sidecar {
			a.members.replicas.endDrain(id)
		}
	}
}

// expire needs the lock.
func (a *Absent) expire(now time.Time) {
	for id, w := range a.byID {
		if !w.own && now.Sub(w.heard) > absentRetention {
			a.drop(id)
		}
	}
}

// SilentAgent returns the last agent of a worker that no agent speaks for, absent or not. A goodbye in its name takes the worker off the list.
func (a *Absent) SilentAgent(id string) (agent string, ok bool) {
	s := a.members
	s.mu.Lock()
	defer s.mu.Unlock()
	if w := a.byID[id]; w != nil && w.agentIsSilent(s.now()) {
		return w.agent, true
	}
	if w := s.get(id); w != nil && !s.ownAgents[w.Status.Agent] && w.agentIsLost() && s.config.Fleet.Connected() {
		return w.Status.Agent, true
	}
	return "", false
}

func (w *absentWorker) agentIsSilent(now time.Time) bool {
	return !w.own && now.Sub(w.heard) > monitor.SilenceLimit
}

// states needs the lock.
func (a *Absent) states(now time.Time) (states []WorkerState) {
	for id, w := range a.byID {
		problem := w.problem
		if problem.Kind == worker.Unreachable && w.agentIsSilent(now) {
			problem.Cause += "; the agent has been silent since " + w.heard.UTC().Format(time.DateTime) + " UTC"
		}
		states = append(states, WorkerState{
			Info: w.info, InstanceID: pool.InstanceID(id), Absent: true, Mode: worker.Predicted, Problems: []worker.Problem{problem},
			Draining: a.members.replicas.isDrained(id),
		})
	}
	return states
}
