package rpc

import (
	"cmp"
	"context"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/peers"
)

// ListWorkers implements pb.RouterServer.
func (s *Service) ListWorkers(context.Context, *pb.ListWorkersRequest) (*pb.ListWorkersResponse, error) {
	out := &pb.ListWorkersResponse{RouterProblems: explain.Problems(s.Router.Problems())}
	for _, state := range s.Router.KnownWorkers() {
		out.Workers = append(out.Workers, describeWorker(&state))
	}
	return out, nil
}

// DrainWorker implements pb.RouterServer.
func (s *Service) DrainWorker(_ context.Context, in *pb.DrainWorkerRequest) (*pb.DrainWorkerResponse, error) {
	described, err := s.setDraining(in.Id, peers.Drain{Draining: true, Move: in.Move})
	return &pb.DrainWorkerResponse{Worker: described}, err
}

// UndrainWorker implements pb.RouterServer.
func (s *Service) UndrainWorker(_ context.Context, in *pb.UndrainWorkerRequest) (*pb.UndrainWorkerResponse, error) {
	described, err := s.setDraining(in.Id, peers.Drain{})
	return &pb.UndrainWorkerResponse{Worker: described}, err
}

func (s *Service) setDraining(id string, order peers.Drain) (*pb.Worker, error) {
	if err := s.Router.Replicas.SetDraining(id, order); err != nil {
		return nil, err
	}
	return cmp.Or(s.describeID(id), &pb.Worker{Id: id, Absent: true, Draining: order.Draining}), nil
}

// describeID is nil for a worker that is not listed.
func (s *Service) describeID(id string) *pb.Worker {
	if state, joined := s.Router.Worker(id); joined {
		return describeWorker(&state)
	}
	for _, state := range s.Router.KnownWorkers() {
		if state.ID == id {
			return describeWorker(&state)
		}
	}
	return nil
}

func describeWorker(state *router.WorkerState) *pb.Worker {
	return &pb.Worker{
		Id: state.ID, InstanceId: float64(state.InstanceID), Url: state.URL, Model: state.Model,
		Healthy: state.Healthy, Draining: state.Draining, Mode: string(state.Mode),
		Absent: state.Absent, Ejections: uint32(state.Ejections),
		CachedBlocks: uint32(state.CachedBlocks), ActiveRequests: uint32(state.OwnRequests + state.PeerRequests),
		Engine: state.Engine, BlockSize: uint32(state.BlockSize), CapacityBlocks: uint32(state.CacheBlocks * state.Ranks),
		DpRanks: uint32(state.Ranks), Adapters: state.ReadyAdapters(), Problems: explain.Problems(state.Problems),
		PrefillTokensPerSecond: state.Speeds.Prefill, DecodeTokensPerSecond: state.Speeds.Decode,
		Role: state.Role.String(), Transfer: string(state.Transfer), PeerAddress: state.PeerAddress,
	}
}

// Diagnose implements pb.RouterServer.
func (s *Service) Diagnose(ctx context.Context, in *pb.DiagnoseRequest) (*pb.DiagnoseResponse, error) {
	if len(in.WorkerIds) > maxWorkerIDs {
		return nil, apierror.Invalid("worker_ids", "worker_ids has more than %d entries", maxWorkerIDs)
	}
	return s.Doctor(ctx, in.WorkerIds)
}
