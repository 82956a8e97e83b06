package rpc

import (
	"context"
	"net/http"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc/metadata"
)

// withHeaderSpan lets a query or a reservation over REST join its scheduler's trace.
func (s *Service) withHeaderSpan(r *http.Request) *http.Request {
	if s.Gate.Tracer == nil {
		return r
	}
	return r.WithContext(propagation.TraceContext{}.Extract(r.Context(), propagation.HeaderCarrier(r.Header)))
}

// withMetadataSpan does the same over gRPC.
func (s *Service) withMetadataSpan(ctx context.Context) context.Context {
	if s.Gate.Tracer == nil {
		return ctx
	}
	fields, _ := metadata.FromIncomingContext(ctx)
	return propagation.TraceContext{}.Extract(ctx, propagation.HeaderCarrier{"Traceparent": fields["traceparent"], "Tracestate": fields["tracestate"]})
}
