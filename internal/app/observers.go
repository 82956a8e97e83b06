package app

import (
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
		telemetry.Discovery(r.Discovery.Sources),
		telemetry.Fleet{Router: r.Core, NATSConnected: r.conn.Connected, BytesInFlight: func() int64 { return r.Frontend.BytesInFlight() }},
	)
	r.Registry.MustRegister(telemetry.AdapterRegistry{Store: r.adapterStore})
	r.reloads = telemetry.NewReloads(r.Registry)
	r.Core.WatchProblems(r.problems)
	r.history = explain.New(r.Core, r.Registry)
	r.run(r.history.Run)
	r.requests = telemetry.NewRequests(r.Registry)
	r.watchRollouts()
	r.observers = append(r.observers, r.requests.Observe, r.history.Observe)
	if path := r.options.RequestLog; path != "" {
		file, err := r.appendTo("request-log", path)
		if err != nil {
			return err
		}
		requestLog := telemetry.NewRequestLog(file, r.Registry, r.log)
		r.onClose(requestLog.Close)
		r.observers = append(r.observers, requestLog.Observe)
	}
	if path := r.options.Record; path != "" {
		file, err := r.appendTo("record", path)
		if err != nil {
			return err
		}
		recorder := replay.NewRecorder(file, r.log)
		r.onClose(recorder.Close)
		r.observers = append(r.observers, recorder.Observe)
	}
	return nil
}

func (r *Router) observe(record *call.Record) {
	for _, observe := range r.observers {
		observe(record)
	}
}
