// Package telemetry turns the router's state and its requests' records into
// Prometheus metrics and a request log.
//
// Neither holds a prompt or a salt. Labels come from workers, from closed sets, and from
// a bounded number of tenants and adapters. Everything here is safe for concurrent use.
package telemetry

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/kvrouter/kvrouter/internal/call"
)

// Requests is the metrics that records feed.
type Requests struct {
	total, errors, retries, tokenized *prometheus.CounterVec
	attempts, resumes, splits         *prometheus.CounterVec
	pulls, pulledTokens               *prometheus.CounterVec
	prompt, available, predicted      *prometheus.CounterVec
	reportedPrompt, reportedCached    *prometheus.CounterVec
	firstToken, duration, queued      *prometheus.HistogramVec
	usage                             usage
}

// NewRequests registers the metrics of requests.
func NewRequests(registry prometheus.Registerer) *Requests {
	factory := promauto.With(registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	seconds := func(name, help string, labels ...string) *prometheus.HistogramVec {
		buckets := []float64{.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 180, 600}
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	}
	return &Requests{
		total:     counter("kvrouter_requests_total", "Client requests that have ended, by HTTP status; a cut answer has its error's. model is empty for one that was never placed.", "model", "tenant", "adapter", "endpoint", "status"),
		errors:    counter("kvrouter_errors_total", "Errors of the router's own making, and any that ends a stream.", "code"),
		retries:   counter("kvrouter_retries_total", "Attempts after a request's first, those that resume a stream included.", "model"),
		attempts:  counter("kvrouter_attempts_total", "Calls to workers, by how they ended.", "model", "outcome"),
		resumes:   counter("kvrouter_stream_resumes_total", "Attempts that continued another worker's stream, by how they ended.", "model", "outcome"),
		splits:    counter("kvrouter_splits_total", "Attempts that were split into a prefill and a decode leg, by the leg that ended them and how.", "model", "leg", "outcome"),
		tokenized: counter("kvrouter_tokenized_requests_total", "Placed requests, by where their tokens came from: tokenizer, caller, engine or bytes.", "model", "source"),

		prompt:    counter("kvrouter_prompt_tokens_total", "Prompt tokens of served requests, as the router counts them.", "model", "tenant"),
		available: counter("kvrouter_available_cached_tokens_total", "Prompt tokens of served requests that the best-stocked worker had cached.", "model", "tenant"),
		predicted: counter("kvrouter_predicted_cached_tokens_total", "Prompt tokens of served requests that the chosen worker was predicted to have cached.", "model", "tenant"),

		pulls:        counter("kvrouter_pulls_total", "Prefixes that a worker was to copy from another: delivered, missed, stalled or unknown.", "model", "outcome"),
		pulledTokens: counter("kvrouter_pulled_tokens_total", "Prompt tokens that were pulled, going by the engines' counts of cached tokens.", "model"),

		reportedPrompt: counter("kvrouter_reported_prompt_tokens_total", "Prompt tokens of the responses that report cached tokens.", "model", "tenant", "adapter"),
		reportedCached: counter("kvrouter_reported_cached_tokens_total", "Cached tokens that the engines reported.", "model", "tenant", "adapter"),

		usage: usage{
			rows:   map[call.Account]*call.UsageRow{},
			input:  counter("kvrouter_input_tokens_total", "Prompt tokens to bill: the engines' count, or an estimate where they gave none.", "model", "tenant", "adapter", "estimated"),
			output: counter("kvrouter_output_tokens_total", "Generated tokens, counted in the same way.", "model", "tenant", "adapter", "estimated"),
		},

		firstToken: seconds("kvrouter_time_to_first_token_seconds", "From a streamed request's arrival to its first token.", "model", "tenant"),
		duration:   seconds("kvrouter_request_duration_seconds", "From a placed request's arrival to its end.", "model"),
		queued:     seconds("kvrouter_request_queue_seconds", "Time that placed requests waited to be booked.", "model"),
	}
}

// Observe counts one request.
func (m *Requests) Observe(record *call.Record) {
	account := m.usage.observe(record)
	model, tenant := account.Model, account.Tenant
	m.total.WithLabelValues(model, tenant, account.Adapter, string(record.Endpoint), strconv.Itoa(record.FinalStatus())).Inc()
	if record.Code != "" {
		m.errors.WithLabelValues(record.Code).Inc()
	}
	if len(record.Attempts) == 0 {
		return
	}
	if len(record.Attempts) > 1 {
		m.retries.WithLabelValues(model).Add(float64(len(record.Attempts) - 1))
	}
	for _, a := range record.Attempts {
		m.attempts.WithLabelValues(model, a.Verdict.String()).Inc()
		if a.IsPrefill {
			m.splits.WithLabelValues(model, "prefill", a.Verdict.String()).Inc()
		} else if a.Prefill != nil {
			m.splits.WithLabelValues(model, "decode", a.Verdict.String()).Inc()
		}
		if a.Pull.Source != "" {
			m.pulls.WithLabelValues(model, string(a.Pull.Outcome)).Inc()
			m.pulledTokens.WithLabelValues(model).Add(float64(a.Pull.Delivered))
		}
		if a.Resumed {
			m.resumes.WithLabelValues(model, a.Verdict.String()).Inc()
		}
	}
	m.duration.WithLabelValues(model).Observe(record.Duration.Seconds())
	m.queued.WithLabelValues(model).Observe(record.Queued.Seconds())
	if record.FirstToken > 0 {
		m.firstToken.WithLabelValues(model, tenant).Observe(record.FirstToken.Seconds())
	}
	if !record.Computed() {
		return
	}
	m.tokenized.WithLabelValues(model, string(record.TokenSource)).Inc()
	m.prompt.WithLabelValues(model, tenant).Add(float64(record.PromptTokens))
	m.available.WithLabelValues(model, tenant).Add(float64(record.AvailableTokens))
	m.predicted.WithLabelValues(model, tenant).Add(float64(record.PredictedTokens()))
	if usage := record.Usage; usage.HasPrompt && usage.HasCached {
		m.reportedPrompt.WithLabelValues(model, tenant, account.Adapter).Add(float64(usage.Prompt))
		m.reportedCached.WithLabelValues(model, tenant, account.Adapter).Add(float64(usage.Cached))
	}
}
