package replay

import (
	"bytes"
	"context"
	"encoding/json"
	"encoding/xml"
	"errors"
	"math"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/scheduler"
)

var smallWorkload = workload{requests: 300, tenants: 20, systemBlocks: [2]int{8, 24}, openChats: 20, lastTurn: 0.3}

func simulate(t *testing.T, s *Setup, rate float64) Result {
	t.Helper()
	result, err := s.Simulate(t.Context(), rate)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestARepeatedPromptHitsAndItsTimesFollowTheStepModel(t *testing.T) {
	prompt := Request{Input: 2000, Output: 11, Blocks: []uint32{1, 2, 3, 4}}
	later := prompt
	later.At = 100 * 24 * time.Hour // an idle stretch takes no time to simulate
	got := simulate(t, defaults(&Trace{Requests: []Request{prompt, later}, BlockTokens: BlockTokens}, 8, 430_000, scheduler.PolicyCost), 0)
	const (
		cold = 0.006 + 2000*25e-6 + 2000*1000*1.2e-9
		warm = 0.006 + 464*25e-6 + 464*(1536+232)*1.2e-9
		step = 0.006 + 25e-6 + 2004.5*48e-9
	)
	for name, pair := range map[string][2]float64{
		"hit rate": {*got.HitRate, 1536.0 / 4000}, "TTFT p99": {got.TTFTP99, cold}, "TTFT p50": {got.TTFTP50, warm},
		"TTFT mean": {got.TTFTMean, (cold + warm) / 2}, "TPOT": {got.TPOTMean, step}, "goal": {got.GoalMet, 1},
	} {
		if math.Abs(pair[0]-pair[1]) > 1e-7 {
			t.Errorf("%s is %v, want %v", name, pair[0], pair[1])
		}
	}
}

func TestThePooledCacheEvictsTheOldestPromptFromItsEnd(t *testing.T) {
	a, b := Request{Input: 31, Blocks: []uint32{1, 2, 3, 4}}, Request{Input: 20, Blocks: []uint32{5, 6}}
	other := b
	other.Adapter = "x"
	trace := &Trace{Requests: []Request{a, b, a, b, other}, BlockTokens: 10}
	for cacheTokens, hits := range map[int]float64{100: 30 + 10, 40: 20 + 10, 30: 10, 20: 0} {
		if got := trace.PooledHitRate(cacheTokens); got != hits/122 {
			t.Errorf("a cache of %d tokens hit %v, want %v", cacheTokens, got*122, hits)
		}
	}
}

func TestHitsDependOnEventsReachingTheIndex(t *testing.T) {
	setup := defaults(smallWorkload.trace(), 8, 430_000, scheduler.PolicyCost)
	pooled, informed := setup.Trace.PooledHitRate(8*430_000), simulate(t, setup, 0)
	if again := simulate(t, setup, 0); !reflect.DeepEqual(again, informed) {
		t.Errorf("two runs differ: %+v and %+v", informed, again)
	}
	setup.Fleet.EventDelay = time.Hour
	if blind := simulate(t, setup, 0); *informed.HitRate < 0.95*pooled || *blind.HitRate > 0.85*pooled {
		t.Errorf("hit rates: pooled %.3f, with events %.3f, without %.3f", pooled, *informed.HitRate, *blind.HitRate)
	}
}

func TestALightLoadWithOneShortSystemPromptUsesEveryCache(t *testing.T) {
	const chats, blocks, workers, cacheTokens = 12, 40, 4, 200_000
	trace := &Trace{BlockTokens: BlockTokens}
	for turn := range 3 * chats {
		r := Request{At: time.Duration(turn) * time.Minute, Input: blocks*BlockTokens + 1, Output: 10, Blocks: []uint32{1}}
		for i := range blocks {
			r.Blocks = append(r.Blocks, uint32(2+turn%chats*blocks+i))
		}
		trace.Requests = append(trace.Requests, r)
	}
	// The chats overflow one cache, and no two are ever in flight together.
	got := simulate(t, defaults(trace, workers, cacheTokens, scheduler.PolicyCost), 0)
	if pooled := trace.PooledHitRate(workers * cacheTokens); *got.HitRate < 0.9*pooled {
		t.Errorf("hit %.3f, and the pooled cache %.3f", *got.HitRate, pooled)
	}
}

func TestRequestsThatFailMissTheGoalAndSayWhy(t *testing.T) {
	trace := mustRead(t, firstLine+"\n"+secondLine)
	got := simulate(t, defaults(trace, 1, 1024, scheduler.PolicyCost), 0)
	if got.Failed != 1 || got.GoalMet != 0.5 || !strings.Contains(got.FirstFailure, "do not fit") {
		t.Errorf("%+v", got)
	}
}

func TestCapacityIsWhereTheGoalIsLost(t *testing.T) {
	setup := defaults(smallWorkload.trace(), 2, 200_000, scheduler.PolicyRoundRobin)
	best, err := setup.Capacity(t.Context(), func(float64) {})
	if err != nil {
		t.Fatal(err)
	}
	if at, past := simulate(t, setup, best.Rate), simulate(t, setup, 1.2*best.Rate); !reflect.DeepEqual(at, best) || at.GoalMet < Attainment || past.GoalMet >= Attainment {
		t.Errorf("at %.2f a second %.3f meet the goal, and a fifth above that %.3f", best.Rate, at.GoalMet, past.GoalMet)
	}
}

func TestACapacitySearchThatCannotEndSaysWhy(t *testing.T) {
	short := firstLine + "\n" + secondLine
	strict := defaults(mustRead(t, short), 1, 430_000, scheduler.PolicyCost)
	strict.Goal = Goal{}
	for want, setup := range map[string]*Setup{
		"same timestamp": defaults(mustRead(t, firstLine), 1, 430_000, scheduler.PolicyCost),
		"too short":      defaults(mustRead(t, short), 1, 430_000, scheduler.PolicyCost),
		"no rate":        strict,
	} {
		if _, err := setup.Capacity(t.Context(), func(float64) {}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := strict.Capacity(ctx, func(float64) {}); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled search gave %v", err)
	}
}

func TestCostHalvesAdapterLoadsWithoutOverloadingAWorker(t *testing.T) {
	w := adapterWorkload
	w.requests = 1000
	trace := w.trace()
	ours := simulate(t, defaults(trace, 8, 430_000, scheduler.PolicyCost), 10)
	blind := simulate(t, defaults(trace, 8, 430_000, scheduler.PolicyRoundRobin), 10)
	if 2*ours.AdapterLoads > blind.AdapterLoads || *ours.BusiestWorker > 2 {
		t.Errorf("%d loads against %d, and the busiest worker has %.2f times the mean", ours.AdapterLoads, blind.AdapterLoads, *ours.BusiestWorker)
	}
}

func TestAComparisonGivesATableJSONAndAPlot(t *testing.T) {
	w := smallWorkload
	w.requests = 150
	comparison := Comparison{
		Setup: *defaults(w.trace(), 2, 100_000, ""), Curves: true, Progress: func(string) {},
		Policies: []scheduler.Policy{scheduler.PolicyCost, scheduler.PolicyRoundRobin},
	}
	report, err := comparison.Run(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if blind := report.Policies[1]; report.Capacity <= blind.Capacity || *report.HitRate <= *blind.HitRate {
		t.Errorf("cost is not ahead:\n%s", report.Table())
	}
	if table := report.Table(); !strings.Contains(table, "CAPACITY\ncost ") || !strings.Contains(table, "/s\nround-robin ") {
		t.Errorf("the table is:\n%s", table)
	}
	var fields map[string]any
	if data, err := json.Marshal(report); err != nil || json.Unmarshal(data, &fields) != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"hit_rate", "pooled_hit_rate", "ttft_mean_seconds", "capacity_rps"} {
		if value, _ := fields[name].(float64); value <= 0 {
			t.Errorf("%s is %v", name, fields[name])
		}
	}
	var svg struct {
		Lines []struct{} `xml:"g>polyline"`
	}
	if plot := report.Plot(); xml.Unmarshal(plot, &svg) != nil || len(svg.Lines) != 8 || bytes.Contains(plot, []byte("NaN")) {
		t.Errorf("the plot is not four panels of two lines:\n%s", plot)
	}
}
