// Package rpc serves kvrouter.v1.Router over gRPC, and over REST through grpc-gateway.
//
// Both doors check the same roles and call the same Service, which is safe for concurrent use.
package rpc

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/discovery"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	maxWorkerIDs      = 1 << 12
	defaultTTLSeconds = 60
	maxTTLSeconds     = 3600
)

// Config configures a Service. Tokens may be nil.
type Config struct {
	Router    *router.Router
	Gate      *call.Gate
	Replicas  Replicas
	Discovery *discovery.Follower
	// SayGoodbye has every replica forget the worker of an agent that has died.
	SayGoodbye func(workerID, agent string)
	History    *explain.History
	// Doctor examines the workers with these ids, or all.
	Doctor func(ctx context.Context, ids []string) (*pb.DiagnoseResponse, error)
	Tokens *access.Tokens
	// Restored is told when a whole backup has been restored.
	Restored func()
	// MaxBytes bounds one request, and BytesInFlight those of each door together.
	MaxBytes, BytesInFlight int64
	Log                     *zap.Logger

	Records     *lora.Table
	Catalog     *lora.Catalog
	Canaries    *lora.Canaries
	Aliases     *lora.Aliases
	Backups     *lora.Backups
	Sources     *lora.Sources
	SourceWatch *lora.SourceWatch
}

// Service implements kvrouter.v1.Router. Its errors are *apierror.Error, which each door translates.
type Service struct {
	Config
	adapterCalls
	reservations reservations
}

// New returns a Service.
func New(config Config) *Service {
	s := &Service{Config: config}
	s.adapterCalls = adapterCalls{Config: &s.Config, listSides: s.ListSides}
	return s
}

// Query implements pb.RouterServer.
func (s *Service) Query(ctx context.Context, in *pb.QueryRequest) (*pb.QueryResponse, error) {
	c, err := s.admit(in)
	if err != nil {
		return nil, err
	}
	decision, err := c.Query(ctx)
	if err != nil {
		return nil, err
	}
	return describeDecision(&decision), nil
}

func describeDecision(d *router.Decision) *pb.QueryResponse {
	out := &pb.QueryResponse{
		Worker: address(&d.Candidate), PromptTokens: uint32(d.PromptTokens), CachedTokens: uint32(d.CachedTokens),
		EngineModel: d.EngineModel, CacheSalt: d.Target.Salt, Candidates: make([]*pb.Candidate, len(d.Candidates)),
	}
	if leg := d.Prefill; leg != nil {
		info := &leg.Target.Worker
		out.Prefill = &pb.PrefillLeg{
			Worker: address(&leg.Candidate), CachedTokens: uint32(leg.CachedTokens),
			Transfer: string(info.Transfer), BootstrapPort: uint32(info.BootstrapPort),
		}
	}
	for i := range d.Candidates {
		c := &d.Candidates[i]
		out.Candidates[i] = &pb.Candidate{Worker: address(c), CachedTokens: uint32(c.CachedTokens), Cost: c.Cost.Total()}
	}
	return out
}

func address(c *pool.Candidate) *pb.WorkerAddress {
	return &pb.WorkerAddress{Id: c.Worker, InstanceId: float64(c.InstanceID), Url: c.URL, DpRank: uint32(c.Rank)}
}

// Reserve implements pb.RouterServer.
func (s *Service) Reserve(ctx context.Context, in *pb.ReserveRequest) (*pb.ReserveResponse, error) {
	c, err := s.admit(in)
	if err != nil {
		return nil, err
	}
	ttl := cmp.Or(in.TtlSeconds, defaultTTLSeconds)
	if ttl > maxTTLSeconds {
		return nil, apierror.Invalid("ttl_seconds", "ttl_seconds is above %d; renew a reservation that must last longer", maxTTLSeconds)
	}
	a, err := c.Reserve(ctx)
	if err != nil {
		return nil, err
	}
	d, id := describeDecision(a.Decision()), s.Router.NewID()
	expires := s.reservations.add(id, a, time.Duration(ttl)*time.Second)
	return &pb.ReserveResponse{
		Worker: d.Worker, PromptTokens: d.PromptTokens, CachedTokens: d.CachedTokens, EngineModel: d.EngineModel,
		CacheSalt: d.CacheSalt, Candidates: d.Candidates, Prefill: d.Prefill,
		ReservationId: id, ExpiresAt: timestamppb.New(expires), TtlSeconds: ttl,
	}, nil
}

// PrefillDone implements pb.RouterServer.
func (s *Service) PrefillDone(ctx context.Context, in *pb.PrefillDoneRequest) (*pb.PrefillDoneResponse, error) {
	out := &pb.PrefillDoneResponse{}
	if forwarded, err := s.forwardToMaker(ctx, in.ReservationId, pb.Router_PrefillDone_FullMethodName, in, out); forwarded {
		return out, err
	}
	return out, s.reservations.prefillDone(in.ReservationId)
}

// Renew implements pb.RouterServer.
func (s *Service) Renew(ctx context.Context, in *pb.RenewRequest) (*pb.RenewResponse, error) {
	out := &pb.RenewResponse{}
	if forwarded, err := s.forwardToMaker(ctx, in.ReservationId, pb.Router_Renew_FullMethodName, in, out); forwarded {
		return out, err
	}
	expires, err := s.reservations.renew(in.ReservationId)
	out.ExpiresAt = timestamppb.New(expires)
	return out, err
}

// Release implements pb.RouterServer.
func (s *Service) Release(ctx context.Context, in *pb.ReleaseRequest) (*pb.ReleaseResponse, error) {
	out := &pb.ReleaseResponse{}
	if router.ReplicaOf(in.ReservationId) == "" {
		return nil, reservationNotFound(in.ReservationId)
	}
	if forwarded, err := s.forwardToMaker(ctx, in.ReservationId, pb.Router_Release_FullMethodName, in, out); forwarded {
		return out, err
	}
	s.reservations.release(in.ReservationId, func(*reservation) bool { return !in.Unused })
	return out, nil
}
