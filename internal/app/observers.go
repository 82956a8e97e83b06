package app

import (
	"os"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/explain"
	"github.com/kvrouter/kvrouter/internal/replay"
	"github.com/kvrouter/kvrouter/internal/telemetry"
)

// startObservers sets up all that is told of each finished request.
func (r *Router) startObservers() error {
	r.Registry = prometheus.NewRegistry()
	r.Registry.MustRegister(
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		telemetry.Fleet{Router: r.Core, NATSConnected: r.conn.Connected, BytesInFlight: func() int64 { return r.Frontend.BytesInFlight() }},
	)
	r.Registry.MustRegister(telemetry.AdapterRegistry{Store: r.adapterStore})
	r.history = explain.New(r.Core, r.Registry)
	r.run(r.history.Run)
	r.requests = telemetry.NewRequests(r.Registry)
	r.observers = append(r.observers, r.requests.Observe, r.history.Observe)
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

func (r *Router) observe(record *call.Record) {
	for _, observe := range r.observers {
		observe(record)
	}
}
