package demo

import (
	"context"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/app"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/sim"
)

const workers = 4

// fleet is a router with its simulated workers, and a client of it.
type fleet struct {
	workers map[string]*sim.Server // by id
	router  *app.Router
	client  *client
}

// start may fail halfway, so call close either way.
func (f *fleet) start(ctx context.Context, policy scheduler.Policy, given Options) error {
	options, err := app.DefaultServeOptions()
	if err != nil {
		return err
	}
	options.Ports, options.Policy, options.LogLevel = given.Ports, string(policy), "error"
	options.InsecureAdmin = given.InsecureAdmin
	f.workers = map[string]*sim.Server{}
	for i := range workers {
		id := "worker-" + strconv.Itoa(i+1)
		worker, err := sim.Start(sim.Config{Name: id})
		if err != nil {
			return err
		}
		f.workers[id], options.Worker = worker, append(options.Worker, worker.Spec())
	}
	log, err := options.NewLogger()
	if err != nil {
		return err
	}
	if f.router, err = app.StartRouter(options, log); err != nil {
		return err
	}
	f.client = newClient(f.router.Ports)
	select {
	case <-f.router.Core.Started():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *fleet) close() {
	if f.router != nil {
		f.client.http.CloseIdleConnections()
		f.router.Close()
	}
	for _, worker := range f.workers {
		_ = worker.Close() // the process is ending
	}
}

// hold makes every worker pause after so many tokens of an answer, until release is first called.
func (f *fleet) hold(afterTokens int) (release func()) {
	var releases []func()
	for _, worker := range f.workers {
		releases = append(releases, worker.Hold(afterTokens))
	}
	return func() {
		for _, release := range releases {
			release()
		}
	}
}
