package rpc

import (
	"context"
	"slices"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/router"
)

// AddWorker implements pb.RouterServer.
func (s *Service) AddWorker(ctx context.Context, in *pb.AddWorkerRequest) (*pb.AddWorkerResponse, error) {
	spec, err := s.Discovery.Add(ctx, in.Spec)
	if err != nil {
		return nil, err
	}
	out := &pb.AddWorkerResponse{Worker: &pb.Worker{Id: spec.ID(spec.URL), Url: spec.URL}}
	for _, state := range s.Router.KnownWorkers() {
		if state.ID == out.Worker.Id {
			out.Worker = describeWorker(&state)
		}
	}
	return out, nil
}

// RemoveWorker implements pb.RouterServer.
func (s *Service) RemoveWorker(ctx context.Context, in *pb.RemoveWorkerRequest) (*pb.RemoveWorkerResponse, error) {
	found, err := s.Discovery.Remove(ctx, in.Id)
	if found {
		return &pb.RemoveWorkerResponse{}, err
	}
	agent, silent := s.Router.Absent.SilentAgent(in.Id)
	switch {
	case silent:
		s.Router.Members.Goodbye(in.Id, agent)
		s.SayGoodbye(in.Id, agent)
		return &pb.RemoveWorkerResponse{}, nil
	case err != nil:
		return nil, err
	case slices.ContainsFunc(s.Router.KnownWorkers(), func(w router.WorkerState) bool { return w.ID == in.Id }):
		return nil, apierror.New(apierror.Conflict, "worker_is_listed", "worker %q has an agent outside this router; stop that, or drain the worker", in.Id)
	}
	return nil, apierror.New(apierror.NotFound, "worker_not_found", "there is no worker %.300q", in.Id)
}
