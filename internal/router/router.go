// Package router decides which worker gets a request, for every model in a fleet.
//
// A request becomes a Plan, which is then queried or booked. Workers come and go through Members.
//
// It wraps the pure pool, monitor and peers with what touches the world: probes, snapshots, adapters
// and the clock. Everything exported is safe for concurrent use. Locks are taken in the order
// Members.mu, model.mu, Replicas.mu, and none is held over I/O.
package router

import (
	"cmp"
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Fleet is what a router says to agents and to other replicas. The calls without a
// context never block, and may be lost.
type Fleet interface {
	Connected() bool

	Snapshot(ctx context.Context, agent string, rank int) (index.Snapshot, error)
	LoadAdapter(ctx context.Context, agent string, version lora.Version) (worker.Adapter, error)
	Distrust(agent string, rank int)
	// These two reach every agent of a worker.
	Pin(workerID string, engineNames []string)
	Hint(workerID string, hint worker.ScopeHint)

	ShareState(peers.State)
	SharePrediction(rank index.RankID, keys []block.Key, guessed bool)
	ShareStoredResponse(key uint64, response StoredResponse)
	ShareSides([]SideNote)
}

// ModelConfig says how to name and tokenize one model.
type ModelConfig struct {
	Name    string // empty for every model that has no entry of its own
	Aliases []string
	Source  prompt.Source // with no Tokenizer, the workers are asked
}

// Config configures a Router. Its first two groups of fields are required.
type Config struct {
	Replica string // random for each run; letters and digits
	Fleet   Fleet
	HTTP    *http.Client // reaches engines, for probes and rendering
	Log     *zap.Logger

	Records *lora.Table
	Catalog *lora.Catalog
	Aliases *lora.Aliases
	Finder  *lora.Finder

	Pool   pool.Config
	Split  scheduler.SplitMode // empty means never
	Models []ModelConfig
	// ForwardUnknown sends a name that nobody knows to the engines, which resolve adapters themselves.
	ForwardUnknown bool

	MaxReservations int           // open at once, queued ones too; 0 means 65,536
	BytesInFlight   int64         // the byte budget, which tokenizing is sized by
	ReadyTimeout    time.Duration // 0 means 10 s
	AdapterTimeout  time.Duration // how long a request waits for a load; 0 means 2 minutes
	ProbeInterval   time.Duration // 0 means 1 s

	Now func() time.Time // nil means the real clock
}

// Router routes requests. Make one with New, and Run it.
type Router struct {
	Members   *Members
	Absent    *Absent
	Replicas  *Replicas
	Responses *Responses
	Sides     *Sides
	Evictions *Evictions

	*environment
	readiness readiness
	open      atomic.Int64 // reservations
}

// New returns a router with no workers.
func New(config Config) *Router {
	config.MaxReservations = cmp.Or(config.MaxReservations, 1<<16)
	config.ReadyTimeout = cmp.Or(config.ReadyTimeout, 10*time.Second)
	config.AdapterTimeout = cmp.Or(config.AdapterTimeout, 2*time.Minute)
	config.ProbeInterval = cmp.Or(config.ProbeInterval, time.Second)
	if config.Now == nil {
		config.Now = time.Now
	}
	r := &Router{environment: newEnvironment(config), Evictions: &Evictions{now: config.Now}}
	r.readiness = readiness{deadline: r.now().Add(config.ReadyTimeout), ready: make(chan struct{})}
	r.Replicas = &Replicas{environment: r.environment, started: r.readiness.isReady, table: peers.New(config.Replica)}
	r.Responses = &Responses{replicas: r.Replicas}
	r.Sides = &Sides{replicas: r.Replicas}
	r.Members = &Members{
		environment: r.environment, replicas: r.Replicas, evictions: r.Evictions, tokenizing: tokens.NewLimit(config.BytesInFlight),
		byModel: map[string]*model{}, ownAgents: map[string]bool{},
	}
	r.Absent = &Absent{members: r.Members, byID: map[string]*absentWorker{}}
	r.Replicas.members, r.Members.absent = r.Members, r.Absent
	for _, configured := range config.Models {
		if configured.Name != "" {
			r.Members.ensureModel(configured.Name, nil)
		}
	}
	r.Members.publishNames()
	return r
}

// Replica is the id of this run of the router.
func (r *Router) Replica() string { return r.config.Replica }
