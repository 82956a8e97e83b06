package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// The package fleet is what routers and agents say over NATS.
func TestEveryReleasedRPCAndFieldRemains(t *testing.T) {
	var lines []string
	for _, name := range []protoreflect.FullName{"kvrouter.v1", "kvrouter.fleet.v1"} {
		protoregistry.GlobalFiles.RangeFilesByPackage(name, func(file protoreflect.FileDescriptor) bool {
			for i := range file.Services().Len() {
				for methods, j := file.Services().Get(i).Methods(), 0; j < methods.Len(); j++ {
					m := methods.Get(j)
					lines = append(lines, fmt.Sprintf("%s(%s) %s", m.FullName(), m.Input().Name(), m.Output().Name()))
				}
			}
			lines = append(lines, fieldsOf(file.Messages())...)
			return true
		})
	}
	requireReleased(t, "testdata/released-protobuf.txt", lines)
}

func fieldsOf(messages protoreflect.MessageDescriptors) (lines []string) {
	for i := range messages.Len() {
		message := messages.Get(i)
		for j := range message.Fields().Len() {
			field := message.Fields().Get(j)
			kind := field.Kind().String()
			if field.Message() != nil {
				kind = string(field.Message().Name())
			}
			if field.Cardinality() == protoreflect.Repeated {
				kind = "repeated " + kind
			}
			lines = append(lines, fmt.Sprintf("%s = %d %s", field.FullName(), field.Number(), kind))
		}
		lines = append(lines, fieldsOf(message.Messages())...)
	}
	return lines
}

func TestEveryReleasedRouteRemains(t *testing.T) {
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	var lines []string
	for path := range openai.Routes() {
		lines = append(lines, "client POST "+path)
	}
	for port, paths := range map[string][]string{
		"client": {"/health", "/v1/models", "/v1/models/demo"},
		"admin":  {"/", "/healthz", "/readyz", "/metrics", "/openapi.json", "/status/state.json", "/debug/pprof/"},
	} {
		for _, path := range paths {
			if r.Do(http.MethodGet, map[string]string{"client": r.URL, "admin": r.AdminURL}[port]+path, nil).Status == http.StatusOK {
				lines = append(lines, port+" GET "+path)
			}
		}
	}
	var document struct{ Paths map[string]map[string]any }
	if err := json.Unmarshal(r.Do(http.MethodGet, r.AdminURL+"/openapi.json", nil).Body, &document); err != nil {
		t.Fatal(err)
	}
	for path, methods := range document.Paths {
		for method := range methods {
			lines = append(lines, "admin "+strings.ToUpper(method)+" "+path)
		}
	}
	requireReleased(t, "testdata/released-routes.txt", lines)
}

// A metric shows its type only once it has a series, so the types are of those that one stream gives a series.
func TestEveryReleasedMetricAndRequestLogKeyRemains(t *testing.T) {
	log := filepath.Join(t.TempDir(), "log")
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--request-log", log)
	r.Served(openai.Chat, rig.Chat("demo", "Hello").With("stream", true))
	var logged map[string]any
	rig.Eventually(t, "the request is logged and counted", func() bool {
		line, _ := os.ReadFile(log)
		metrics := r.Metrics()
		return json.Unmarshal(line, &logged) == nil &&
			strings.Contains(metrics, "kvrouter_reported_cached_tokens_total") && strings.Contains(metrics, "kvrouter_missed_tokens_total")
	})
	var lines []string
	for key := range logged {
		lines = append(lines, "request log "+key)
	}
	for _, metric := range describeMetrics(r) {
		lines = append(lines, metric.name)
		for _, label := range metric.labels {
			lines = append(lines, metric.name+"{"+label+"}")
		}
	}
	for line := range strings.Lines(r.Metrics()) {
		if typed, ok := strings.CutPrefix(strings.TrimSpace(line), "# TYPE kvrouter_"); ok {
			lines = append(lines, "kvrouter_"+typed)
		}
	}
	requireReleased(t, "testdata/released-metrics.txt", lines)
}
