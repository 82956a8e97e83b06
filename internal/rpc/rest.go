package rpc

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/openai"
)

const bodyTimeout = time.Minute

// REST returns the handler of the routes under /v1.
func (s *Service) REST() (http.Handler, error) {
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, promptJSON{&runtime.JSONPb{
			// Unknown fields are refused, since a misspelt cache_salt would silently ask about another scope.
			MarshalOptions: protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true},
		}}),
		runtime.WithErrorHandler(writeError),
		runtime.WithRoutingErrorHandler(func(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, code int) {
			writeError(ctx, mux, m, w, r, openai.Refuse(code, "", "there is no route %s %.200q; /openapi.json lists them", r.Method, r.URL.Path))
		}),
		runtime.WithUnescapingMode(runtime.UnescapingModeAllCharacters),
		runtime.WithDisablePathLengthFallback(),
	)
	if err := pb.RegisterRouterHandlerClient(context.Background(), mux, pb.NewRouterClient(localCalls{s})); err != nil {
		return nil, err
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		controller := http.NewResponseController(w)
		if r.ContentLength != 0 { // this also bounds the server's wait for a refused body
			_ = controller.SetReadDeadline(time.Now().Add(bodyTimeout)) // fails only once the connection has
		}
		// Every route needs some token, so a stranger's body is not even read.
		err := s.Tokens.Authorize(r.Header.Get("Authorization"), access.Read)
		if err == nil && r.ContentLength > s.MaxBytes {
			err = openai.Refuse(http.StatusRequestEntityTooLarge, "", "the request body is larger than the limit of %d bytes", s.MaxBytes)
		}
		if err != nil {
			writeError(r.Context(), mux, &runtime.JSONPb{}, w, r, err)
			return
		}
		if r.ContentLength != 0 {
			r.Body = timedBody{http.MaxBytesReader(w, withoutBOM(r.Body), s.MaxBytes), controller}
		}
		mux.ServeHTTP(w, r)
	}), nil
}

// withoutBOM skips the mark that some editors put before JSON, as the client port does.
func withoutBOM(body io.ReadCloser) io.ReadCloser {
	const bom = "\ufeff"
	reader := bufio.NewReaderSize(body, len(bom))
	if start, _ := reader.Peek(len(bom)); string(start) == bom { // a body that failed fails again
		_, _ = reader.Discard(len(bom))
	}
	return struct {
		io.Reader
		io.Closer
	}{reader, body}
}

// timedBody lifts the read deadline at the body's end, where it would cut off a slow call, such as loading an adapter.
type timedBody struct {
	io.ReadCloser
	controller *http.ResponseController
}

func (b timedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		_ = b.controller.SetReadDeadline(time.Time{})
	}
	return n, err
}

// writeError answers with a google.rpc.Status, under the error's own HTTP status.
func writeError(_ context.Context, _ *runtime.ServeMux, marshaler runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
	described := status.Convert(asStatus(err))
	code := runtime.HTTPStatusFromCode(described.Code())
	if refusal, ok := errors.AsType[*openai.Error](err); ok {
		if code = refusal.Status; refusal.RetryAfter > 0 {
			w.Header().Set("Retry-After", "1")
		}
	}
	if code == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	body, err := marshaler.Marshal(described.Proto())
	if err != nil { // the message quoted bytes that are not text
		body = []byte(`{"code":3,"message":"the request is not valid UTF-8","details":[]}`)
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_, _ = w.Write(body) // nothing is left to do for a client that has gone
}

// localCalls takes the gateway's calls straight to the Service, through the same guard as gRPC's.
type localCalls struct{ service *Service }

func (c localCalls) Invoke(ctx context.Context, method string, in, out any, _ ...grpc.CallOption) error {
	var token string
	if outgoing, _ := metadata.FromOutgoingContext(ctx); len(outgoing["authorization"]) > 0 {
		token = outgoing["authorization"][0]
	}
	result, err := c.service.guard(ctx, token, method, in, func(ctx context.Context, in any) (any, error) {
		// The generated handler would decode a request of its own; this hands it ours, without a copy.
		return handlers[method](c.service, ctx, func(any) error { return nil },
			func(ctx context.Context, _ any, _ *grpc.UnaryServerInfo, call grpc.UnaryHandler) (any, error) {
				return call(ctx, in)
			})
	})
	if err == nil {
		proto.Merge(out.(proto.Message), result.(proto.Message))
	}
	return err
}

func (localCalls) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, status.Error(codes.Unimplemented, "the service has no streams")
}
