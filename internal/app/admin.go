package app

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kvrouter/kvrouter/api"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/dashboard"
)

func (r *Router) adminHandler() (http.Handler, error) {
	rest, err := r.service.REST()
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	handleProbes(mux, r.ready)
	mux.Handle("/v1/", rest)
	mux.Handle("GET /metrics", r.forReaders(promhttp.HandlerFor(r.Registry, promhttp.HandlerOpts{MaxRequestsInFlight: 16})))
	mux.Handle("GET /openapi.json", r.forReaders(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(api.OpenAPI) // nothing is left to do for a client that has gone
	})))
	page := dashboard.Dashboard{
		Router: r.Core, Catalog: r.catalog, Aliases: r.aliases,
		History: r.history, API: r.service, Usage: r.requests.Usage, Policy: r.options.Policy,
	}
	for pattern, handler := range page.Routes() {
		mux.Handle(pattern, r.forReaders(handler))
	}
	mux.Handle("/debug/pprof/", r.forRole(access.Admin, profiles()))
	// A page on another site must not be able to post to a router on the operator's loopback.
	protected := http.NewCrossOriginProtection().Handler(mux)
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		protected.ServeHTTP(timedWriter{w, r.options.SlowClientTimeout}, request)
	}), nil
}

// timedWriter cuts off a client that has stopped reading, which could otherwise hold a place at /metrics
// for ever. The clock starts at each write, since a call may take minutes before it answers.
type timedWriter struct {
	http.ResponseWriter
	patience time.Duration
}

// Write starts the clock anew for each piece, so that a long answer reaches a client that keeps reading.
func (w timedWriter) Write(data []byte) (written int, err error) {
	const pieceBytes = 256 << 10
	for {
		_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(w.patience)) // fails only once the connection has
		n, err := w.ResponseWriter.Write(data[written:min(len(data), written+pieceBytes)])
		if written += n; err != nil || written == len(data) {
			return written, err
		}
	}
}

func (w timedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (r *Router) forReaders(next http.Handler) http.Handler { return r.forRole(access.Read, next) }

// forRole demands a role. It offers Basic, so that a browser asks for the token, but not when the status page polls with
// one that is no longer good: the browser would hold that poll back behind a prompt, and the page could not say why.
func (r *Router) forRole(role access.Role, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if err := r.tokens.Authorize(request.Header.Get("Authorization"), role); err != nil {
			challenge := `Basic realm="kvrouter"`
			if request.Header.Get("X-Requested-With") != "" && request.Header.Get("Authorization") != "" {
				challenge = "Bearer"
			}
			w.Header().Set("WWW-Authenticate", challenge)
			http.Error(w, err.Error(), apierror.From(err).Kind.HTTPStatus())
			return
		}
		next.ServeHTTP(w, request)
	})
}

// handleProbes adds liveness, which checks the process only, and readiness.
func handleProbes(mux *http.ServeMux, ready func() (bool, string)) {
	answer := func(w http.ResponseWriter, ok bool, words string) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		if !ok {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
		_, _ = w.Write([]byte(words + "\n")) // nothing is left to do for a client that has gone
	}
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { answer(w, true, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		ok, words := ready()
		answer(w, ok, words)
	})
}
