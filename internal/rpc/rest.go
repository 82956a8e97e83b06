package rpc

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"strconv"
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
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/intake"
)

const bodyTimeout = time.Minute

// Unknown fields are refused, since a misspelt cache_salt would silently ask about another scope.
var restJSON = promptJSON{&runtime.JSONPb{MarshalOptions: protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}}}

// REST returns the handler of the routes under /v1.
func (s *Service) REST() (http.Handler, error) {
	gateway, err := s.newGateway()
	if err != nil {
		return nil, err
	}
	// The budget is the port's own, so that an operator gets through while clients have filled theirs.
	limits := intake.Limits{Bytes: s.MaxBytes, Patience: bodyTimeout}
	budget, decodedBudget := intake.NewBudget(s.BytesInFlight), intake.NewBudget(s.BytesInFlight)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		controller, share := http.NewResponseController(w), budget.NewShare("", 1)
		defer share.Release()
		limits.Expect(r, controller)
		// Every route needs some token, so a stranger's body is not even read.
		if err := s.Tokens.Authorize(r.Header.Get("Authorization"), access.Read); err != nil {
			writeError(w, err)
			return
		}
		body, err := limits.Read(r, controller, &share)
		if err != nil {
			writeError(w, err)
			return
		}
		defer intake.Recycle(body)
		body = bytes.TrimPrefix(body, []byte("\ufeff")) // a byte order mark, which the client port accepts too
		decodedShare := decodedBudget.NewShare("", 1)
		defer decodedShare.Release()
		size, err := s.decodedJSONBytes(body)
		if err == nil && size > callBytes { // an operator's order always gets through
			err = decodedShare.Overdraw(size)
		}
		if err != nil {
			writeError(w, err)
			return
		}
		r = s.withHeaderSpan(r)
		if !s.servePlainQuery(w, r, body) {
			withBody := *r
			withBody.Body = heldBody{bytes.NewBuffer(body)}
			gateway.ServeHTTP(w, &withBody)
		}
	}), nil
}

func (s *Service) newGateway() (http.Handler, error) {
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, restJSON),
		runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
			writeError(w, err)
		}),
		runtime.WithRoutingErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, r *http.Request, code int) {
			writeError(w, apierror.New(apierror.KindOf(code), "", "there is no route %s %.200q; /openapi.json lists them", r.Method, r.URL.Path))
		}),
		runtime.WithUnescapingMode(runtime.UnescapingModeAllCharacters),
		runtime.WithDisablePathLengthFallback(),
	)
	return mux, pb.RegisterRouterHandlerClient(context.Background(), mux, pb.NewRouterClient(localCalls{s}))
}

// writeError answers with a google.rpc.Status, under the error's own HTTP status.
func writeError(w http.ResponseWriter, err error) {
	described := status.Convert(asStatus(err))
	code := runtime.HTTPStatusFromCode(described.Code())
	if refusal, ok := errors.AsType[*apierror.Error](err); ok {
		code = refusal.Kind.HTTPStatus()
		if refusal.RetryAfter > 0 {
			w.Header().Set("Retry-After", refusal.RetryAfterHeader())
		}
	}
	if code == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	body, err := restJSON.Marshal(described.Proto())
	if err != nil { // the message quoted bytes that are not text
		body = []byte(`{"code":3,"message":"the request is not valid UTF-8","details":[]}`)
	}
	writeJSON(w, code, body)
}

func writeJSON(w http.ResponseWriter, code int, body []byte) {
	w.Header()["Content-Type"] = []string{"application/json"}
	w.Header()["Content-Length"] = []string{strconv.Itoa(len(body))}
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
