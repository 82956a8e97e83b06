package telemetry

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvrouter/kvrouter/internal/state"
)

// AdapterRegistry is the metrics of the registry's health.
type AdapterRegistry struct{ Store *state.Registry }

var (
	registryLoss = prometheus.NewDesc("kvrouter_registry_loss",
		"1 while the adapter registry may have lost changes that no copy had. /readyz has the cause.", nil, nil)
	registryRecoveries = prometheus.NewDesc("kvrouter_registry_recoveries_total",
		"Times that the adapter registry was found damaged or lacking, and was rebuilt.", nil, nil)
)

// Describe implements prometheus.Collector.
func (AdapterRegistry) Describe(out chan<- *prometheus.Desc) {
	out <- registryLoss
	out <- registryRecoveries
}

// Collect implements prometheus.Collector.
func (a AdapterRegistry) Collect(out chan<- prometheus.Metric) {
	lost := 0.0
	if a.Store.Loss() != "" {
		lost = 1
	}
	out <- prometheus.MustNewConstMetric(registryLoss, gauge, lost)
	out <- prometheus.MustNewConstMetric(registryRecoveries, counter, float64(a.Store.Recoveries()))
}
