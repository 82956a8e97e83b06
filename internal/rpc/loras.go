package rpc

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/zeebo/xxh3"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
)

var errRegistryUnread = apierror.New(apierror.Unavailable, "registry_unavailable",
	"the adapter registry has not been read yet; NATS must be up, with JetStream")

// adapterCalls is the part of Service that reads and changes the registry.
type adapterCalls struct {
	pb.UnimplementedRouterServer // here, so that the methods of both types come before it
	*Config
	listSides func(context.Context, *pb.ListSidesRequest) (*pb.ListSidesResponse, error)
}

func stemOf(version lora.Version) string { return lora.Stem(version.EngineName()) }

// placements lists where each version is, by its stem.
func (s *adapterCalls) placements() map[string][]*pb.LoraPlacement {
	byName := map[string][]*pb.LoraPlacement{}
	for _, w := range s.Router.Workers() {
		for _, adapter := range w.Adapters {
			if adapter.Digest != "" {
				name := lora.Stem(adapter.EngineName)
				byName[name] = append(byName[name], &pb.LoraPlacement{
					WorkerId: w.ID, Digest: adapter.Digest, State: string(adapter.State), Error: adapter.Error,
				})
			}
		}
	}
	return byName
}

func describeVersion(version lora.Version, workers []*pb.LoraPlacement) *pb.Lora {
	return &pb.Lora{
		LoraName: version.Name, Source: &pb.LoraSource{Uri: version.URI}, BaseModel: version.BaseModel,
		Digest: version.Digest, EngineName: version.EngineName(), CreatedAt: timestamppb.New(version.Created), Workers: workers,
	}
}

func describeAdapter(adapter lora.Adapter, placements []*pb.LoraPlacement) *pb.Lora {
	out := describeVersion(adapter.Version, placements)
	out.MinWorkers = uint32(adapter.MinWorkers)
	if problem := adapter.Problem; problem.Kind != "" {
		out.Problem = &pb.Problem{Kind: string(problem.Kind), Cause: strings.ToValidUTF8(problem.Cause, "?"), Fix: problem.Kind.Fix()}
	}
	if canary := adapter.Canary; canary != nil {
		out.Canary = &pb.LoraCanary{
			Version: describeVersion(canary.Version, placementsOf(canary.Version, placements)),
			Percent: canary.Percent, StartedAt: timestamppb.New(canary.Since),
		}
	}
	return out
}

func placementsOf(version lora.Version, all []*pb.LoraPlacement) []*pb.LoraPlacement {
	return slices.DeleteFunc(slices.Clone(all), func(p *pb.LoraPlacement) bool { return p.Digest != version.Digest })
}

// describeName is nil for a name that has no adapter.
func (s *adapterCalls) describeName(name string) *pb.Lora {
	adapter, ok := s.Catalog.Adapter(name)
	if !ok {
		return nil
	}
	return describeAdapter(adapter, s.placements()[stemOf(adapter.Version)])
}

// loraID is the number that Dynamo's clients expect an adapter to have. Every replica gives the same.
func loraID(name string) int32 { return max(int32(xxh3.HashString(name)>>33), 1) }

// AddLora implements pb.RouterServer.
func (s *adapterCalls) AddLora(ctx context.Context, in *pb.AddLoraRequest) (*pb.AddLoraResponse, error) {
	if err := cmp.Or(lora.CheckPercent(in.GetCanaryPercent()), lora.CheckMinWorkers(int(in.GetMinWorkers()))); err != nil {
		return nil, err
	}
	version, err := s.inspectAdapter(ctx, in.LoraName, in.Source.GetUri(), in.BaseModel)
	if err != nil {
		return nil, err
	}
	if in.CanaryPercent != nil {
		err = s.makeCanary(ctx, version, *in.CanaryPercent)
	} else {
		_, err = s.makeCurrent(ctx, version)
	}
	if err == nil && in.MinWorkers != nil {
		err = s.Catalog.Keep(ctx, in.LoraName, int(*in.MinWorkers))
	}
	if err != nil {
		return nil, err
	}
	return &pb.AddLoraResponse{
		Lora:   s.describeName(in.LoraName),
		Status: "success", Message: fmt.Sprintf("adapter %q can be called", version.Name), LoraName: version.Name, LoraId: loraID(version.Name),
	}, nil
}

// ListLoras implements pb.RouterServer.
func (s *adapterCalls) ListLoras(ctx context.Context, _ *pb.ListLorasRequest) (*pb.ListLorasResponse, error) {
	if s.Router.AwaitStart(ctx); !s.Records.Synced() {
		return nil, errRegistryUnread
	}
	out, placements, totals := &pb.ListLorasResponse{Status: "success", LoraIds: map[string]int32{}}, s.placements(), s.sideTotals(ctx)
	for _, adapter := range s.Catalog.Adapters() {
		described := describeAdapter(adapter, placements[stemOf(adapter.Version)])
		if canary := described.Canary; canary != nil {
			canary.CurrentTotals = totals(adapter.Name, router.CurrentSide, adapter.Canary.Since)
			canary.CanaryTotals = totals(adapter.Name, router.CanarySide, adapter.Canary.Since)
		}
		out.Loras, out.LoraIds[adapter.Name] = append(out.Loras, described), loraID(adapter.Name)
	}
	out.Count = uint32(len(out.Loras))
	return out, nil
}

// RemoveLora implements pb.RouterServer.
func (s *adapterCalls) RemoveLora(ctx context.Context, in *pb.RemoveLoraRequest) (*pb.RemoveLoraResponse, error) {
	if err := s.Catalog.Remove(ctx, in.LoraName); err != nil {
		return nil, err
	}
	return &pb.RemoveLoraResponse{
		Status: "success", Message: fmt.Sprintf("adapter %q is removed", in.LoraName), LoraName: in.LoraName, LoraId: loraID(in.LoraName),
	}, nil
}

// GetLoraHistory implements pb.RouterServer.
func (s *adapterCalls) GetLoraHistory(ctx context.Context, in *pb.GetLoraHistoryRequest) (*pb.GetLoraHistoryResponse, error) {
	history, err := s.Catalog.History(ctx, in.LoraName)
	if err != nil {
		return nil, err
	}
	out, placements := &pb.GetLoraHistoryResponse{Removed: s.Catalog.Deleted(in.LoraName)}, s.placements()
	for _, version := range history {
		out.Versions = append(out.Versions, describeVersion(version, placementsOf(version, placements[stemOf(version)])))
	}
	return out, nil
}

// RollbackLora implements pb.RouterServer.
func (s *adapterCalls) RollbackLora(ctx context.Context, in *pb.RollbackLoraRequest) (*pb.RollbackLoraResponse, error) {
	version, err := s.rollBackAdapter(ctx, in.LoraName, in.Digest)
	if err != nil {
		return nil, err
	}
	return &pb.RollbackLoraResponse{Lora: s.describeName(version.Name)}, nil
}
