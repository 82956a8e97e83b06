package rpc

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
)

var handlers = func() map[string]grpc.MethodHandler {
	byName := map[string]grpc.MethodHandler{}
	for _, method := range pb.Router_ServiceDesc.Methods {
		byName["/"+pb.Router_ServiceDesc.ServiceName+"/"+method.MethodName] = method.Handler
	}
	return byName
}()

// GRPCServer is the gRPC door, with health and reflection.
type GRPCServer struct {
	*grpc.Server
	health *health.Server
}

// NewGRPCServer returns a server that says it is not serving until SetServing.
func (s *Service) NewGRPCServer(options ...grpc.ServerOption) *GRPCServer {
	server := &GRPCServer{health: health.NewServer()}
	server.Server = grpc.NewServer(append(options,
		grpc.MaxRecvMsgSize(int(s.MaxBytes)), grpc.MaxConcurrentStreams(4096), grpc.ConnectionTimeout(30*time.Second),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.UnaryInterceptor(func(ctx context.Context, in any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			out, err := s.guard(ctx, grpcToken(ctx), info.FullMethod, in, handler)
			return out, asStatus(err)
		}),
		grpc.StreamInterceptor(func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			if err := s.authorize(grpcToken(stream.Context()), info.FullMethod); err != nil {
				return asStatus(err)
			}
			return handler(server, stream)
		}),
	)...)
	pb.RegisterRouterServer(server, s)
	grpc_health_v1.RegisterHealthServer(server, server.health)
	reflection.Register(server)
	server.setStatus(grpc_health_v1.HealthCheckResponse_NOT_SERVING)
	return server
}

// SetServing makes the health service say so, unless SetLeaving came first.
func (g *GRPCServer) SetServing() { g.setStatus(grpc_health_v1.HealthCheckResponse_SERVING) }

// SetLeaving makes the health service say that it is not serving, for good.
func (g *GRPCServer) SetLeaving() { g.health.Shutdown() }

func (g *GRPCServer) setStatus(state grpc_health_v1.HealthCheckResponse_ServingStatus) {
	g.health.SetServingStatus("", state)
	g.health.SetServingStatus(pb.Router_ServiceDesc.ServiceName, state)
}

func grpcToken(ctx context.Context) string {
	if values := metadata.ValueFromIncomingContext(ctx, "authorization"); len(values) > 0 {
		return values[0]
	}
	return ""
}

var statusCodes = map[int]codes.Code{
	http.StatusBadRequest:            codes.InvalidArgument,
	http.StatusUnauthorized:          codes.Unauthenticated,
	http.StatusForbidden:             codes.PermissionDenied,
	http.StatusNotFound:              codes.NotFound,
	http.StatusMethodNotAllowed:      codes.Unimplemented,
	http.StatusConflict:              codes.FailedPrecondition,
	http.StatusRequestEntityTooLarge: codes.ResourceExhausted,
	http.StatusUnprocessableEntity:   codes.InvalidArgument,
	http.StatusTooManyRequests:       codes.ResourceExhausted,
	http.StatusNotImplemented:        codes.Unimplemented,
	http.StatusBadGateway:            codes.Unavailable,
	http.StatusServiceUnavailable:    codes.Unavailable,
	http.StatusGatewayTimeout:        codes.DeadlineExceeded,
	http.StatusInsufficientStorage:   codes.ResourceExhausted,
}

func asStatus(err error) error {
	if refusal, ok := errors.AsType[*openai.Error](err); ok {
		code, known := statusCodes[refusal.Status]
		if !known {
			code = codes.Internal
		}
		return status.Error(code, strings.ToValidUTF8(refusal.Message, "\uFFFD"))
	}
	if _, ok := status.FromError(err); ok {
		return err
	}
	return status.FromContextError(err).Err()
}
