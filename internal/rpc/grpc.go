package rpc

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/tap"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

var handlers = func() map[string]grpc.MethodHandler {
	byName := map[string]grpc.MethodHandler{}
	for _, method := range pb.Router_ServiceDesc.Methods {
		byName["/"+pb.Router_ServiceDesc.ServiceName+"/"+method.MethodName] = method.Handler
	}
	return byName
}()

const (
	maxMetadataBytes = 256 << 10 // gRPC's own limit is 16 MiB for each call
	// Even Stop waits for a connection that has not finished its handshake, so this delays an exit.
	handshakeTimeout = 5 * time.Second
)

// GRPCServer is the gRPC door, with health and reflection.
type GRPCServer struct {
	*grpc.Server
	health *health.Server
}

// NewGRPCServer returns a server that says it is not serving until SetServing.
func (s *Service) NewGRPCServer(options ...grpc.ServerOption) *GRPCServer {
	server := &GRPCServer{health: health.NewServer()}
	server.Server = grpc.NewServer(append(options,
		grpc.MaxRecvMsgSize(int(s.MaxBytes)), grpc.MaxConcurrentStreams(4096),
		grpc.MaxHeaderListSize(maxMetadataBytes), grpc.ConnectionTimeout(handshakeTimeout), grpc.InTapHandle(s.refuseEarly),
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

// refuseEarly checks the role as soon as a call's headers come. An interceptor runs only once the
// message has been read and decoded, which would let a stranger fill the router's memory.
func (s *Service) refuseEarly(ctx context.Context, call *tap.Info) (context.Context, error) {
	if handlers[call.FullMethodName] == nil {
		return ctx, nil
	}
	return ctx, asStatus(s.authorize(first(call.Header.Get("authorization")), call.FullMethodName))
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
	return first(metadata.ValueFromIncomingContext(ctx, "authorization"))
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}
