package telemetry

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

// traceFlushTimeout keeps a collector that is down from holding up the router's exit.
const traceFlushTimeout = 3 * time.Second

// Traces sends spans to an OTLP collector, as the OTEL_ variables say. They wait in a bounded queue,
// so a slow collector costs spans and never a request.
type Traces struct {
	// Tracer is nil if tracing is off.
	Tracer trace.Tracer

	provider *sdktrace.TracerProvider
	log      *zap.Logger
}

// StartTraces logs a setting that it cannot use, and leaves tracing off. Such variables are often set for
// a whole cluster, and must not keep a router from serving.
func StartTraces(replica string, registry prometheus.Registerer, log *zap.Logger) *Traces {
	factory := promauto.With(registry)
	counts := spanCounts{
		made: factory.NewCounter(prometheus.CounterOpts{Name: "kvrouter_spans_total", Help: "Sampled spans that have ended."}),
		exported: factory.NewCounter(prometheus.CounterOpts{
			Name: "kvrouter_spans_exported_total", Help: "Spans that the collector took. The others are queued or lost.",
		}),
	}
	t := &Traces{log: log}
	exporter, err := newExporter()
	if err != nil {
		log.Error("tracing is off", zap.Error(err))
	}
	if exporter == nil || err != nil {
		return t
	}
	service, err := resource.New(context.Background(), resource.WithTelemetrySDK(),
		resource.WithAttributes(attribute.String("service.name", "kvrouter"), attribute.String("service.instance.id", replica)), resource.WithFromEnv())
	if err != nil {
		log.Warn("part of OTEL_RESOURCE_ATTRIBUTES is left out", zap.Error(err))
	}
	queue := sdktrace.NewBatchSpanProcessor(&reportingExporter{exporter, counts, log, rate.Sometimes{Interval: time.Minute}})
	t.provider = sdktrace.NewTracerProvider(sdktrace.WithResource(service), sdktrace.WithSpanProcessor(countingQueue{queue, counts}))
	t.Tracer = t.provider.Tracer("github.com/kvrouter/kvrouter")
	log.Info("tracing is on")
	return t
}

// otlpSetting returns the variable for traces, or else the one for all signals.
func otlpSetting(suffix string) (name, value string) {
	for _, name = range []string{"OTEL_EXPORTER_OTLP_TRACES_" + suffix, "OTEL_EXPORTER_OTLP_" + suffix} {
		if value = strings.TrimSpace(os.Getenv(name)); value != "" {
			break
		}
	}
	return name, value
}

// newExporter returns nil if tracing is not asked for. The exporters read their variables themselves,
// but would send to localhost in place of an endpoint that is missing or malformed.
func newExporter() (sdktrace.SpanExporter, error) {
	variable, endpoint := otlpSetting("ENDPOINT")
	kinds := strings.ToLower(strings.TrimSpace(cmp.Or(os.Getenv("OTEL_TRACES_EXPORTER"), "otlp")))
	switch {
	case endpoint == "" || kinds == "none" || strings.EqualFold(strings.TrimSpace(os.Getenv("OTEL_SDK_DISABLED")), "true"):
		return nil, nil
	case !strings.Contains(kinds, "otlp"):
		return nil, fmt.Errorf("OTEL_TRACES_EXPORTER is %q; it must be otlp or none", kinds)
	}
	if u, err := url.Parse(endpoint); err != nil || u.Host == "" || (u.Scheme != "http" && u.Scheme != "https") {
		return nil, fmt.Errorf("%s must be a URL that starts with http:// or https://, for gRPC too", variable)
	}
	switch variable, protocol := otlpSetting("PROTOCOL"); protocol {
	case "", "http/protobuf", "http/json":
		return otlptracehttp.New(context.Background())
	case "grpc":
		return otlptracegrpc.New(context.Background())
	default:
		return nil, fmt.Errorf("%s is %q; it must be http/protobuf, http/json or grpc", variable, protocol)
	}
}

// Close sends what is queued.
func (t *Traces) Close() {
	if t.provider == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), traceFlushTimeout)
	defer cancel()
	if err := t.provider.Shutdown(ctx); err != nil {
		t.log.Warn("the last spans could not be sent", zap.Error(err))
	}
}

// spanCounts show what is lost, of which the SDK's queue says nothing.
type spanCounts struct{ made, exported prometheus.Counter }

type countingQueue struct {
	sdktrace.SpanProcessor
	spanCounts
}

func (q countingQueue) OnEnd(span sdktrace.ReadOnlySpan) {
	q.made.Inc()
	q.SpanProcessor.OnEnd(span)
}

type reportingExporter struct {
	sdktrace.SpanExporter
	spanCounts
	log        *zap.Logger
	complaints rate.Sometimes
}

// ExportSpans keeps its error from the SDK, which would print each one beside the log.
func (e *reportingExporter) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	if err := e.SpanExporter.ExportSpans(ctx, spans); err != nil {
		e.complaints.Do(func() { e.log.Warn("spans cannot be sent to the collector", zap.Error(err)) })
	} else {
		e.exported.Add(float64(len(spans)))
	}
	return nil
}
