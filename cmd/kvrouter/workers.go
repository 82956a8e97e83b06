package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/explain"
)

const workersPath = "/v1/router/workers"

type workersCommand struct {
	Flags   adminFlags            `embed:""`
	List    workersListCommand    `cmd:"" default:"withargs" help:"List the workers, with their problems."`
	Add     workersAddCommand     `cmd:"" help:"Add a worker to every replica. It needs no sidecar."`
	Remove  workersRemoveCommand  `cmd:"" help:"Remove a worker that was added, or that is gone. Its open requests go on."`
	Drain   workersDrainCommand   `cmd:"" help:"Stop new requests to a worker, on every replica."`
	Undrain workersUndrainCommand `cmd:"" help:"Send requests to a drained worker again."`
}

// callAbout makes a call about one worker. route is what follows its id in the path.
func (c *workersCommand) callAbout(ctx context.Context, method, id, route string, reply proto.Message) error {
	const whereToLook = "kvrouter workers lists their ids"
	if id == "" {
		return errors.New("name a worker; " + whereToLook)
	}
	err := c.Flags.call(ctx, method, workersPath+"/"+url.PathEscape(id)+route, nil, reply)
	if isNotFound(err) {
		return fmt.Errorf("%w; %s", err, whereToLook)
	}
	return err
}

type workersListCommand struct {
	Sort   string `default:"" enum:", state, requests, prefill, decode, ejections, cached, model, id" placeholder:"ORDER" help:"state, requests, prefill, decode, ejections, cached, model or id. By default the worst and then the busiest come first, but --json is in order of id."`
	Filter string `placeholder:"WORDS" help:"Only workers with every word in their id, URL, model, engine, role, state, mode or kinds of problem."`
	Wide   bool   `help:"Also show speeds, roles and ejections, and say why a worker is unhealthy. --sort implies it."`
}

// Run prints the workers.
func (c *workersListCommand) Run(ctx context.Context, parent *workersCommand) error {
	var reply pb.ListWorkersResponse
	if err := parent.Flags.call(ctx, http.MethodGet, workersPath, nil, &reply); err != nil {
		return err
	}
	order, all := cmp.Or(c.Sort, "state"), len(reply.Workers)
	if c.Sort == "" && parent.Flags.JSON {
		order = "id"
	}
	reply.Workers = explain.PickWorkers(reply.Workers, c.Filter, order)
	return parent.Flags.print(&reply, func(t *table) {
		switch {
		case all == 0:
			t.line("No worker has joined. Name one with serve --worker, --discover or workers add, or run kvrouter agent beside it.")
		case len(reply.Workers) == 0:
			t.line("None of the %d workers matches %q.", all, c.Filter)
		default:
			listWorkers(t, c.Wide || c.Sort != "", reply.Workers...)
		}
		for _, problem := range reply.RouterProblems {
			printProblem(t, "The router", problem)
		}
	})
}

// listWorkers has the first release's columns and states unless it is wide, because scripts read them.
func listWorkers(t *table, wide bool, workers ...*pb.Worker) {
	row := func(usual []any, more ...any) {
		if wide {
			usual = append(usual, more...)
		}
		t.row(usual...)
	}
	row([]any{"ID", "MODEL", "ENGINE", "STATE", "MODE", "REQUESTS", "CACHED BLOCKS", "ADAPTERS", "URL"}, "PREFILL/S", "DECODE/S", "ROLE", "EJECTIONS")
	for _, w := range workers {
		state := explain.Health(w)
		if !wide && !w.Healthy {
			state = "unhealthy"
		}
		if w.Draining {
			state += ", draining"
		}
		row([]any{w.Id, cmp.Or(w.Model, "-"), cmp.Or(w.Engine, "-"), state, w.Mode, w.ActiveRequests, w.CachedBlocks, len(w.Adapters), w.Url},
			speed(w.PrefillTokensPerSecond), speed(w.DecodeTokensPerSecond), cmp.Or(w.Role, "both"), w.Ejections)
	}
	for _, w := range workers {
		for _, problem := range w.Problems {
			printProblem(t, w.Id, problem)
		}
	}
}

func printProblem(t *table, whose string, problem *pb.Problem) {
	t.line("")
	t.line("%s: %s: %s", whose, problem.Kind, problem.Cause)
	t.line("  Fix: %s", problem.Fix)
}

func speed(tokensASecond float64) string {
	if tokensASecond == 0 {
		return "-"
	}
	return whole(tokensASecond)
}

type workersAddCommand struct {
	Spec string `arg:"" help:"The worker, as for serve --worker: http://HOST:PORT[,key=value...]."`
}

// Run adds the worker.
func (c *workersAddCommand) Run(ctx context.Context, parent *workersCommand) error {
	var reply pb.AddWorkerResponse
	request := &pb.AddWorkerRequest{Spec: c.Spec}
	return parent.Flags.show(ctx, http.MethodPost, workersPath, request, &reply, func(t *table) { listWorkers(t, false, reply.Worker) })
}

type workersRemoveCommand struct {
	ID string `arg:"" help:"The worker's id."`
}

// Run removes the worker.
func (c *workersRemoveCommand) Run(ctx context.Context, parent *workersCommand) error {
	var reply pb.RemoveWorkerResponse
	if err := parent.callAbout(ctx, http.MethodDelete, c.ID, "", &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) { t.line("Removed %s.", c.ID) })
}

type workersDrainCommand struct {
	// A preStop hook can pass the id only in a variable.
	ID   string `arg:"" env:"KVROUTER_WORKER_ID" optional:"" help:"The worker's id. By default the variable KVROUTER_WORKER_ID."`
	Wait bool   `help:"Return only once its open requests have finished."`
	Move bool   `help:"Move its open streams to other workers, instead of waiting for them."`
}

// Run drains the worker.
func (c *workersDrainCommand) Run(ctx context.Context, parent *workersCommand) error {
	admin, route := &parent.Flags, "/drain"
	if c.Move {
		route += "?move=true"
	}
	var reply pb.DrainWorkerResponse
	if err := parent.callAbout(ctx, http.MethodPost, c.ID, route, &reply); err != nil {
		return err
	}
	if c.Wait {
		if err := c.awaitIdle(ctx, admin); err != nil {
			return err
		}
		reply.Worker.ActiveRequests = 0
	}
	return admin.print(&reply, func(t *table) { listWorkers(t, false, reply.Worker) })
}

// awaitIdle pauses before its first look, so that other replicas have stopped too and said what they booked.
func (c *workersDrainCommand) awaitIdle(ctx context.Context, admin *adminFlags) error {
	ctx, cancel := context.WithTimeout(ctx, admin.Timeout)
	defer cancel()
	errBusy := errors.New("it still has open requests")
	lastSeen := errBusy
	for {
		select {
		case <-ctx.Done():
			return fmt.Errorf("worker %q is draining, but the wait ended before it was idle (--timeout %v): %w", c.ID, admin.Timeout, lastSeen)
		case <-time.After(250 * time.Millisecond):
		}
		var list pb.ListWorkersResponse
		switch err := admin.call(ctx, http.MethodGet, workersPath, nil, &list); {
		case err == nil && !slices.ContainsFunc(list.Workers, func(w *pb.Worker) bool { return w.Id == c.ID && w.ActiveRequests > 0 }):
			return nil
		case ctx.Err() == nil:
			lastSeen = cmp.Or(err, errBusy)
		}
	}
}

type workersUndrainCommand struct {
	ID string `arg:"" help:"The worker's id."`
}

// Run undrains the worker.
func (c *workersUndrainCommand) Run(ctx context.Context, parent *workersCommand) error {
	var reply pb.UndrainWorkerResponse
	if err := parent.callAbout(ctx, http.MethodPost, c.ID, "/undrain", &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) { listWorkers(t, false, reply.Worker) })
}
