package rpc

import (
	"cmp"
	"context"
	"crypto/tls"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/tap"
	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/intake"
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
	maxHealthBytes   = 4 << 10   // its message is a service's name
	callBytes        = 8 << 10   // about what an open call takes
	// Even Stop waits for a connection that has not finished its handshake, so this delays an exit.
	handshakeTimeout = 5 * time.Second
)

// GRPCServer is the gRPC door, with health and reflection.
type GRPCServer struct {
	*grpc.Server
	health  *health.Server
	service *Service
	// Health needs no token, so its calls cannot take from the others' budget.
	budget, healthBudget *intake.Budget
}

// NewGRPCServer returns a server that says it is not serving until SetServing. With no config, it has no TLS.
func (s *Service) NewGRPCServer(config *tls.Config) *GRPCServer {
	transport := insecure.NewCredentials()
	if config != nil {
		transport = credentials.NewTLS(config)
	}
	server := &GRPCServer{
		health: health.NewServer(), service: s,
		budget: intake.NewBudget(s.BytesInFlight), healthBudget: intake.NewBudget(max(s.BytesInFlight/8, 4<<20)),
	}
	server.Server = grpc.NewServer(
		grpc.Creds(countingCredentials{transport}), grpc.ReadBufferSize(0), // a countedConn has the buffer
		grpc.ForceServerCodecV2(checkedCodec{encoding.GetCodecV2("proto"), s}),
		grpc.MaxRecvMsgSize(int(s.MaxBytes)), grpc.MaxConcurrentStreams(4096),
		grpc.MaxHeaderListSize(maxMetadataBytes), grpc.ConnectionTimeout(handshakeTimeout), grpc.InTapHandle(server.open),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.UnaryInterceptor(func(ctx context.Context, in any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			out, err := s.guard(s.withMetadataSpan(ctx), grpcToken(ctx), info.FullMethod, in, handler)
			return out, asStatus(err)
		}),
		grpc.StreamInterceptor(func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
			if err := s.authorize(grpcToken(stream.Context()), info.FullMethod); err != nil {
				return asStatus(err)
			}
			if err := receiveCounted(stream.Context(), func() error { return nil }); err != nil {
				return err
			}
			return handler(server, stream)
		}),
	)
	pb.RegisterRouterServer(server, s)
	grpc_health_v1.RegisterHealthServer(server, server.health)
	reflection.Register(server)
	server.setStatus(grpc_health_v1.HealthCheckResponse_NOT_SERVING)
	return server
}

// RegisterService makes each unary method pay for its message before it reads it.
func (g *GRPCServer) RegisterService(service *grpc.ServiceDesc, implementation any) {
	counted := *service
	counted.Methods = nil
	for _, method := range service.Methods {
		handler := method.Handler
		method.Handler = func(server any, ctx context.Context, decode func(any) error, interceptor grpc.UnaryServerInterceptor) (any, error) {
			return handler(server, ctx, func(in any) error {
				checked := &checkedMessage{message: in.(proto.Message)}
				return receiveCounted(ctx, func() error {
					err := decode(checked)
					return cmp.Or(err, asStatus(checked.refusal))
				})
			}, interceptor)
		}
		counted.Methods = append(counted.Methods, method)
	}
	g.Server.RegisterService(&counted, implementation)
}

// open checks the role as soon as a call's headers come. An interceptor runs only once the
// message has been read and decoded, which would let a stranger fill the router's memory.
func (g *GRPCServer) open(ctx context.Context, call *tap.Info) (context.Context, error) {
	method := call.FullMethodName
	reflects := strings.HasPrefix(method, reflectionPrefix)
	share, maxBytes, size := g.healthBudget.NewShare("", 1), int64(maxHealthBytes), int64(callBytes)
	if handlers[method] != nil || reflects {
		if err := g.service.authorize(first(call.Header.Get("authorization")), method); err != nil {
			return ctx, asStatus(err)
		}
		share, maxBytes, size = g.budget.NewShare(method, 1), g.service.MaxBytes, 0 // so large queries keep out no drain
	}
	for name, values := range call.Header {
		for _, value := range values {
			size += int64(len(name)+len(value)) + bytesPerItem
		}
	}
	if err := share.Overdraw(size); err != nil {
		return ctx, asStatus(err)
	}
	return countCall(ctx, share, maxBytes, reflects), nil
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
