package telemetry

import (
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

// Past this many sides, the one that has been idle longest loses its figures.
const maxSides = 512

type sideRow struct {
	router.SideTotals
	used time.Time
}

// Sides counts the requests of each side of a canary or an alias, so that they can be compared.
type Sides struct {
	requests             *prometheus.CounterVec
	firstToken, duration *prometheus.HistogramVec

	mu   sync.Mutex
	rows map[sideLabels]*sideRow
}

type sideLabels struct{ name, side string }

// NewSides registers the metrics of rollouts.
func NewSides(registry prometheus.Registerer, catalog *lora.Catalog) *Sides {
	factory := promauto.With(registry)
	for _, kind := range []lora.ProblemKind{lora.SourceMissing, lora.UpdateRefused} {
		factory.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "kvrouter_adapter_problems", ConstLabels: prometheus.Labels{"kind": string(kind)},
			Help: "Adapters whose files are gone from their source, or whose new files were refused.",
		}, func() float64 { return float64(len(catalog.WithProblem(kind))) })
	}
	seconds := func(name, help string) *prometheus.HistogramVec {
		buckets := []float64{.01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 180, 600}
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, []string{"name", "side"})
	}
	return &Sides{
		rows: map[sideLabels]*sideRow{},
		requests: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "kvrouter_side_requests_total", Help: "Requests on each side of a canary or an alias: ok, error or client_left.",
		}, []string{"name", "side", "outcome"}),
		firstToken: seconds("kvrouter_side_time_to_first_token_seconds", "From arrival to the first token, of a side's streams that succeeded."),
		duration:   seconds("kvrouter_side_duration_seconds", "From arrival to the end, of a side's requests that succeeded."),
	}
}

func sideOutcome(record *call.Record) string {
	switch attempts := record.Attempts; {
	case record.ClientLeft:
		return "client_left"
	case record.Status >= http.StatusBadRequest || record.Code != "" || len(attempts) > 0 && attempts[len(attempts)-1].Verdict != monitor.Served:
		return "error"
	}
	return "ok"
}

// Observe counts one request.
func (m *Sides) Observe(record *call.Record) {
	if len(record.Sides) == 0 {
		return
	}
	outcome := sideOutcome(record)
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, side := range record.Sides {
		row := m.row(side)
		if row == nil {
			continue
		}
		m.requests.WithLabelValues(side.Name, side.Side, outcome).Inc()
		switch outcome {
		case "error":
			row.Requests, row.Errors = row.Requests+1, row.Errors+1
		case "ok":
			row.Requests, row.DurationSeconds = row.Requests+1, row.DurationSeconds+record.Duration.Seconds()
			m.duration.WithLabelValues(side.Name, side.Side).Observe(record.Duration.Seconds())
			if record.FirstToken > 0 {
				row.FirstTokens, row.FirstTokenSeconds = row.FirstTokens+1, row.FirstTokenSeconds+record.FirstToken.Seconds()
				m.firstToken.WithLabelValues(side.Name, side.Side).Observe(record.FirstToken.Seconds())
			}
		}
	}
}

// row starts afresh for a later canary, and is nil for a request of an earlier one.
func (m *Sides) row(side router.Side) *sideRow {
	labels := sideLabels{side.Name, side.Side}
	row := m.rows[labels]
	if row == nil && len(m.rows) >= maxSides {
		m.dropIdlest()
	}
	switch {
	case row == nil || side.Since.After(row.Since):
		row = &sideRow{SideTotals: router.SideTotals{Side: side}}
		m.rows[labels] = row
	case side.Since.Before(row.Since):
		return nil
	}
	row.used = time.Now()
	return row
}

func (m *Sides) dropIdlest() {
	var idlest *sideRow
	for _, row := range m.rows {
		if idlest == nil || row.used.Before(idlest.used) {
			idlest = row
		}
	}
	delete(m.rows, sideLabels{idlest.Name, idlest.Side.Side})
	for _, vec := range []*prometheus.MetricVec{m.requests.MetricVec, m.firstToken.MetricVec, m.duration.MetricVec} {
		vec.DeletePartialMatch(prometheus.Labels{"name": idlest.Name, "side": idlest.Side.Side})
	}
}

// Totals returns the figures of every side, in no order. Some may be of a canary that is over.
func (m *Sides) Totals() (totals []router.SideTotals) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, row := range m.rows {
		totals = append(totals, row.SideTotals)
	}
	return totals
}
