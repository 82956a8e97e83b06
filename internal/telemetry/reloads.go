package telemetry

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Reloads counts the reloads of the settings.
type Reloads struct {
	succeeded, failed prometheus.Counter
	lastSucceeded     prometheus.Gauge
	lastFailure       atomic.Pointer[error]
}

// NewReloads registers their metrics. The start counts as a success for the gauge.
func NewReloads(registry prometheus.Registerer) *Reloads {
	total := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: "kvrouter_config_reloads_total", Help: "Reloads on SIGHUP, by outcome: success or failure.",
	}, []string{"outcome"})
	last := promauto.With(registry).NewGauge(prometheus.GaugeOpts{
		Name: "kvrouter_config_last_reload_successful", Help: "0 if the latest reload failed, so that older settings are in force.",
	})
	last.Set(1)
	return &Reloads{succeeded: total.WithLabelValues("success"), failed: total.WithLabelValues("failure"), lastSucceeded: last}
}

// Note takes a reload's outcome.
func (r *Reloads) Note(failure error) {
	r.lastFailure.Store(&failure)
	r.lastSucceeded.Set(one(failure == nil))
	if failure == nil {
		r.succeeded.Inc()
	} else {
		r.failed.Inc()
	}
}

// Failure is why the latest reload failed, or nil.
func (r *Reloads) Failure() error {
	if failure := r.lastFailure.Load(); failure != nil {
		return *failure
	}
	return nil
}
