//go:build upgrade

package upgrade

import (
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// These depend on timing, even with the same requests.
var timed = regexp.MustCompile(`events_total|snapshots_total|index_nodes|cached_blocks|in_flight|active_requests`)

// compareMetrics demands the release's values, once the labels that it lacked are summed over. The release's
// dashboard and alerts must sum over those, and so give the same results.
func compareMetrics(t *testing.T, released, now string) {
	before, after := parseMetrics(t, released), parseMetrics(t, now)
	queries := readFile(t, filepath.Join(releaseDir, "deploy/grafana/kvrouter.json")) + readFile(t, filepath.Join(releaseDir, "deploy/prometheus/alerts.yaml"))
	for name, want := range before {
		got := after[name]
		if got == nil || got.GetType() != want.GetType() {
			t.Errorf("%s was a %v, and is gone or has another type", name, want.GetType())
			continue
		}
		labels := labelNames(want)
		sums := sumBy(labels, got)
		for series, wanted := range sumBy(labels, want) {
			if sum, found := sums[series]; !found || sum != wanted && !timed.MatchString(name) {
				t.Errorf("%s%s was %v, and the metric is now %v", name, series, wanted, sums)
			}
		}
		if slices.Equal(labels, labelNames(got)) {
			continue
		}
		for _, use := range regexp.MustCompile(`(sum(?: by \([^)]*\) )?\(rate\()?`+name).FindAllStringSubmatch(queries, -1) {
			if use[1] == "" {
				t.Errorf("%s has new labels, and a query of the release does not sum over them", name)
			}
		}
	}
	// A query may divide one of these by the other with no sum, which matches series by all their labels.
	for part, whole := range map[string]string{
		"kvrouter_reported_cached_tokens_total":  "kvrouter_reported_prompt_tokens_total",
		"kvrouter_predicted_cached_tokens_total": "kvrouter_prompt_tokens_total",
		"kvrouter_available_cached_tokens_total": "kvrouter_prompt_tokens_total",
	} {
		if a, b := labelNames(after[part]), labelNames(after[whole]); !slices.Equal(a, b) {
			t.Errorf("%s has the labels %v, and %s has %v", part, a, whole, b)
		}
	}
}

func parseMetrics(t *testing.T, text string) map[string]*dto.MetricFamily {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(text))
	check(t, err)
	maps.DeleteFunc(families, func(name string, _ *dto.MetricFamily) bool { return !strings.HasPrefix(name, "kvrouter_") })
	if families["kvrouter_requests_total"] == nil {
		t.Fatal("no request was counted")
	}
	return families
}

func labelNames(family *dto.MetricFamily) (names []string) {
	for _, label := range family.Metric[0].Label {
		names = append(names, label.GetName())
	}
	return names
}

// sumBy is Prometheus's sum by. Of a histogram it takes the count, and its buckets' bounds go into the key.
func sumBy(labels []string, family *dto.MetricFamily) map[string]float64 {
	sums := map[string]float64{}
	for _, series := range family.Metric {
		var key []any
		for _, label := range series.Label {
			if slices.Contains(labels, label.GetName()) {
				key = append(key, label.GetName()+"="+label.GetValue())
			}
		}
		for _, bucket := range series.GetHistogram().GetBucket() {
			key = append(key, bucket.GetUpperBound())
		}
		sums[fmt.Sprint(key)] += series.GetCounter().GetValue() + series.GetGauge().GetValue() + float64(series.GetHistogram().GetSampleCount())
	}
	return sums
}
