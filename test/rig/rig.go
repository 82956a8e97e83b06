// Package rig starts real routers, agents, NATS servers and simulated workers on
// loopback for tests, and stops them when the test ends.
//
// What takes a testing.TB may call its Fatal, and so belongs to the test's own goroutine.
package rig

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/sim/ports"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Patience is how long a condition may take. It is generous, because it only runs out on a failure.
const Patience = 45 * time.Second

// AnyPort asks for a free port on loopback.
const AnyPort = "127.0.0.1:0"

// serveFlags come before a test's own. With the usual wait for sync, a router on a busy machine
// would turn ready before it has its tokenizer or its snapshots.
var serveFlags = []string{"--http", AnyPort, "--admin", AnyPort, "--grpc", AnyPort, "--ready-timeout", (Patience * 2 / 3).String()}

// Eventually waits until a condition holds.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !holds(); pause = min(2*pause, 50*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited %v in vain until %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

// ReservePort returns a port that is given to no other listener or connection until the test ends,
// for a server that cannot pick its own or that restarts.
func ReservePort(t testing.TB, host string) int {
	t.Helper()
	port, release, err := ports.Reserve(host, 1)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(release)
	return port
}

// Worker starts a simulated worker, which computes in no time unless config has a Speedup.
func Worker(t testing.TB, config sim.Config) *sim.Server {
	t.Helper()
	if config.Speedup == 0 {
		config.Speedup = sim.Instant
	}
	w, err := sim.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = w.Close() })
	return w
}

// Workers starts count workers, named a, b, c and so on.
func Workers(t testing.TB, count int, config sim.Config) []*sim.Server {
	t.Helper()
	workers := make([]*sim.Server, count)
	for i := range workers {
		config.Name = Name(i)
		workers[i] = Worker(t, config)
	}
	return workers
}

// Name is the id of the i-th of Workers.
func Name(i int) string { return string(rune('a' + i)) }

// Flags returns a --worker for each.
func Flags(workers ...*sim.Server) []string {
	var flags []string
	for _, w := range workers {
		flags = append(flags, "--worker", w.Spec())
	}
	return flags
}

// Router is a running router with a client for its ports.
type Router struct {
	*app.Router
	Client
	Logs *observer.ObservedLogs
}

// Start starts a router with serve's own flags, on free ports, and does not wait for it.
// The test fails if it ends with anything still booked.
func Start(t testing.TB, flags ...string) *Router {
	t.Helper()
	var options app.ServeOptions
	if _, err := app.Parse(&options, slices.Concat(serveFlags, flags)); err != nil {
		t.Fatal(err)
	}
	log, logs := newLog(t)
	started, err := app.StartRouter(options, log)
	if err != nil {
		t.Fatal(err)
	}
	r := &Router{Router: started, Client: NewClient(t, started.Ports), Logs: logs}
	t.Cleanup(func() {
		defer r.Close()
		if !t.Failed() {
			Eventually(t, "nothing is booked", r.IsIdle)
		}
	})
	return r
}

// Serve starts a router in front of workers, and waits until it is ready and follows their events.
func Serve(t testing.TB, workers []*sim.Server, flags ...string) *Router {
	t.Helper()
	r := Start(t, slices.Concat(Flags(workers...), flags)...)
	r.AwaitReady()
	r.AwaitWorkers(len(workers))
	for _, w := range workers {
		if state := r.stateAt(w.URL()); state.Engine != sim.Generic && w.Faults() == (sim.Faults{}) {
			r.AwaitMode(state.ID, worker.Exact)
			AwaitSubscriber(t, w)
		}
	}
	return r
}

// AwaitSubscriber waits until a worker that publishes over ZMQ has heard of a subscription. It can be
// exact before then, and its first events would then come a second late, by replay.
func AwaitSubscriber(t testing.TB, w *sim.Server) {
	t.Helper()
	if strings.Contains(w.Spec(), ",events=") {
		Eventually(t, "the worker has a subscriber", func() bool { return w.Subscribers() > 0 })
	}
}

// Agent starts a sidecar with agent's own flags.
func Agent(t testing.TB, flags ...string) *app.Agent {
	t.Helper()
	var options app.AgentOptions
	if _, err := app.Parse(&options, flags); err != nil {
		t.Fatal(err)
	}
	log, _ := newLog(t)
	agent, err := app.StartAgent(options, log)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(agent.Close)
	return agent
}

// newLog keeps every line, and shows the last ones if the test fails.
func newLog(t testing.TB) (*zap.Logger, *observer.ObservedLogs) {
	core, logs := observer.New(zapcore.DebugLevel)
	t.Cleanup(func() {
		if t.Failed() {
			entries := logs.Filter(func(e observer.LoggedEntry) bool { return e.Level > zapcore.DebugLevel }).All()
			t.Log("log:\n" + Text(entries[max(len(entries)-40, 0):]))
		}
	})
	return zap.New(core), logs
}

// Text prints log entries with their fields.
func Text(entries []observer.LoggedEntry) string {
	var text strings.Builder
	for _, e := range entries {
		fmt.Fprintln(&text, e.Time.Format("05.000"), e.Level, e.Message, e.ContextMap())
	}
	return text.String()
}

// AwaitReady waits until the router is ready.
func (r *Router) AwaitReady() {
	r.t.Helper()
	Eventually(r.t, "the router is ready", func() bool { ready, _ := r.Core.Ready(); return ready })
}

// AwaitWorkers waits until the router has exactly count workers.
func (r *Router) AwaitWorkers(count int) {
	r.t.Helper()
	Eventually(r.t, fmt.Sprint("the router has ", count, " workers"), func() bool { return len(r.Core.Workers()) == count })
}

// AwaitMode waits until a worker is in a mode.
func (r *Router) AwaitMode(id string, mode worker.Mode) {
	r.t.Helper()
	Eventually(r.t, fmt.Sprint("worker ", id, " is ", mode), func() bool { return r.State(id).Mode == mode })
}

// State is a worker's state, or the zero value.
func (r *Router) State(id string) router.WorkerState {
	state, _ := r.Core.Worker(id)
	return state
}

func (r *Router) stateAt(url string) router.WorkerState {
	for _, state := range r.Core.Workers() {
		if state.URL == url {
			return state
		}
	}
	return router.WorkerState{}
}

// IsIdle reports whether this replica has nothing booked or queued.
func (r *Router) IsIdle() bool {
	return r.Core.OpenReservations() == 0 &&
		!slices.ContainsFunc(r.Core.Workers(), func(w router.WorkerState) bool { return w.OwnRequests > 0 })
}
