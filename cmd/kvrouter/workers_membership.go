package main

import (
	"context"
	"net/http"
	"net/url"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

type workersAddCommand struct {
	Spec string `arg:"" help:"The worker, as for serve --worker."`
}

// Run adds the worker.
func (c *workersAddCommand) Run(ctx context.Context, parent *workersCommand) error {
	var reply pb.AddWorkerResponse
	request := &pb.AddWorkerRequest{Spec: c.Spec}
	return parent.Flags.show(ctx, http.MethodPost, "/v1/router/workers", request, &reply, func(t *table) { listWorkers(t, false, reply.Worker) })
}

type workersRemoveCommand struct {
	ID string `arg:"" help:"The worker's id."`
}

// Run removes the worker.
func (c *workersRemoveCommand) Run(ctx context.Context, parent *workersCommand) error {
	path := "/v1/router/workers/" + url.PathEscape(c.ID)
	return parent.Flags.show(ctx, http.MethodDelete, path, nil, &pb.RemoveWorkerResponse{}, func(t *table) { t.line("Removed %s.", c.ID) })
}
