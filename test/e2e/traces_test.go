package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	collectorpb "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

// The tests of this file set variables, and so do not run in parallel.

// collector is an OTLP receiver.
type collector struct {
	collectorpb.UnimplementedTraceServiceServer
	mu    sync.Mutex
	spans []*tracepb.Span
	text  string // all that it has been sent
}

func (c *collector) Export(_ context.Context, in *collectorpb.ExportTraceServiceRequest) (*collectorpb.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.text += in.String()
	for _, resource := range in.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			c.spans = append(c.spans, scope.Spans...)
		}
	}
	return &collectorpb.ExportTraceServiceResponse{}, nil
}

func (c *collector) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var in collectorpb.ExportTraceServiceRequest
	if body, _ := io.ReadAll(r.Body); r.URL.Path != "/v1/traces" || r.Header.Get("X-Key") != "a b" || proto.Unmarshal(body, &in) != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	_, _ = c.Export(r.Context(), &in)
}

// collectAt makes the routers that start next send their spans to a handler.
func collectAt(t testing.TB, handler http.Handler) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.URL)
	t.Setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b")
	t.Setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
}

const callerSpan = "00f067aa0ba902b7"

func traceID(number int) string     { return fmt.Sprintf("%032x", number) }
func traceparent(number int) string { return "00-" + traceID(number) + "-" + callerSpan + "-01" }

// awaitTrace returns the span under the caller's, which ends last, and then its children in the order of their start.
func (c *collector) awaitTrace(t *testing.T, number int) (request *tracepb.Span, children []*tracepb.Span) {
	t.Helper()
	under := func(parent string) []*tracepb.Span {
		c.mu.Lock()
		defer c.mu.Unlock()
		return slices.DeleteFunc(slices.Clone(c.spans), func(s *tracepb.Span) bool {
			return fmt.Sprintf("%x", s.TraceId) != traceID(number) || fmt.Sprintf("%x", s.ParentSpanId) != parent
		})
	}
	rig.Eventually(t, "the collector has the request's span", func() bool { return len(under(callerSpan)) == 1 })
	request = under(callerSpan)[0]
	children = under(fmt.Sprintf("%x", request.SpanId))
	slices.SortFunc(children, func(a, b *tracepb.Span) int { return int(int64(a.StartTimeUnixNano - b.StartTimeUnixNano)) })
	return request, children
}

func attributeOf(span *tracepb.Span, key string) string {
	for _, a := range span.Attributes {
		if a.Key == key {
			_, value, _ := strings.Cut(a.Value.String(), ":")
			return strings.Trim(value, `" `)
		}
	}
	return ""
}

// outline names each span, with its worker, its error and any of the further attributes.
func outline(spans []*tracepb.Span, further ...string) string {
	var names []string
	for _, s := range spans {
		name := s.Name
		for _, key := range append([]string{"kvrouter.worker.id", "error.type"}, further...) {
			name += " " + attributeOf(s, key)
		}
		names = append(names, strings.Join(strings.Fields(name), " "))
	}
	return strings.Join(names, ", ")
}

func TestSpansReachAnOTLPReceiver(t *testing.T) {
	c, logPath := &collector{}, filepath.Join(t.TempDir(), "log")
	collectAt(t, c)
	t.Setenv("OTEL_RESOURCE_ATTRIBUTES", "team=search")
	w := rig.Worker(t, sim.Config{Name: "a"})
	r := rig.Serve(t, []*sim.Server{w, rig.Worker(t, sim.Config{Name: "b"})},
		"--request-log", logPath, "--tenants", keyFile(t, "tenants:\n- {name: acme, keys: [<acme>]}"))
	// Adding an adapter loads it on one worker, and the requests go to the other.
	r.Call(http.MethodPost, "/v1/router/workers/a/drain", nil, nil)
	addAdapter(r, "sql", adapterFolder(t, "1"))
	r.Call(http.MethodPost, "/v1/router/workers/a/undrain", nil, nil)
	r.Call(http.MethodPost, "/v1/router/workers/b/drain", nil, nil)
	body := rig.Chat("sql", "zebra "+rig.Prose(1, 100)).With("stream", true).With("temperature", 0.5).With("cache_salt", "zebra")
	traced := func(number int) []string {
		return bearer("acme", "Traceparent", traceparent(number), "Tracestate", "vendor=1", "X-Session-Id", "talk")
	}

	reply := r.Served(openai.Chat, body, traced(1)...)
	_, children := c.awaitTrace(t, 1)
	if got := outline(children); got != "tokenize, queue, load_adapter a, attempt a" {
		t.Fatalf("the spans are %s", got)
	}
	sent := lastRequestTo(t, w, openai.Chat).Header
	if want := fmt.Sprintf("00-%s-%x-01", traceID(1), children[3].SpanId); sent.Get("Traceparent") != want || sent.Get("Tracestate") != "vendor=1" {
		t.Errorf("the worker got %v, want %s", sent, want)
	}
	var explained pb.ExplainRequestResponse
	r.Call(http.MethodGet, "/v1/router/requests/"+traceID(1), nil, &explained)
	if explained.RequestId != reply.Header.Get("X-Request-Id") {
		t.Errorf("the trace is explained as %v", &explained)
	}
	rig.Eventually(t, "the log has the trace id", func() bool {
		return strings.Contains(string(orPanic(os.ReadFile(logPath))), `"trace_id":"`+traceID(1))
	})

	rig.Eventually(t, "the adapter is known to be loaded", func() bool {
		return slices.ContainsFunc(r.State("a").Adapters, func(a worker.Adapter) bool { return a.State == worker.AdapterReady })
	})
	reply = r.Served(openai.Chat, body.With("stream_options", rig.Body{"include_usage": true}), traced(2)...)
	request, children := c.awaitTrace(t, 2)
	if got := outline(children); request.Name != "chat sql" || got != "tokenize, queue, attempt a" || reply.Usage.Cached == 0 {
		t.Errorf("with the adapter loaded, %s has the spans %s", request.Name, got)
	}
	for key, want := range map[string]any{
		"operation.name": "chat", "provider.name": "vllm", "request.model": "sql", "response.model": "sql", "request.max_tokens": 4,
		"request.stream": true, "request.temperature": 0.5, "conversation.id": sent.Get("X-Session-Id"),
		"response.id":        openai.FirstID(reply.Body),
		"usage.input_tokens": reply.Usage.Prompt, "usage.output_tokens": 4, "usage.cache_read.input_tokens": reply.Usage.Cached,
	} {
		if got := attributeOf(request, "gen_ai."+key); got == "" || got != fmt.Sprint(want) {
			t.Errorf("gen_ai.%s is %q, want %v", key, got, want)
		}
	}
	if !strings.Contains(attributeOf(request, "gen_ai.response.finish_reasons"), "length") ||
		attributeOf(request, "gen_ai.response.time_to_first_chunk") == "" {
		t.Errorf("the span is %v", request)
	}

	r.Post(openai.Chat, body, "Traceparent", traceparent(3))
	r.Post(openai.Chat, body.With("model", "missing"), traced(4)...)
	r.Post(openai.Chat, body.With("max_tokens", "zebra"), traced(5)...)
	r.Served(openai.Messages, rig.Chat("demo", "zebra"), traced(6)...)
	r.Do(http.MethodPost, r.AdminURL+"/v1/router/query", rig.Body{"model": "demo", "prompt": "zebra"}, "Traceparent", traceparent(7))
	client, ctx := pb.NewRouterClient(r.Dial()), metadata.AppendToOutgoingContext(t.Context(), "traceparent", traceparent(8))
	booked := orPanic(client.Reserve(ctx, &pb.ReserveRequest{Model: "demo", Prompt: "zebra"}))
	orPanic(client.Release(ctx, &pb.ReleaseRequest{ReservationId: booked.ReservationId}))
	for number, want := range map[int]string{
		3: "chat missing_api_key", 4: "chat model_not_found, tokenize model_not_found", 5: "chat sql a 400, tokenize, queue, attempt a rejected",
		6: "chat demo a, tokenize, queue, attempt a", 7: "query demo a, tokenize", 8: "reserve demo a, tokenize",
	} {
		request, children := c.awaitTrace(t, number)
		if got := outline(append([]*tracepb.Span{request}, children...)); got != want {
			t.Errorf("trace %d is %q, want %q", number, got, want)
		}
	}

	r.Served(openai.Chat, body, bearer("acme", "Traceparent", strings.TrimSuffix(traceparent(9), "1")+"0")...)
	if got := lastRequestTo(t, w, openai.Chat).Header.Get("Traceparent"); !strings.Contains(got, traceID(9)) || !strings.HasSuffix(got, "-00") {
		t.Errorf("a trace that is not sampled goes on as %s", got)
	}
	r.Served(openai.Chat, body, bearer("acme", "Traceparent", "nonsense", "Tracestate", "vendor=1")...)
	if got := lastRequestTo(t, w, openai.Chat).Header; len(got.Get("Traceparent")) != len(traceparent(1)) || got["Tracestate"] != nil {
		t.Errorf("a malformed trace goes on as %v", got)
	}
	rig.Eventually(t, "nothing is booked", r.IsIdle)
	r.Close()
	if slices.ContainsFunc(c.spans, func(s *tracepb.Span) bool { return fmt.Sprintf("%x", s.TraceId) == traceID(9) }) {
		t.Error("a trace that is not sampled was sent")
	}
	if strings.Contains(c.text, "zebra") || !strings.Contains(c.text, `"kvrouter"`) || !strings.Contains(c.text, `"search"`) {
		t.Errorf("the collector got %s", c.text)
	}
}

func TestEachRetryAndResumeHasItsOwnSpan(t *testing.T) {
	c := &collector{}
	collectAt(t, c)
	workers := rig.Workers(t, 2, sim.Config{})
	r := rig.Serve(t, workers)
	for number, test := range []struct {
		faults sim.Faults
		want   string
	}{
		{sim.Faults{Status: 500}, "tokenize, queue, attempt a failed false, attempt b false"},
		{sim.Faults{CutAfterTokens: 5}, "tokenize, queue, attempt a broken false, attempt b true"},
	} {
		body := rig.Chat("demo", rig.Prose(number, 400))
		setFaults(t, workers[0], sim.Faults{})
		r.Served(openai.Chat, body, "X-Kvrouter-Worker", "a")
		setFaults(t, workers[0], test.faults)
		r.Served(openai.Chat, longStream(body), "Traceparent", traceparent(1+number))
		request, children := c.awaitTrace(t, 1+number)
		if got := outline(children, "kvrouter.attempt.resumed"); got != test.want || request.Status.GetCode() != tracepb.Status_STATUS_CODE_UNSET {
			t.Fatalf("the spans are %s, under %v", got, request)
		}
		for i, w := range workers {
			if got := lastRequestTo(t, w, openai.Chat).Header.Get("Traceparent"); !strings.Contains(got, fmt.Sprintf("%x", children[2+i].SpanId)) {
				t.Errorf("worker %d got %s", i, got)
			}
		}
	}
}

func TestTheLastSpansAreSentOverGRPCOnShutdown(t *testing.T) {
	c, listener, server := &collector{}, orPanic(net.Listen("tcp", rig.AnyPort)), grpc.NewServer()
	collectorpb.RegisterTraceServiceServer(server, c)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	t.Setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://"+listener.Addr().String())
	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
	t.Setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--queue-wait", "50ms")
	unblock := closeWorkers(r, "a")
	r.Post(openai.Completions, completion(rig.Tokens(1, 6000)), "Traceparent", traceparent(1))
	unblock()
	r.Drain(0)
	request, children := c.awaitTrace(t, 1)
	if got := outline(append(children, request)); got != "tokenize, queue queue_timeout, text_completion queue_timeout" {
		t.Errorf("the spans are %s", got)
	}
}

func TestACollectorThatHangsCostsSpansAndNoRequest(t *testing.T) {
	c, open := &collector{}, make(chan struct{})
	collectAt(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { <-open; c.ServeHTTP(w, r) }))
	t.Setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
	r := serveMocks(t, []*mock{startMock(t, "a", answerOK)})
	release := sync.OnceFunc(func() { close(open) })
	defer release()
	for range 50 {
		r.Served(openai.Chat, hello)
	}
	rig.Eventually(t, "every span has ended", func() bool { return gaugeValue(r, "kvrouter_spans_total") == 200 })
	release()
	r.Close()
	if len(c.spans) == 0 || len(c.spans) > 16 {
		t.Errorf("a queue and a batch of 8 spans kept %d", len(c.spans))
	}
}

func TestWithTracingOffTheHeadersPassUnchanged(t *testing.T) {
	for _, test := range []struct{ variable, value, complaint string }{
		{"OTEL_EXPORTER_OTLP_ENDPOINT", "", ""},
		{"OTEL_SDK_DISABLED", "True", ""},
		{"OTEL_TRACES_EXPORTER", "none", ""},
		{"OTEL_TRACES_EXPORTER", "zipkin", "must be otlp or none"},
		{"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "127.0.0.1:1", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT must be a URL"},
		{"OTEL_EXPORTER_OTLP_PROTOCOL", "thrift", "must be http/protobuf"},
	} {
		t.Run(test.variable+"="+test.value, func(t *testing.T) {
			collectAt(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("spans were sent") }))
			t.Setenv(test.variable, test.value)
			engine := startMock(t, "a", answerOK)
			r := serveMocks(t, []*mock{engine})
			r.Served(openai.Chat, hello, "Traceparent", traceparent(1), "Tracestate", "Any text")
			if got := engine.lastHeader(); got.Get("Traceparent") != traceparent(1) || got.Get("Tracestate") != "Any text" {
				t.Errorf("the worker got %v", got)
			}
			log := rig.Text(r.Logs.FilterMessageSnippet("tracing").All())
			if (log == "") != (test.complaint == "") || !strings.Contains(log, test.complaint) {
				t.Errorf("the log says %q", log)
			}
		})
	}
}

func TestBothLegsOfASplitHaveASpan(t *testing.T) {
	c := &collector{}
	collectAt(t, c)
	for number, engine := range []string{sim.VLLM, sim.SGLang} { // in turn, and at once
		prefill := rig.Worker(t, sim.Config{Name: "p", Engine: engine, Role: worker.Prefill})
		decode := rig.Worker(t, sim.Config{Name: "d", Engine: engine, Role: worker.Decode})
		r := rig.Serve(t, []*sim.Server{prefill, decode}, "--tokenizer", "builtin", "--split", "always")
		r.Served(openai.Chat, rig.Chat("demo", rig.Prose(1, 200)), "Traceparent", traceparent(1+number))
		_, children := c.awaitTrace(t, 1+number)
		for leg, w := range map[string]*sim.Server{"prefill": prefill, "decode": decode} {
			parent := lastRequestTo(t, w, openai.Chat).Header.Get("Traceparent")
			if len(children) != 4 || !slices.ContainsFunc(children, func(s *tracepb.Span) bool {
				return attributeOf(s, "kvrouter.attempt.leg") == leg && strings.Contains(parent, fmt.Sprintf("%x", s.SpanId))
			}) {
				t.Errorf("on %s, the %s worker got %s, and the spans are %s", engine, leg, parent, outline(children, "kvrouter.attempt.leg"))
			}
		}
	}
}
