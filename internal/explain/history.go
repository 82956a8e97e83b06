// Package explain says why each request missed the cache.
//
// A History is handed the record of each finished request. Off the request's path, it
// compares the prompt with earlier ones and with the workers' evictions, and keeps the
// result. It keeps hashes, never tokens or text, and all that it keeps is bounded. It is
// safe for concurrent use.
package explain

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/router"
)

// RequestsKept is how many of the latest requests can be explained.
const RequestsKept = 10_000

const (
	maxBacklog       = 1 << 14
	maxBacklogTokens = 1 << 24
	digestInterval   = 50 * time.Millisecond
	// A client can have its whole answer a moment before the request's record is made.
	recordWait = 250 * time.Millisecond
)

// History explains recent requests. Make one with New, and Run it.
type History struct {
	backlog struct {
		sync.Mutex
		records []*call.Record
		tokens  int
	}
	dropped prometheus.Counter
	missed  *prometheus.CounterVec

	mu         sync.Mutex // is taken before the backlog's
	classifier classifier
	entries    []*entry // a ring
	added      int
	byID       map[string]*entry
	totals     totals
	timeline   timeline
}

// New returns an empty History, and registers its metrics.
func New(fleet *router.Router, registry prometheus.Registerer) *History {
	factory := promauto.With(registry)
	return &History{
		classifier: newClassifier(fleet), entries: make([]*entry, RequestsKept), byID: map[string]*entry{},
		dropped: factory.NewCounter(prometheus.CounterOpts{
			Name: "kvrouter_unexplained_requests_total", Help: "Requests that were left out of the history, because it had fallen behind.",
		}),
		missed: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "kvrouter_missed_tokens_total", Help: "Prompt tokens that a worker had to compute, by cause.",
		}, []string{"cause", "model", "tenant"}),
	}
}

// Observe queues a record. It never waits for one to be explained.
func (h *History) Observe(record *call.Record) {
	b := &h.backlog
	b.Lock()
	defer b.Unlock()
	if len(b.records) >= maxBacklog || b.tokens >= maxBacklogTokens {
		h.dropped.Inc()
		return
	}
	b.records, b.tokens = append(b.records, record), b.tokens+len(record.Tokens)
}

// Run explains what is queued until ctx ends. It goes by the clock, so that requests wake no goroutine.
func (h *History) Run(ctx context.Context) {
	ticks := time.Tick(digestInterval)
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			h.upToDate(func() {})
		}
	}
}

// upToDate explains the backlog, and then runs read under the lock.
func (h *History) upToDate(read func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.backlog.Lock()
	records := h.backlog.records
	h.backlog.records, h.backlog.tokens = nil, 0
	h.backlog.Unlock()
	for _, record := range records {
		h.add(h.classifier.explain(record))
	}
	read()
}

func (h *History) add(e *entry) {
	slot := &h.entries[h.added%len(h.entries)]
	if old := *slot; old != nil {
		for _, id := range [...]string{old.id, old.traceID} {
			if h.byID[id] == old {
				delete(h.byID, id)
			}
		}
	}
	*slot, h.byID[e.id] = e, e
	if e.traceID != "" {
		h.byID[e.traceID] = e
	}
	h.added++
	pair := h.totals.name(e)
	h.timeline.add(e, pair)
	if !e.computed {
		return
	}
	h.totals.add(e, pair)
	for _, m := range e.misses {
		h.missed.WithLabelValues(string(m.cause), pair.Model, pair.Tenant).Add(float64(m.tokens))
	}
}

// Explain returns the account of the latest request with an id or a trace id, or nil. It waits
// a moment for a request that has only just ended.
func (h *History) Explain(ctx context.Context, id string) *pb.ExplainRequestResponse {
	deadline := time.Now().Add(recordWait)
	for {
		late := time.Now().After(deadline)
		var found *entry
		h.upToDate(func() { found = h.byID[id] })
		if found != nil {
			return found.describe()
		}
		if late {
			return nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(digestInterval):
		}
	}
}

// Recent returns the accounts of at most count requests that a filter picks, the latest first. With failed, it picks only errors.
func (h *History) Recent(count int, filter Filter, failed bool) []*pb.ExplainRequestResponse {
	var recent []*pb.ExplainRequestResponse
	h.upToDate(func() {
		for back := 1; back <= min(h.added, len(h.entries)) && len(recent) < count; back++ {
			if e := h.entries[(h.added-back)%len(h.entries)]; filter.Picks(e.model, e.tenant) && (!failed || e.failed()) {
				recent = append(recent, e.describe())
			}
		}
	})
	return recent
}

// Summary sums up the misses of the last Window.
func (h *History) Summary(now time.Time) (summary *pb.SummarizeMissesResponse) {
	h.upToDate(func() { summary = h.totals.summarize(now) })
	return summary
}

// MissedTokens sums up by cause what a filter picks of the last Window.
func (h *History) MissedTokens(now time.Time, filter Filter) (byCause map[string]int) {
	h.upToDate(func() { byCause = h.totals.byCause(now, filter) })
	return byCause
}

// Timeline returns the traffic of the last Window.
func (h *History) Timeline(now time.Time, filter Filter) (t Timeline) {
	h.upToDate(func() { t = h.timeline.read(now, filter) })
	return t
}
