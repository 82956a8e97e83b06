package e2e

import (
	"encoding/json"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// queriesIn collects the PromQL of a dashboard or a rule file.
func queriesIn(node any) (queries []string) {
	switch node := node.(type) {
	case []any:
		for _, item := range node {
			queries = append(queries, queriesIn(item)...)
		}
	case map[string]any:
		for key, value := range node {
			if text, ok := value.(string); ok && (key == "expr" || key == "query" && node["type"] == "query") {
				queries = append(queries, text)
			}
			queries = append(queries, queriesIn(value)...)
		}
	}
	return queries
}

func TestDashboardAndAlertsNameOnlyMetricsAndLabelsThatExist(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	explanationOf(r, r.Served(openai.Chat, rig.Chat("demo", rig.Prose(1, 50)).With("stream", true)))
	labelsOf, labelName := map[string][]string{}, regexp.MustCompile(`(\w+)!?=~?"`)
	for _, series := range regexp.MustCompile(`(?m)^(kvrouter_\w+)(\{.*\})? `).FindAllStringSubmatch(r.Metrics(), -1) {
		labelsOf[series[1]] = []string{"job"} // Prometheus adds it
		for _, label := range labelName.FindAllStringSubmatch(series[2], -1) {
			labelsOf[series[1]] = append(labelsOf[series[1]], label[1])
		}
	}
	// Some series appear only after a fault. The reference lists them, and its own test keeps it true.
	reference, err := os.ReadFile("../../docs/metrics.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, row := range regexp.MustCompile("(?m)^\\| `(kvrouter_\\w+)` \\| ([^|]*) \\|").FindAllStringSubmatch(string(reference), -1) {
		if name := row[1]; labelsOf[name] == nil {
			labelsOf[name] = append(strings.Split(row[2], ", "), "job")
		}
		if name := row[1] + "_bucket"; labelsOf[name] == nil && strings.HasSuffix(row[1], "_seconds") {
			labelsOf[name] = append(strings.Split(row[2], ", "), "job", "le")
		}
	}
	metricName, grouping := regexp.MustCompile(`kvrouter\w*`), regexp.MustCompile(`(?:by|on) \(([^)]*)\)`)
	for path, decode := range map[string]func([]byte, any) error{"grafana/kvrouter.json": json.Unmarshal, "prometheus/alerts.yaml": yaml.Unmarshal} {
		var document any
		if data, err := os.ReadFile("../../deploy/" + path); err != nil || decode(data, &document) != nil || len(queriesIn(document)) < 8 {
			t.Fatalf("%s cannot be read, or has too few queries: %v", path, err)
		}
		for _, query := range queriesIn(document) {
			var known, used []string
			for _, name := range metricName.FindAllString(query, -1) {
				if known = append(known, labelsOf[name]...); labelsOf[name] == nil {
					t.Errorf("%s names %s, which the router does not export", path, name)
				}
			}
			for _, match := range slices.Concat(labelName.FindAllStringSubmatch(query, -1), grouping.FindAllStringSubmatch(query, -1)) {
				used = append(used, strings.Split(match[1], ", ")...)
			}
			if unknown := slices.DeleteFunc(used, func(label string) bool { return slices.Contains(known, label) }); len(unknown) > 0 || known == nil {
				t.Errorf("%s: no metric has the labels %q in %s", path, unknown, query)
			}
		}
	}
}

func TestTraceContextReachesTheEngine(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	r := rig.Serve(t, workers)
	headers := []string{
		"Traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "Tracestate", "vendor=a,other=b",
		"Baggage", "user=7", "X-Request-Id", "from-the-gateway",
	}
	for _, stream := range []bool{false, true} {
		r.Served(openai.Chat, rig.Chat("demo", "Hello").With("stream", stream), headers...)
		received := workers[0].Requests()
		for header := range slices.Chunk(headers, 2) {
			if got := received[len(received)-1].Header.Values(header[0]); !slices.Equal(got, header[1:]) {
				t.Errorf("the engine got %s: %q, want %q", header[0], got, header[1])
			}
		}
	}
}
