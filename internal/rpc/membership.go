package rpc

import (
	"cmp"
	"context"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
)

// AddWorker implements pb.RouterServer.
func (s *Service) AddWorker(ctx context.Context, in *pb.AddWorkerRequest) (*pb.AddWorkerResponse, error) {
	spec, err := s.Discovery.Add(ctx, in.Spec)
	if err != nil {
		return nil, err
	}
	id := spec.ID(spec.URL)
	return &pb.AddWorkerResponse{Worker: cmp.Or(s.describeID(id), &pb.Worker{Id: id, Url: spec.URL})}, nil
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
	case s.describeID(in.Id) != nil:
		return nil, apierror.New(apierror.Conflict, "worker_is_listed", "worker %q has an agent outside this router; stop that, or drain the worker", in.Id)
	}
	return nil, apierror.New(apierror.NotFound, "worker_not_found", "there is no worker %.300q", in.Id)
}
