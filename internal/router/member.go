package router

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// member is a worker with what the router knows of it beyond the pool's needs.
// Its model's lock guards its fields and its pool.Worker, and its methods need that lock unless they say otherwise.
type member struct {
	*pool.Worker
	*environment
	id    string
	model *model
	// present ends when the worker leaves.
	present context.Context
	leave   context.CancelFunc
	// watched ends once it has left and its last request has ended.
	watched context.Context
	unwatch context.CancelFunc
	inbox   inbox // has its own lock

	monitor      *monitor.Monitor
	sent         map[*monitor.Attempt]*Reservation // the open attempts
	moving       bool                              // its streams are to move to other workers
	tokens       *tokens.Worker
	ownStatus    *worker.Status // the latest of this router's own agent, which may not be the one believed; under Members.mu
	formerAgent  string
	rival        string // the last other agent to be refused, so that it is logged once; under Members.mu
	syncs        []rankSync
	usedAdapters map[string]bool // since the last pins
	tokensDiffer bool
	probeSoon    chan struct{} // ends a long pause between probes
	probesSeldom bool
}

// act does what the monitor asks for. It follows every call that tells the monitor something.
func (w *member) act() {
	w.model.pool.Reclassify(w.Worker)
	actions := w.monitor.TakeActions()
	for _, rank := range actions.Distrust {
		w.model.pool.Forget(rank)
		w.config.Fleet.Distrust(w.Status.Agent, rank.Number)
	}
	if trial := actions.TrySalts; trial != nil {
		w.start(func() { w.trySalts(*trial) })
	}
	for _, line := range actions.Log {
		level := zap.InfoLevel
		if line.Warning {
			level = zap.WarnLevel
		}
		w.log(level, line.Message, append([]any{"worker", w.id}, line.Fields...)...)
	}
	if differ := worker.HasProblem(w.monitor.Problems(), worker.TokensDiffer); differ != w.tokensDiffer {
		w.tokensDiffer = differ
		w.tokens.SetDiffers(differ)
	}
}

// refresh takes a later status, and reports whether the names that the worker serves have changed.
func (w *member) refresh(now time.Time, status worker.Status, overNATS bool) (renamed bool) {
	renamed = !slices.Equal(w.Status.Aliases, status.Aliases) || !slices.Equal(preloadedAdapters(&w.Status), preloadedAdapters(&status))
	if status.Agent != w.Status.Agent {
		w.formerAgent = w.Status.Agent
	}
	w.model.pool.Refresh(w.Worker, status)
	w.tokens.Refresh(&status)
	w.inbox.listenTo(status.Agent)
	if overNATS {
		w.monitor.Heard(now)
	}
	w.review(now)
	return renamed
}

func (w *member) review(now time.Time) {
	w.AgentCutOff = !w.config.Fleet.Connected() || w.monitor.AgentIsLost(now)
	w.monitor.Review(now)
	w.act()
}

func (w *member) sweep(now time.Time) {
	w.review(now)
	w.hastenProbe(now)
	w.pinAdapters()
	for number, rank := range w.Ranks {
		requests, waiting := w.Status.Ranks[number].Requests, w.Status.Ranks[number].Waiting
		if w.monitor.AgentIsSilent(now) {
			requests, waiting = 0, 0
		}
		rank.Load().Report(requests)
		rank.Load().ReportQueue(now, requests-waiting, waiting)
	}
}
