package rpc

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
)

// SetLoraCanary implements pb.RouterServer.
func (s *adapterCalls) SetLoraCanary(ctx context.Context, in *pb.SetLoraCanaryRequest) (*pb.SetLoraCanaryResponse, error) {
	if in.CanaryPercent == nil {
		return nil, apierror.Invalid("canary_percent", "canary_percent is required")
	}
	if err := s.Canaries.SetPercent(ctx, in.LoraName, *in.CanaryPercent); err != nil {
		return nil, err
	}
	return &pb.SetLoraCanaryResponse{Lora: s.describeName(in.LoraName)}, nil
}

// PromoteLora implements pb.RouterServer. An idle canary may have been unloaded, and its files lost, so it is loaded again.
func (s *adapterCalls) PromoteLora(ctx context.Context, in *pb.PromoteLoraRequest) (*pb.PromoteLoraResponse, error) {
	canary, err := s.Canaries.Get(ctx, in.LoraName)
	if err != nil {
		return nil, err
	}
	if _, err := s.Gate.LoadAdapter(ctx, canary.Version); err != nil {
		return nil, err
	}
	if err := s.Canaries.Promote(ctx, canary.Version); err != nil {
		return nil, err
	}
	return &pb.PromoteLoraResponse{Lora: s.describeName(in.LoraName)}, nil
}

// AbortLora implements pb.RouterServer.
func (s *adapterCalls) AbortLora(ctx context.Context, in *pb.AbortLoraRequest) (*pb.AbortLoraResponse, error) {
	if err := s.Canaries.Abort(ctx, in.LoraName); err != nil {
		return nil, err
	}
	return &pb.AbortLoraResponse{Lora: s.describeName(in.LoraName)}, nil
}

// KeepLora implements pb.RouterServer.
func (s *adapterCalls) KeepLora(ctx context.Context, in *pb.KeepLoraRequest) (*pb.KeepLoraResponse, error) {
	if err := s.Catalog.Keep(ctx, in.LoraName, int(in.MinWorkers)); err != nil {
		return nil, err
	}
	return &pb.KeepLoraResponse{Lora: s.describeName(in.LoraName)}, nil
}

// PruneLoras implements pb.RouterServer.
func (s *adapterCalls) PruneLoras(ctx context.Context, _ *pb.PruneLorasRequest) (*pb.PruneLorasResponse, error) {
	out := &pb.PruneLorasResponse{}
	for _, name := range s.Catalog.WithProblem(lora.SourceMissing) {
		removed, err := s.SourceWatch.RemoveIfMissing(ctx, name)
		if err != nil {
			cause := apierror.From(err)
			return nil, apierror.New(cause.Kind, cause.Code, "%d adapters were removed, and then %q was not: %s", len(out.Removed), name, cause.Message)
		}
		if removed {
			out.Removed = append(out.Removed, name)
		}
	}
	return out, nil
}

// SetAlias implements pb.RouterServer.
func (s *adapterCalls) SetAlias(ctx context.Context, in *pb.SetAliasRequest) (*pb.SetAliasResponse, error) {
	alias := lora.Alias{Name: in.Name}
	for _, target := range in.Targets {
		alias.Targets = append(alias.Targets, lora.Target{Model: target.Model, Weight: target.Weight})
	}
	if err := alias.Check(); err != nil {
		return nil, err
	}
	if err := s.Router.CheckAlias(ctx, alias); err != nil {
		return nil, err
	}
	if err := s.Aliases.Set(ctx, alias); err != nil {
		return nil, err
	}
	alias, _ = s.Aliases.Lookup(in.Name)
	return &pb.SetAliasResponse{Alias: s.describeAlias(alias)}, nil
}

func (s *adapterCalls) describeAlias(alias lora.Alias) *pb.Alias {
	out := &pb.Alias{Name: alias.Name, ChangedAt: timestamppb.New(alias.Since)}
	for _, target := range alias.Targets {
		out.Targets = append(out.Targets, &pb.AliasTarget{Model: target.Model, Weight: target.Weight, Served: s.Router.Serves(target.Model)})
	}
	return out
}

// ListAliases implements pb.RouterServer.
func (s *adapterCalls) ListAliases(ctx context.Context, _ *pb.ListAliasesRequest) (*pb.ListAliasesResponse, error) {
	if s.Router.AwaitStart(ctx); !s.Records.Synced() {
		return nil, errRegistryUnread
	}
	out, totals := &pb.ListAliasesResponse{}, s.sideTotals(ctx)
	for _, alias := range s.Aliases.List() {
		described := s.describeAlias(alias)
		for _, target := range described.Targets {
			target.Totals = totals(alias.Name, target.Model, alias.Since)
		}
		out.Aliases = append(out.Aliases, described)
	}
	return out, nil
}

// RemoveAlias implements pb.RouterServer.
func (s *adapterCalls) RemoveAlias(ctx context.Context, in *pb.RemoveAliasRequest) (*pb.RemoveAliasResponse, error) {
	return &pb.RemoveAliasResponse{}, s.Aliases.Remove(ctx, in.Name)
}
