package telemetry

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Reloads counts the reloads of the settings.
type Reloads struct {
	succeeded, failed prometheus.Counter
	lastSucceeded     prometheus.Gauge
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
	return &Reloads{total.WithLabelValues("success"), total.WithLabelValues("failure"), last}
}

// Note takes a reload's outcome.
func (r *Reloads) Note(failure error) {
	r.lastSucceeded.Set(one(failure == nil))
	if failure == nil {
		r.succeeded.Inc()
	} else {
		r.failed.Inc()
	}
}
