package telemetry

import (
	"bufio"
	"encoding/json"
	"io"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

const requestLogBacklog = 1 << 14

// requestLine is one line of the request log. A figure that is unknown is null.
type requestLine struct {
	Time           time.Time `json:"time"`
	ID             string    `json:"id"`
	TraceID        string    `json:"trace_id,omitempty"`
	Tenant         string    `json:"tenant"`
	Endpoint       string    `json:"endpoint"`
	Model          string    `json:"model"`
	BaseModel      string    `json:"base_model"`
	AdapterVersion string    `json:"adapter_version"`
	Worker         string    `json:"worker"`
	PrefillWorker  string    `json:"prefill_worker,omitempty"`
	Status         int       `json:"status"`
	Cut            bool      `json:"cut"`
	Error          string    `json:"error"`
	Attempts       int       `json:"attempts"`
	Resumes        int       `json:"resumes"`
	// Sides is left out for a request that met no canary and no weighted alias.
	Sides map[string]string `json:"sides,omitempty"`
	// AttemptDetails is left out for a request whose one attempt was served.
	AttemptDetails []attemptLine `json:"attempt_details,omitempty"`

	QueueSeconds      float64  `json:"queue_seconds"`
	FirstTokenSeconds *float64 `json:"first_token_seconds"`
	DurationSeconds   float64  `json:"duration_seconds"`

	PredictedCachedTokens int  `json:"predicted_cached_tokens"`
	PromptTokens          *int `json:"prompt_tokens"`
	CachedTokens          *int `json:"cached_tokens"`
	CompletionTokens      *int `json:"completion_tokens"`
	Estimated             bool `json:"estimated"`
	ClientLeft            bool `json:"client_left"`
}

type attemptLine struct {
	Worker       string  `json:"worker"`
	Outcome      string  `json:"outcome"`
	Status       int     `json:"status"`
	Resumed      bool    `json:"resumed"`
	Trial        bool    `json:"trial"`
	Ejected      bool    `json:"ejected"`
	SentSeconds  float64 `json:"sent_seconds"`
	EndedSeconds float64 `json:"ended_seconds"`
}

func attemptLines(attempts []call.AttemptRecord) (lines []attemptLine) {
	if len(attempts) == 1 && attempts[0].Verdict == monitor.Served && !attempts[0].Trial {
		return nil
	}
	for _, a := range attempts {
		lines = append(lines, attemptLine{a.Worker, a.Verdict.String(), a.Status, a.Resumed, a.Trial, a.Ejected, a.Sent.Seconds(), a.Ended.Seconds()})
	}
	return lines
}

func known[T any](value T, isKnown bool) *T {
	if !isKnown {
		return nil
	}
	return &value
}

// RequestLog writes a JSON line for each request. A slow disk costs lines, which are counted, and never a request.
type RequestLog struct {
	dropped prometheus.Counter
	done    chan struct{}

	mu     sync.RWMutex
	lines  chan *requestLine
	closed bool
}

// NewRequestLog writes to out until Close.
func NewRequestLog(out io.Writer, registry prometheus.Registerer, log *zap.Logger) *RequestLog {
	l := &RequestLog{
		lines: make(chan *requestLine, requestLogBacklog), done: make(chan struct{}),
		dropped: promauto.With(registry).NewCounter(prometheus.CounterOpts{
			Name: "kvrouter_request_log_dropped_total", Help: "Lines of the request log that could not be written.",
		}),
	}
	go l.write(out, log)
	return l
}

// Observe queues a record's line.
func (l *RequestLog) Observe(record *call.Record) {
	usage := record.Usage
	line := &requestLine{
		Time: record.Start.UTC(), ID: record.ID, TraceID: record.TraceID, Tenant: record.Tenant, Endpoint: string(record.Endpoint),
		Model: record.Name, BaseModel: record.Model, AdapterVersion: record.Target.Adapter.Digest, Worker: record.Worker,
		Status: record.FinalStatus(), Cut: record.IsCut(), Error: record.Code, Attempts: len(record.Attempts),
		Sides: record.SidesByName(), Resumes: record.Resumes(), AttemptDetails: attemptLines(record.Attempts),
		QueueSeconds: record.Queued.Seconds(), DurationSeconds: record.Duration.Seconds(),
		FirstTokenSeconds:     known(record.FirstToken.Seconds(), record.FirstToken > 0),
		PredictedCachedTokens: record.PredictedTokens(),
		PromptTokens:          known(usage.Prompt, usage.HasPrompt),
		CachedTokens:          known(usage.Cached, usage.HasCached),
		CompletionTokens:      known(usage.Output, usage.HasPrompt),
		Estimated:             record.Estimated, ClientLeft: record.ClientLeft,
	}
	if record.Prefill != nil {
		line.PrefillWorker = record.Prefill.Worker
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	if l.closed {
		return
	}
	select {
	case l.lines <- line:
	default:
		l.dropped.Inc()
	}
}

func (l *RequestLog) write(out io.Writer, log *zap.Logger) {
	defer close(l.done)
	complaints := rate.Sometimes{Interval: time.Minute}
	buffered := bufio.NewWriterSize(out, 64<<10)
	encoder, unflushed := json.NewEncoder(buffered), 0
	for line := range l.lines {
		unflushed++
		err := encoder.Encode(line)
		if err == nil && len(l.lines) > 0 && buffered.Available() > 8<<10 {
			continue
		}
		if err == nil {
			err = buffered.Flush()
		}
		if err != nil {
			l.dropped.Add(float64(unflushed))
			complaints.Do(func() { log.Warn("the request log cannot be written", zap.Error(err)) })
			// Both keep their first error, and the disk may get room again.
			buffered.Reset(out)
			encoder = json.NewEncoder(buffered)
		}
		unflushed = 0
	}
}

// Close writes what is queued.
func (l *RequestLog) Close() {
	l.mu.Lock()
	l.closed = true
	close(l.lines)
	l.mu.Unlock()
	<-l.done
}
