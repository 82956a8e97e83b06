package app

import (
	"net/http"
	"os"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kvrouter/kvrouter/api"
	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/dashboard"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/replay"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/telemetry"
)

// startObservers sets up all that is told of each finished request.
func (r *Router) startObservers() error {
	r.Registry = prometheus.NewRegistry()
	r.Registry.MustRegister(
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		telemetry.Fleet{Router: r.Core, NATSConnected: r.conn.Connected, BytesInFlight: func() int64 { return r.Frontend.BytesInFlight() }},
	)
	r.history = explain.New(r.Core, r.Registry)
	r.run(r.history.Run)
	r.observers = append(r.observers, telemetry.NewRequests(r.Registry).Observe, r.history.Observe)
	if path := r.options.RequestLog; path != "" {
		file, err := r.appendTo(path)
		if err != nil {
			return flagError("request-log", err)
		}
		requestLog := telemetry.NewRequestLog(file, r.Registry, r.log)
		r.onClose(requestLog.Close)
		r.observers = append(r.observers, requestLog.Observe)
	}
	if path := r.options.Record; path != "" {
		file, err := r.appendTo(path)
		if err != nil {
			return flagError("record", err)
		}
		recorder := replay.NewRecorder(file, r.log)
		r.onClose(recorder.Close)
		r.observers = append(r.observers, recorder.Observe)
	}
	return nil
}

func (r *Router) appendTo(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err == nil {
		r.onClose(func() { _ = file.Close() }) // its writer has reported any failed write
	}
	return file, err
}

func (r *Router) observe(record *router.Record) {
	for _, observe := range r.observers {
		observe(record)
	}
}

func (r *Router) adminHandler() (http.Handler, error) {
	rest, err := r.service.REST()
	if err != nil {
		return nil, err
	}
	mux := http.NewServeMux()
	handleProbes(mux, r.Core.Ready)
	mux.Handle("/v1/", rest)
	mux.Handle("GET /metrics", r.forReaders(promhttp.HandlerFor(r.Registry, promhttp.HandlerOpts{MaxRequestsInFlight: 16})))
	mux.Handle("GET /openapi.json", r.forReaders(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(api.OpenAPI) // nothing is left to do for a client that has gone
	})))
	page := dashboard.Dashboard{Router: r.Core, Catalog: r.catalog, History: r.history, Policy: r.options.Policy}
	for pattern, handler := range page.Routes() {
		mux.Handle(pattern, r.forReaders(handler))
	}
	// A page on another site must not be able to post to a router on the operator's loopback.
	return http.NewCrossOriginProtection().Handler(mux), nil
}

// forReaders demands the read role. It offers Basic, so that a browser asks for the token.
func (r *Router) forReaders(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if err := r.tokens.Authorize(request.Header.Get("Authorization"), access.Read); err != nil {
			w.Header().Set("WWW-Authenticate", `Basic realm="kvrouter"`)
			http.Error(w, err.Error(), openai.AsError(err).Status)
			return
		}
		next.ServeHTTP(w, request)
	})
}
