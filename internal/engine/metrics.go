package engine

import (
	"bytes"
	"context"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// MaxRanks bounds the data-parallel ranks of one worker.
const MaxRanks = 1024

// Metrics holds an engine's Prometheus samples by name, without histogram buckets.
type Metrics map[string][]Sample

// Sample is one line of metrics.
type Sample struct {
	labels string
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

// ParseMetrics reads Prometheus text, and passes over lines that it cannot read.
func ParseMetrics(text []byte) Metrics {
	metrics := Metrics{}
	for raw := range bytes.Lines(text) {
		end := bytes.IndexAny(raw, "{ ")
		if end <= 0 || raw[0] == '#' || bytes.HasSuffix(raw[:end], []byte("_bucket")) {
			continue
		}
		line := string(raw)
		name, rest, labels := line[:end], line[end:], ""
		if closing := strings.LastIndexByte(rest, '}'); rest[0] == '{' && closing > 0 {
			labels, rest = rest[1:closing], rest[closing+1:]
		}
		number, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
		if value, err := strconv.ParseFloat(number, 64); err == nil && value >= 0 && !math.IsInf(value, 0) {
			metrics[name] = append(metrics[name], Sample{labels, value})
		}
	}
	return metrics
}

// Label returns a label's value, or "" if the sample has none.
func (s Sample) Label(name string) string {
	for rest := s.labels; ; {
		key, after, _ := strings.Cut(rest, "=")
		quoted, err := strconv.QuotedPrefix(after)
		if err != nil {
			return ""
		}
		if strings.Trim(key, ", ") == name {
			value, _ := strconv.Unquote(quoted)
			return value
		}
		rest = after[len(quoted):]
	}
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
	if len(m[name]) == 0 {
		return Sample{}
	}
	return m[name][0]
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
	var numbers []int
	for _, name := range []string{names.Running, names.PromptTokens} {
		for _, sample := range m[name] {
			numbers = append(numbers, sample.Count(names.Label))
		}
	}
	slices.Sort(numbers)
	numbers = slices.Compact(numbers)
	ranks := make([]RankVitals, min(len(numbers), MaxRanks))
	for i := range ranks {
		sum := func(name string) (total float64) {
			for _, sample := range m[name] {
				if sample.Count(names.Label) == numbers[i] {
					total += sample.Value
				}
			}
			return total
		}
		ranks[i] = RankVitals{
			Requests:     int(min(sum(names.Running)+sum(names.Waiting), math.MaxInt32)),
			HasCounters:  len(m[names.PromptTokens]) > 0 && len(m[names.Finished]) > 0,
			PromptTokens: sum(names.PromptTokens),
			CachedTokens: sum(names.CachedTokens),
			Finished:     sum(names.Finished),
		}
	}
	return ranks
}
