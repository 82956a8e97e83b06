package explain

import (
	"math"
	"net/http"
	"runtime"
	"strconv"
	"testing"
	"time"
	"weak"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/engine/vllm"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

func newHistory() (*History, *prometheus.Registry) {
	registry := prometheus.NewRegistry()
	return New(router.New(router.Config{}), registry), registry
}

// coldRecord is a served request that shares nothing with that of another number.
func coldRecord(number, tokens int, start time.Time) *call.Record {
	r := &call.Record{ID: strconv.Itoa(number), Endpoint: openai.Chat, Start: start, Status: http.StatusOK, Attempts: make([]call.AttemptRecord, 1), Scope: testScope}
	r.Model, r.Addressing, r.PromptTokens, r.Tokens = "m", vllm.Dialect{}, tokens, make([]uint32, tokens)
	r.Target.Worker.BlockSize, r.Tokens[0] = 16, uint32(number)
	r.Keys = testScope.AppendKeys(nil, r.Tokens, 16)
	return r
}

func TestAFloodIsCountedAndEverythingStaysBounded(t *testing.T) {
	h, registry := newHistory()
	now := time.Now()
	for i := range maxBacklog + 7 {
		record := coldRecord(i, 1, now)
		record.Tenant = strconv.Itoa(i)
		h.Observe(record)
	}
	summary := h.Summary(now)
	if summary.Requests != maxBacklog || len(summary.Totals) != maxTotals || summary.Totals[0].Tenant != otherTenants || len(h.byID) != RequestsKept {
		t.Errorf("%v requests in %d totals, and %d ids", summary.Requests, len(summary.Totals), len(h.byID))
	}
	families, _ := registry.Gather()
	if series, dropped := len(families[0].Metric), families[1].Metric[0].Counter.GetValue(); series != maxNames+1 || dropped != 7 {
		t.Errorf("%d series of missed tokens, and %v requests dropped", series, dropped)
	}
	oldest := maxBacklog - RequestsKept
	if h.Explain(t.Context(), strconv.Itoa(oldest)) == nil || h.Explain(t.Context(), strconv.Itoa(oldest-1)) != nil {
		t.Error("the history does not hold exactly the latest requests")
	}
	if later := now.Add(Window + time.Second); h.Summary(later).Requests != 0 || h.Timeline(later, Filter{}).Total.Requests != 0 {
		t.Error("requests outlive the window")
	}
}

func TestNoTokensAreKept(t *testing.T) {
	h, _ := newHistory()
	record := coldRecord(1, 1000, time.Now())
	tokens := weak.Make(&record.Tokens[0])
	h.Observe(record)
	explained := h.Explain(t.Context(), "1")
	if runtime.GC(); explained.MissedTokens != 1000 || tokens.Value() != nil {
		t.Errorf("the tokens outlive %v", explained)
	}
	runtime.KeepAlive(h)
}

func TestTheTimelineCoversAllTrafficAndEstimatesQuantiles(t *testing.T) {
	h, _ := newHistory()
	now := time.Now()
	for i := range 200 {
		record := coldRecord(i, 20, now.Add(time.Duration(i-200)*time.Second))
		record.FirstToken = time.Duration(i+1) * time.Millisecond
		h.Observe(record)
	}
	timeline, drawn := h.Timeline(now, Filter{}), 0
	for _, point := range timeline.Points {
		drawn += point.Requests
	}
	if total := timeline.Total; drawn != 200 || timeline.StepSeconds != 10 ||
		math.Abs(total.FirstTokenP50/0.1-1) > 0.05 || math.Abs(total.FirstTokenP90/0.18-1) > 0.05 {
		t.Errorf("%d requests are drawn in steps of %d s; the total is %+v", drawn, timeline.StepSeconds, total)
	}
}

// BenchmarkExplain is the whole background cost of a request of 8,192 tokens, half of them new.
func BenchmarkExplain(b *testing.B) {
	h, _ := newHistory()
	record := coldRecord(0, 8192, time.Now())
	record.CachedTokens, record.AvailableTokens = 4096, 4096
	for i := 0; b.Loop(); i++ {
		record.ID, record.Tokens[4096] = strconv.Itoa(i), uint32(i)
		h.Observe(record)
		h.upToDate(func() {})
	}
}
