// Package extproc is the door of a gateway: the endpoint picker of a Gateway API InferencePool, which speaks Envoy's ext_proc protocol.
//
// Each gRPC stream is one HTTP request. This package only translates. It presents the gateway's messages to the client port's
// handler as a request and a response writer, and to the call as the transport of its first attempt, so both doors have one set of rules.
//
// A Server is safe for concurrent use. A stream has one goroutine that receives, and one that runs the handler and sends.
package extproc

import (
	"context"
	"crypto/tls"
	"net/http"
	"sync"
	"time"

	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"
)

// Config configures a Server.
type Config struct {
	Handler http.Handler // of the client port
	// Authorize wraps a transport so that its requests carry the workers' key.
	Authorize func(http.RoundTripper) http.RoundTripper
	TLS       *tls.Config // nil for none

	BodyBytes int64         // the largest request body, which a gateway may send as one message
	Patience  time.Duration // for the gateway to begin a stream, or to take the next message
}

// Server is a gRPC server with the picker and its health service.
type Server struct {
	*grpc.Server
	config     Config
	health     *health.Server
	endWatches context.CancelFunc

	mu      sync.Mutex
	leaving bool
}

// New returns a Server that is alive, and not yet ready.
func New(config Config) *Server {
	const headerBytes = 1 << 20
	transport := insecure.NewCredentials()
	if config.TLS != nil {
		transport = credentials.NewTLS(config.TLS)
	}
	watches, endWatches := context.WithCancel(context.Background())
	s := &Server{config: config, health: health.NewServer(), endWatches: endWatches}
	s.Server = grpc.NewServer(
		grpc.Creds(transport), grpc.MaxRecvMsgSize(int(config.BodyBytes)+headerBytes), grpc.MaxHeaderListSize(headerBytes),
		grpc.MaxConcurrentStreams(1<<16),
		// Pings find a gateway that has vanished, whose requests would otherwise stay booked.
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
	)
	extprocv3.RegisterExternalProcessorServer(s, s)
	healthpb.RegisterHealthServer(s, endingHealth{s.health, watches})
	s.health.SetServingStatus("liveness", healthpb.HealthCheckResponse_SERVING)
	s.setReadiness(healthpb.HealthCheckResponse_NOT_SERVING, false)
	return s
}

// SetReady makes the server ready, unless it is leaving.
func (s *Server) SetReady() { s.setReadiness(healthpb.HealthCheckResponse_SERVING, false) }

// SetLeaving makes the server unready for good. It stays alive, and goes on serving.
func (s *Server) SetLeaving() { s.setReadiness(healthpb.HealthCheckResponse_NOT_SERVING, true) }

func (s *Server) setReadiness(state healthpb.HealthCheckResponse_ServingStatus, leaving bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leaving {
		return
	}
	s.leaving = leaving
	for _, name := range []string{"", "readiness", extprocv3.ExternalProcessor_ServiceDesc.ServiceName} {
		s.health.SetServingStatus(name, state)
	}
}

// Shutdown takes no more requests, and returns once the gateway has all of the open ones' answers, or ctx has ended.
func (s *Server) Shutdown(ctx context.Context) error {
	s.endWatches()
	defer context.AfterFunc(ctx, s.Stop)()
	s.GracefulStop()
	return ctx.Err()
}

// endingHealth is a health service whose watches end with a context. A gateway would keep one open through a shutdown.
type endingHealth struct {
	*health.Server
	lasts context.Context
}

func (h endingHealth) Watch(request *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	defer context.AfterFunc(h.lasts, cancel)()
	return h.Server.Watch(request, watch{stream, ctx})
}

type watch struct {
	healthpb.Health_WatchServer
	ctx context.Context
}

func (w watch) Context() context.Context { return w.ctx }

// Process serves one request. Only its return interrupts a send, so the work runs beside it.
func (s *Server) Process(stream extprocv3.ExternalProcessor_ProcessServer) error {
	x := newExchange(stream, &s.config)
	defer x.cancel(nil)
	done := make(chan error, 1)
	go func() { done <- x.serve() }()
	select {
	case err := <-done:
		return err
	case <-x.stuck.C:
		return status.Errorf(codes.DeadlineExceeded, "the gateway kept the picker waiting for %v", s.config.Patience)
	}
}
