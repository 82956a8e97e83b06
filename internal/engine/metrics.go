package engine

import (
	"context"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// MaxRanks bounds the data-parallel ranks of one worker.
const MaxRanks = 1024

// Metrics holds the lines of an engine's Prometheus text by metric name. Only the few that are asked for get parsed.
type Metrics map[string][]string

// Sample is one line of metrics.
type Sample struct {
	labels []*dto.LabelPair
	Value  float64
}

// Metrics scrapes path. An engine that has no such route has no metrics.
func (c *Client) Metrics(ctx context.Context, path string) (Metrics, error) {
	text, err := c.Do(ctx, http.MethodGet, path, nil)
	if err != nil && !Absent(err) {
		return nil, err
	}
	return ParseMetrics(text), nil
}

// ParseMetrics sorts Prometheus text by metric name.
func ParseMetrics(text []byte) Metrics {
	metrics := Metrics{}
	for line := range strings.Lines(string(text)) {
		if end := strings.IndexAny(line, "{ "); end > 0 {
			metrics[line[:end]] = append(metrics[line[:end]], line)
		}
	}
	return metrics
}

// parsers keeps their buffers, which would otherwise be most of an idle router's garbage.
var parsers = sync.Pool{New: func() any { return new(expfmt.NewTextParser(model.UTF8Validation)) }}

// Samples returns a metric's usable samples. The parser gets one line at a time, since it would refuse them all for a bad one.
func (m Metrics) Samples(name string) (samples []Sample) {
	parser := parsers.Get().(*expfmt.TextParser)
	defer parsers.Put(parser)
	for _, line := range m[name] {
		families, err := parser.TextToMetricFamilies(strings.NewReader(strings.TrimSpace(line) + "\n"))
		for _, sample := range families[name].GetMetric() {
			if value := sample.GetUntyped().GetValue(); err == nil && value >= 0 && !math.IsInf(value, 0) {
				samples = append(samples, Sample{sample.Label, value})
			}
		}
	}
	return samples
}

// Label returns a label's value, or "" if the sample has none.
func (s Sample) Label(name string) string {
	for _, label := range s.labels {
		if label.GetName() == name {
			return label.GetValue()
		}
	}
	return ""
}

// Count returns a label's value as a number that is not negative, or else 0.
func (s Sample) Count(label string) int {
	n, err := strconv.ParseUint(s.Label(label), 10, 31)
	if err != nil {
		return 0
	}
	return int(n)
}

// First returns a metric's first sample, or the zero Sample.
func (m Metrics) First(name string) Sample {
	return append(m.Samples(name), Sample{})[0]
}

// Started is when the process began, or 0. Python's multi-process exporter does not say.
func (m Metrics) Started() float64 { return m.First("process_start_time_seconds").Value }

// RankMetrics names the metrics behind RankVitals in one dialect.
type RankMetrics struct {
	Label                                string // holds the rank's number
	Running, Waiting                     string
	PromptTokens, CachedTokens, Finished string
}

// Ranks gathers each rank's figures. Ranks are numbered by the order of their
// labels, because a server may run only some ranks of a larger group.
func (m Metrics) Ranks(names RankMetrics) []RankVitals {
	running, prompt := m.sums(names.Running, names.Label), m.sums(names.PromptTokens, names.Label)
	waiting, cached, finished := m.sums(names.Waiting, names.Label), m.sums(names.CachedTokens, names.Label), m.sums(names.Finished, names.Label)
	numbers := slices.AppendSeq(slices.Collect(maps.Keys(running)), maps.Keys(prompt))
	slices.Sort(numbers)
	numbers = slices.Compact(numbers)
	ranks := make([]RankVitals, min(len(numbers), MaxRanks))
	for i, n := range numbers[:len(ranks)] {
		ranks[i] = RankVitals{
			Requests:     int(min(running[n]+waiting[n], math.MaxInt32)),
			Waiting:      int(min(waiting[n], math.MaxInt32)),
			HasCounters:  len(prompt) > 0 && len(finished) > 0,
			PromptTokens: prompt[n], CachedTokens: cached[n], Finished: finished[n],
		}
	}
	return ranks
}

// sums adds up a metric's samples by the number in a label.
func (m Metrics) sums(name, label string) map[int]float64 {
	sums := map[int]float64{}
	for _, sample := range m.Samples(name) {
		sums[sample.Count(label)] += sample.Value
	}
	return sums
}
