package rpc

import (
	"context"
	"strings"

	"go.uber.org/zap"
	"google.golang.org/grpc"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/apierror"
)

const reflectionPrefix = "/grpc.reflection."

// roles is the least role for each RPC, on both doors. One that is missing here admits nobody.
var roles = map[string]access.Role{
	pb.Router_ListWorkers_FullMethodName:     access.Read,
	pb.Router_ListLoras_FullMethodName:       access.Read,
	pb.Router_GetLoraHistory_FullMethodName:  access.Read,
	pb.Router_ListAliases_FullMethodName:     access.Read,
	pb.Router_ListSides_FullMethodName:       access.Read,
	pb.Router_ExplainRequest_FullMethodName:  access.Read,
	pb.Router_SummarizeMisses_FullMethodName: access.Read,
	// A query writes nothing, but tells whether a prompt is cached, and gives out a tenant's salt.
	pb.Router_Query_FullMethodName:           access.Schedule,
	pb.Router_Reserve_FullMethodName:         access.Schedule,
	pb.Router_PrefillDone_FullMethodName:     access.Schedule,
	pb.Router_Renew_FullMethodName:           access.Schedule,
	pb.Router_Release_FullMethodName:         access.Schedule,
	pb.Router_Diagnose_FullMethodName:        access.Admin,
	pb.Router_AddWorker_FullMethodName:       access.Admin,
	pb.Router_RemoveWorker_FullMethodName:    access.Admin,
	pb.Router_DrainWorker_FullMethodName:     access.Admin,
	pb.Router_UndrainWorker_FullMethodName:   access.Admin,
	pb.Router_AddLora_FullMethodName:         access.Admin,
	pb.Router_RemoveLora_FullMethodName:      access.Admin,
	pb.Router_SetLoraCanary_FullMethodName:   access.Admin,
	pb.Router_PromoteLora_FullMethodName:     access.Admin,
	pb.Router_AbortLora_FullMethodName:       access.Admin,
	pb.Router_KeepLora_FullMethodName:        access.Admin,
	pb.Router_PruneLoras_FullMethodName:      access.Admin,
	pb.Router_SetAlias_FullMethodName:        access.Admin,
	pb.Router_RemoveAlias_FullMethodName:     access.Admin,
	pb.Router_RollbackLora_FullMethodName:    access.Admin,
	pb.Router_BackUpRegistry_FullMethodName:  access.Admin,
	pb.Router_RestoreRegistry_FullMethodName: access.Admin,
}

func (s *Service) authorize(token, method string) error {
	switch {
	case strings.HasPrefix(method, "/grpc.health.v1."):
		return nil
	case strings.HasPrefix(method, reflectionPrefix):
		return s.Tokens.Authorize(token, access.Read)
	}
	return s.Tokens.Authorize(token, roles[method])
}

// guard checks the caller's role, and keeps a panic to the one call.
func (s *Service) guard(ctx context.Context, token, method string, in any, handler grpc.UnaryHandler) (out any, err error) {
	if err := s.authorize(token, method); err != nil {
		return nil, err
	}
	defer func() {
		if fault := recover(); fault != nil {
			s.Log.Error("panic in a call", zap.String("method", method), zap.Any("panic", fault), zap.Stack("stack"))
			out, err = nil, apierror.New(apierror.Internal, "internal_error", "the router failed on this call; its log has the cause")
		}
	}()
	return handler(ctx, in)
}
