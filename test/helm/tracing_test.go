package helm

import (
	"fmt"
	"strings"
	"testing"
)

func TestTracingValuesBecomeTheStandardVariables(t *testing.T) {
	variables := func(values string) string {
		return fmt.Sprint(find(render(t, "a", "models", valuesFile(t, values)), "env"))
	}
	if got := variables(""); strings.Contains(got, "OTEL_") {
		t.Errorf("with no endpoint, the variables are %s", got)
	}
	got := variables(`tracing: {endpoint: "http://collector:4317", protocol: grpc, sampleRatio: 0, headersSecret: {name: otlp, key: headers}}`)
	for _, want := range []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT value:http://collector:4317]", "OTEL_EXPORTER_OTLP_PROTOCOL value:grpc]", "OTEL_TRACES_SAMPLER_ARG value:0]",
		"OTEL_EXPORTER_OTLP_HEADERS valueFrom:map[secretKeyRef:map[key:headers name:otlp]]",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("%s lacks %s", got, want)
		}
	}
	if _, err := helm(t, "template", "a", chart, "--set=tracing.endpoint=collector:4317"); err == nil {
		t.Error("an endpoint with no scheme is accepted")
	}
}
