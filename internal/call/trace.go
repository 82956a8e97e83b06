package call

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// spans are a call's part of a trace, under OpenTelemetry's GenAI conventions. They hold no text of a prompt or
// an answer, and so no error's message. With tracing off they are nil, and every method does nothing.
type spans struct {
	tracer  trace.Tracer
	ctx     context.Context // has the request's span, and is never done
	request trace.Span
	// These are open, or else zero.
	load, attempt step

	responseID    string
	finishReasons []string
}

// JoinTrace starts the call's span, under the caller's own if the headers name one.
// A door calls it first, so that what it refuses is traced too.
func (c *Call) JoinTrace(header http.Header) {
	if c.gate.Tracer != nil && c.record.Endpoint != "" {
		c.startSpan(propagation.TraceContext{}.Extract(context.Background(), propagation.HeaderCarrier(header)))
	}
}

// startPlacement is JoinTrace for a scheduler, whose own span is in its context.
func (c *Call) startPlacement(ctx context.Context) {
	if c.gate.Tracer != nil {
		c.startSpan(trace.ContextWithSpanContext(context.Background(), trace.SpanContextFromContext(ctx)))
	}
}

func (c *Call) startSpan(parent context.Context) {
	tracer := c.gate.Tracer
	ctx, span := tracer.Start(parent, operation(c.record.Endpoint), trace.WithSpanKind(trace.SpanKindClient), trace.WithTimestamp(c.record.Start))
	c.spans, c.record.TraceID = &spans{tracer: tracer, ctx: ctx, request: span}, span.SpanContext().TraceID().String()
}

// operation is the conventions' name for an endpoint, or else the end of its path.
func operation(endpoint openai.Endpoint) string {
	switch endpoint {
	case openai.Chat, openai.Responses, openai.Messages:
		return "chat"
	case openai.Completions:
		return "text_completion"
	}
	return string(endpoint[strings.LastIndexByte(string(endpoint), '/')+1:])
}

func (s *spans) isRecording() bool { return s != nil && s.request.IsRecording() }

// A step is the span of one part of a call. The zero value does nothing.
type step struct{ span trace.Span }

func (s *spans) start(name string) step {
	if !s.isRecording() {
		return step{}
	}
	_, span := s.tracer.Start(s.ctx, name)
	return step{span}
}

// startLoad starts the wait for an adapter, unless every worker of the attempt has it.
// It lasts until a leg is sent, or endLoad. A worker that is retried may have restarted, and loads it again.
func (s *spans) startLoad(attempt *router.Reservation, retried []string) {
	if !s.isRecording() {
		return
	}
	for _, v := range []*router.Reservation{attempt, attempt.PrefillLeg} {
		if v == nil || v.Target.Adapter.Digest == "" || (v.Target.Adapter.State == worker.AdapterReady && !slices.Contains(retried, v.Worker)) {
			continue
		}
		s.load = s.start("load_adapter")
		s.load.span.SetAttributes(attribute.String("kvrouter.worker.id", v.Worker), attribute.String("kvrouter.adapter.version", v.Target.Adapter.Digest))
		return
	}
}

func (s *spans) endLoad(ready bool) {
	if s == nil || s.load.span == nil {
		return
	}
	if !ready {
		markFailed(s.load.span, "not_loaded")
	}
	s.load.span.End()
	s.load = step{}
}

func (s step) end(err error) {
	if s.span == nil {
		return
	}
	if errors.Is(err, context.Canceled) {
		markFailed(s.span, "client_closed")
	} else if err != nil {
		markFailed(s.span, cmp.Or(apierror.From(err).Code, "invalid_request"))
	}
	s.span.End()
}

func markFailed(span trace.Span, errorType string) {
	span.SetAttributes(attribute.String("error.type", errorType))
	span.SetStatus(codes.Error, "")
}

// startLeg makes the span of a call to a worker the parent of the worker's own, also in a trace that is not sampled.
func (s *spans) startLeg(v *router.Reservation, request *http.Request, leg string) step {
	if s == nil {
		return step{}
	}
	s.endLoad(true)
	ctx, span := s.tracer.Start(s.ctx, "attempt", trace.WithSpanKind(trace.SpanKindClient))
	delete(request.Header, "Tracestate") // it is written again if it belongs to this trace
	propagation.TraceContext{}.Inject(ctx, propagation.HeaderCarrier(request.Header))
	if !span.IsRecording() {
		return step{}
	}
	span.SetAttributes(choiceAttributes(&v.Decision)...)
	span.SetAttributes(attribute.String("http.request.method", request.Method))
	if leg != "" {
		span.SetAttributes(attribute.String("kvrouter.attempt.leg", leg))
	}
	return step{span}
}

func (s *spans) startAttempt(a *Attempt, request *http.Request) {
	switch {
	case s == nil:
	case a.split == nil:
		s.attempt = s.startLeg(a.reservation, request, "")
	default:
		s.attempt = s.startLeg(a.reservation, request, "decode")
	}
}

// endAttempt ends the span of the call's latest attempt, as of when that ended.
func (s *spans) endAttempt(a *Attempt) {
	if s != nil && a != nil {
		s.attempt.endLeg(&a.record, a.call.record.Start)
		s.attempt = step{}
	}
}

func choiceAttributes(d *router.Decision) []attribute.KeyValue {
	attributes := []attribute.KeyValue{
		attribute.String("kvrouter.worker.id", d.Worker), attribute.Int("kvrouter.worker.rank", d.Rank),
		attribute.Int("kvrouter.predicted_cached_tokens", d.CachedTokens), attribute.String("kvrouter.token_source", string(d.TokenSource)),
	}
	if address, err := url.Parse(d.URL); err == nil {
		port, _ := strconv.Atoi(cmp.Or(address.Port(), map[string]string{"http": "80", "https": "443"}[address.Scheme]))
		attributes = append(attributes, attribute.String("server.address", address.Hostname()), attribute.Int("server.port", port))
	}
	return attributes
}

func (s step) endLeg(a *AttemptRecord, start time.Time) {
	if s.span == nil {
		return
	}
	s.span.SetAttributes(attribute.String("kvrouter.attempt.outcome", a.Verdict.String()), attribute.Bool("kvrouter.attempt.resumed", a.Resumed))
	if a.Status != 0 {
		s.span.SetAttributes(attribute.Int("http.response.status_code", a.Status))
	}
	if a.Verdict >= monitor.RouterFault {
		markFailed(s.span, a.Verdict.String())
	}
	s.span.End(trace.WithTimestamp(start.Add(a.Ended)))
}

// TraceAnswer takes an answer, or some events of one, as the client gets them.
func (c *Call) TraceAnswer(text []byte) {
	s, endpoint := c.spans, c.record.Endpoint
	if !s.isRecording() || !endpoint.Generates() {
		return
	}
	if s.responseID == "" {
		s.responseID = openai.FirstID(text)
	}
	s.finishReasons = openai.AppendFinishReasons(s.finishReasons, endpoint, text)
}

// endPlacement ends a scheduler's call, of which the router sees only the choice of a worker.
func (s *spans) endPlacement(name string, d *router.Decision, err error) {
	if !s.isRecording() {
		return
	}
	if err == nil {
		name += " " + d.Model
		s.request.SetAttributes(choiceAttributes(d)...)
	}
	s.request.SetName(name)
	step{s.request}.end(err)
}

// end takes a client's finished record, and its request if that was admitted.
func (s *spans) end(r *Record, request *Request) {
	if !s.isRecording() {
		return
	}
	span := s.request
	span.SetAttributes(
		attribute.String("gen_ai.operation.name", operation(r.Endpoint)),
		attribute.String("gen_ai.provider.name", cmp.Or(r.Target.Worker.Engine, "kvrouter")),
		attribute.String("http.route", string(r.Endpoint)), attribute.Int("http.response.status_code", r.Status),
		attribute.Bool("kvrouter.client_left", r.ClientLeft),
	)
	setText := func(key, value string) {
		if value != "" {
			span.SetAttributes(attribute.String(key, strings.ToValidUTF8(value[:min(len(value), 256)], "\uFFFD")))
		}
	}
	setText("kvrouter.request.id", r.ID)
	setText("kvrouter.tenant", r.Tenant)
	setText("gen_ai.response.id", s.responseID)
	setText("gen_ai.conversation.id", request.Header.Get(sessionHeader))
	if body := request.Body; body != nil {
		setText("gen_ai.request.model", cmp.Or(r.Name, body.Model))
		span.SetAttributes(samplingAttributes(body)...)
	}
	if len(r.Attempts) > 0 { // until then the model is any text that a client likes, which must not name a span
		span.SetName(operation(r.Endpoint) + " " + r.Name)
		setText("gen_ai.response.model", r.Name)
		setText("kvrouter.adapter.version", r.Target.Adapter.Digest)
		span.SetAttributes(choiceAttributes(&r.Decision)...)
		span.SetAttributes(usageAttributes(r)...)
	}
	if len(s.finishReasons) > 0 {
		span.SetAttributes(attribute.StringSlice("gen_ai.response.finish_reasons", s.finishReasons))
	}
	if r.Code != "" || (r.Status >= http.StatusBadRequest && !r.ClientLeft) {
		markFailed(span, cmp.Or(r.Code, strconv.Itoa(r.Status)))
	}
	span.End()
}

func samplingAttributes(body *openai.Request) []attribute.KeyValue {
	attributes := []attribute.KeyValue{attribute.Bool("gen_ai.request.stream", body.Stream)}
	if body.MaxTokens > 0 {
		attributes = append(attributes, attribute.Int("gen_ai.request.max_tokens", body.MaxTokens))
	}
	if body.Choices > 1 {
		attributes = append(attributes, attribute.Int("gen_ai.request.choice.count", body.Choices))
	}
	for _, name := range []string{"temperature", "top_p"} {
		if value, err := strconv.ParseFloat(string(body.Field(name)), 64); err == nil {
			attributes = append(attributes, attribute.Float64("gen_ai.request."+name, value))
		}
	}
	return attributes
}

func usageAttributes(r *Record) (attributes []attribute.KeyValue) {
	if r.Usage.HasPrompt {
		attributes = append(attributes, attribute.Int("gen_ai.usage.input_tokens", r.Usage.Prompt),
			attribute.Int("gen_ai.usage.output_tokens", r.Usage.Output), attribute.Bool("kvrouter.usage.estimated", r.Estimated))
	}
	if r.Usage.HasCached {
		attributes = append(attributes, attribute.Int("gen_ai.usage.cache_read.input_tokens", r.Usage.Cached))
	}
	if r.FirstToken > 0 {
		attributes = append(attributes, attribute.Float64("gen_ai.response.time_to_first_chunk", r.FirstToken.Seconds()))
	}
	return attributes
}

func (c *Call) makePlan(ctx context.Context) (*router.Plan, error) {
	span := c.spans.start("tokenize")
	plan, err := c.gate.Router.Plan(ctx, c.routed)
	span.end(err)
	return plan, err
}

func (c *Call) bookLeg(ctx context.Context, leg router.Leg) (*router.Reservation, error) {
	var span step
	if leg.Queue {
		span = c.spans.start("queue")
	}
	reservation, err := c.gate.Router.Book(ctx, c.plan, leg)
	span.end(err)
	return reservation, err
}
