// Package frontend is the client port: it reads OpenAI-style requests, and moves the bytes of their calls both ways.
//
// A Server is safe for concurrent use. Each request lives on its handler's goroutine.
package frontend

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/rs/cors"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/intake"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

const (
	cachedHeader      = "X-Kvrouter-Cached-Tokens"
	anthropicIDHeader = "Request-Id"
)

// Limits bound what one client, or all together, can hold. Every one must be positive.
type Limits struct {
	BodyBytes     int64
	BytesInFlight int64         // of all bodies together, and as much again of what else their requests hold
	SlowClient    time.Duration // for the client to send or take the next bytes
}

func (l *Limits) body() intake.Limits {
	return intake.Limits{Bytes: l.BodyBytes, Patience: l.SlowClient}
}

// Config configures a Server.
type Config struct {
	Gate   *call.Gate
	Limits Limits
	Routes Routes
	CORS   *cors.Cors // nil to have no rules for browsers
	// Workers reaches the engines. Retries go through Fresh, which must not reuse
	// connections: the first attempt may have failed on one that had gone stale.
	Workers, Fresh http.RoundTripper
	// StreamKeepalive is the time between comments to a stream that waits for its first token; 0 for none.
	StreamKeepalive time.Duration
	Log             *zap.Logger
}

// Server is the handler of the client port.
type Server struct {
	Config
	// Headers, tokens, answers and events have the extra budget, so that they never crowd out request bodies.
	budget, extraBudget *intake.Budget
	followers           followers
}

// New returns a Server.
func New(config Config) *Server {
	s := &Server{Config: config, budget: intake.NewBudget(config.Limits.BytesInFlight), extraBudget: intake.NewBudget(config.Limits.BytesInFlight)}
	s.followers.ctx, s.followers.stop = context.WithCancel(context.Background())
	s.followers.places = intake.NewBudget(maxFollowed)
	return s
}

// BytesInFlight is how much of both budgets is taken.
func (s *Server) BytesInFlight() int64 { return s.budget.Held() + s.extraBudget.Held() }

func (s *Server) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	if s.CORS != nil {
		s.CORS.ServeHTTP(w, request, s.serve) // which answers a preflight itself, as that has no key
	} else {
		s.serve(w, request)
	}
}

func (s *Server) serve(w http.ResponseWriter, request *http.Request) {
	x := &exchange{server: s, writer: w, controller: http.NewResponseController(w), client: request}
	x.endpoint = s.Routes[request.URL.Path]
	x.call = s.Gate.Begin(call.Client, s.requestID(request), x.endpoint)
	x.via = call.ViaOf(request.Context())
	w.Header()[call.RequestIDHeader] = []string{x.call.ID()}
	if x.api().IsAnthropic() {
		w.Header()[anthropicIDHeader] = []string{x.call.ID()}
	}
	if s.Gate.Router.Leaving() {
		// Otherwise the client's next request could race with the closing of this connection.
		w.Header().Set("Connection", "close")
	}
	s.Limits.body().Expect(request, x.controller)
	defer x.end()
	if err := x.route(); err != nil {
		x.refuse(err)
	}
}

// requestID keeps the id that a client or its gateway chose, so that their logs and ours agree.
// It must be able to stand in a path, where it is looked up.
func (s *Server) requestID(request *http.Request) string {
	id := request.Header.Get(call.RequestIDHeader)
	isOdd := func(c rune) bool { return c <= ' ' || c > '~' || c == '/' }
	if id == "" || len(id) > 128 || id == "." || id == ".." || strings.ContainsFunc(id, isOdd) {
		return s.Gate.Router.NewID()
	}
	return id
}

// An exchange is one client request, from its headers to its last byte.
type exchange struct {
	server     *Server
	writer     http.ResponseWriter
	controller *http.ResponseController
	client     *http.Request

	endpoint openai.Endpoint
	body     []byte // as it was read
	call     *call.Call
	via      *call.Via        // nil on the client port
	decision *router.Decision // of the latest attempt
	shares
	follower intake.Share // the place of a background response, which outlasts the exchange

	status        int    // 0 until something has been sent to the client
	code          string // of the router's own error, if it made one
	sequence      int    // of the next event of the Responses API
	writeDeadline time.Time
	keepalive     keepalive
}

// api is the endpoint whose shapes the client expects. Anthropic's clients also list models, and mistake paths.
func (x *exchange) api() openai.Endpoint {
	if x.endpoint == "" && x.client.Header["Anthropic-Version"] != nil {
		return openai.Messages
	}
	return x.endpoint
}

// end runs last, also after a panic, which then costs this request and nothing else.
func (x *exchange) end() {
	fault := recover()
	if fault != nil && fault != any(http.ErrAbortHandler) {
		x.server.Log.Error("panic in a request", zap.String("request_id", x.call.ID()), zap.Any("panic", fault), zap.Stack("stack"))
		if x.status == 0 {
			x.refuse(apierror.New(apierror.Internal, "internal_error", "the router failed on this request; its log has the cause"))
			fault = nil
		}
		x.code = "internal_error"
	}
	x.release()
	if running := x.call.End(cmp.Or(x.status, call.StatusClientClosed), x.code); running != nil {
		x.server.follow(running, x.follower, x.call.Tenant().Weight())
	} else {
		x.follower.Release()
	}
	if fault != nil {
		panic(http.ErrAbortHandler) // break the connection, so that a cut answer cannot look whole
	}
	intake.Recycle(x.body)
}

func (x *exchange) refuse(err error) {
	if errors.Is(err, context.Canceled) && x.client.Context().Err() != nil {
		x.answerHangUp()
		return
	}
	refusal := apierror.From(err)
	x.code = cmp.Or(refusal.Code, "invalid_request")
	if x.status != 0 { // only a stream can fail once it has begun
		_ = x.write(openai.ErrorEvent(refusal, x.endpoint, x.sequence)) // nothing is left to do for a client that has gone
		return
	}
	if refusal.RetryAfter > 0 {
		x.writer.Header().Set("Retry-After", refusal.RetryAfterHeader())
		x.writer.Header().Set("Retry-After-Ms", strconv.FormatInt(refusal.RetryAfter.Milliseconds()+1, 10))
	} else if refusal.Kind == apierror.TooBusy {
		x.writer.Header().Set("X-Should-Retry", "false") // or the SDKs retry every 429
	}
	if refusal.Kind == apierror.Unauthenticated {
		x.writer.Header().Set("WWW-Authenticate", "Bearer")
	}
	x.answer(refusal.Kind.HTTPStatus(), "application/json", openai.ErrorBody(refusal, x.api()))
}

// answerHangUp is for a client that has closed only its sending side. It looks the same as one that has gone,
// so its request has been given up, and it must not take the silence for an answer.
func (x *exchange) answerHangUp() {
	refusal := apierror.New(apierror.BadInput, "client_closed", "the request was given up, because the client closed its side of the connection")
	if x.status == 0 {
		x.answer(call.StatusClientClosed, "application/json", openai.ErrorBody(refusal, x.api()))
	} else {
		_ = x.write(openai.ErrorEvent(refusal, x.endpoint, x.sequence)) // it has most likely gone altogether
	}
}

// answer sends a whole response of the router's own.
func (x *exchange) answer(status int, contentType string, body []byte) {
	header := x.writer.Header()
	header.Set("Content-Type", contentType)
	header.Set("Content-Length", strconv.Itoa(len(body)))
	header.Set("X-Content-Type-Options", "nosniff")
	x.commit(status)
	_ = x.write(body) // nothing is left to do for a client that has gone
}

func (x *exchange) answerJSON(value any) error {
	body, err := json.Marshal(value)
	if err == nil {
		x.answer(http.StatusOK, "application/json", body)
	}
	return err
}

func (x *exchange) commit(status int) {
	x.status = status
	x.call.SetRateLimitHeaders(x.writer.Header())
	x.writer.WriteHeader(status)
}

// write gives the client at least Limits.SlowClient for each piece, so that only one
// that has stopped reading is cut off, however long the answer.
func (x *exchange) write(data []byte) error {
	const pieceBytes = 256 << 10
	x.call.TraceAnswer(data)
	for patience := x.server.Limits.SlowClient; len(data) > 0; {
		if now := time.Now(); x.writeDeadline.Sub(now) < patience {
			x.writeDeadline = now.Add(patience + patience/4)
			_ = x.controller.SetWriteDeadline(x.writeDeadline) // fails only once the connection has
		}
		n, err := x.writer.Write(data[:min(len(data), pieceBytes)])
		if err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

// flush sends what has been written, before a wait for more.
func (x *exchange) flush() error {
	err := x.controller.Flush()
	// Over HTTP/2 a deadline ends the stream even while nothing is being written.
	if x.client.ProtoMajor > 1 {
		x.writeDeadline = time.Time{}
		_ = x.controller.SetWriteDeadline(x.writeDeadline) // fails only once the connection has
	}
	return err
}
