package telemetry

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvrouter/kvrouter/internal/discovery"
)

// Discovery reads the state of each source of workers at each scrape.
type Discovery func() []discovery.SourceState

var (
	sourceUp      = prometheus.NewDesc("kvrouter_discovery_up", "1 while a --discover source answers.", []string{"source"}, nil)
	sourceWorkers = prometheus.NewDesc("kvrouter_discovery_workers", "Workers in a --discover source's latest answer.", []string{"source"}, nil)
)

// Describe implements prometheus.Collector.
func (Discovery) Describe(out chan<- *prometheus.Desc) {
	out <- sourceUp
	out <- sourceWorkers
}

// Collect implements prometheus.Collector.
func (sources Discovery) Collect(out chan<- prometheus.Metric) {
	for _, source := range sources() {
		name := strings.ToValidUTF8(source.Name, "?") // a path may be any bytes
		out <- prometheus.MustNewConstMetric(sourceUp, gauge, one(source.Up), name)
		out <- prometheus.MustNewConstMetric(sourceWorkers, gauge, float64(source.Workers), name)
	}
}
