package replay

import (
	"math"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	// Attainment is the share of requests that must meet the goal at a fleet's capacity.
	Attainment = 0.9
	// LongPrompt is the length above which prompts are also reported on their own.
	LongPrompt = 32000

	decodeGrace = 500 * time.Millisecond
)

// Goal is the service-level objective of each request.
type Goal struct {
	// The first token may take FirstToken, plus PrefillFactor times the prompt's uncached prefill on an idle simulated engine.
	FirstToken    time.Duration
	PrefillFactor float64
	// The rest may take half a second, plus PerToken for each.
	PerToken time.Duration
	// WarmUp is the share of the trace, at its start, that latencies and the goal leave out.
	WarmUp float64
}

// DefaultGoal suits interactive chat.
var DefaultGoal = Goal{FirstToken: time.Second, PrefillFactor: 2, PerToken: 50 * time.Millisecond, WarmUp: 0.15}

func (g Goal) warmUp(t *Trace) int { return int(g.WarmUp * float64(len(t.Requests))) }

func (g Goal) met(o *outcome, engine core.Timing) bool {
	return o.err == nil &&
		(o.firstToken-o.arrival).Seconds() <= g.FirstToken.Seconds()+g.PrefillFactor*coldPrefill(engine, o.input) &&
		o.end-o.firstToken <= decodeGrace+g.PerToken*time.Duration(o.output)
}

// coldPrefill is in seconds.
func coldPrefill(engine core.Timing, tokens int) float64 {
	n := float64(tokens)
	return engine.Step.Seconds() + n*engine.Token.Seconds() + n*n/2*engine.PairNanos/1e9
}

// outcome is what became of one request, simulated or live.
type outcome struct {
	turn
	arrival, firstToken, end time.Duration
	input, output            int
	cached                   int // negative if the engine did not say
	isSplit, isPulled        bool
	err                      error
}

// Result describes one run. A nil figure had nothing to be measured on.
type Result struct {
	// Rate is the requests sent in a second or, in a closed loop of so many Clients, those answered.
	Rate     float64 `json:"rate_rps"`
	Clients  int     `json:"clients,omitempty"`
	Requests int     `json:"requests"`
	Failed   int     `json:"failed"`
	// FirstFailure is why the earliest failed request failed.
	FirstFailure string `json:"first_failure,omitempty"`
	// HitRate is cached tokens over prompt tokens, for the whole trace.
	HitRate *float64 `json:"hit_rate"`

	TTFTMean float64 `json:"ttft_mean_seconds"`
	TTFTP50  float64 `json:"ttft_p50_seconds"`
	TTFTP99  float64 `json:"ttft_p99_seconds"`
	// LaterTTFTP99 leaves out each run's first turn. Only a closed loop has it.
	LaterTTFTP99 float64 `json:"later_turn_ttft_p99_seconds,omitempty"`
	TPOTMean     float64 `json:"tpot_mean_seconds"`
	TPOTP99      float64 `json:"tpot_p99_seconds"`

	GoalMet     float64  `json:"slo_attainment"`
	LongGoalMet *float64 `json:"long_prompt_slo_attainment"`

	// Only a simulation knows these. BusiestWorker is its requests over the mean.
	BusiestWorker *float64 `json:"busiest_worker_ratio,omitempty"`
	AdapterLoads  int      `json:"adapter_loads,omitempty"`
	// Splits and Pulls count the requests that moved KV in each way.
	Splits int `json:"splits,omitempty"`
	Pulls  int `json:"pulls,omitempty"`
}

// summarize takes the outcomes in order of arrival, and leaves the rate to its caller.
func summarize(goal Goal, engine core.Timing, outcomes []outcome, warmUp int) Result {
	result := Result{Requests: len(outcomes)}
	var input, cached, met, long, longMet float64
	var ttfts, laterTTFTs, tpots []float64
	for i := range outcomes {
		o := &outcomes[i]
		if o.err != nil {
			if result.Failed++; result.Failed == 1 {
				result.FirstFailure = o.err.Error()
			}
		} else if o.cached >= 0 {
			input, cached = input+float64(o.input), cached+float64(o.cached)
		}
		if o.isSplit {
			result.Splits++
		} else if o.isPulled {
			result.Pulls++
		}
		if i < warmUp {
			continue
		}
		score := 0.0
		if goal.met(o, engine) {
			score = 1
		}
		if met += score; o.Input > LongPrompt {
			long, longMet = long+1, longMet+score
		}
		if o.err == nil {
			ttfts = append(ttfts, (o.firstToken - o.arrival).Seconds())
		}
		if o.err == nil && o.later {
			laterTTFTs = append(laterTTFTs, (o.firstToken - o.arrival).Seconds())
		}
		if o.err == nil && o.output > 1 {
			tpots = append(tpots, (o.end-o.firstToken).Seconds()/float64(o.output-1))
		}
	}
	result.HitRate, result.LongGoalMet = share(cached, input), share(longMet, long)
	result.GoalMet = met / float64(len(outcomes)-warmUp)
	result.TTFTMean, result.TTFTP50, result.TTFTP99 = spread(ttfts)
	_, _, result.LaterTTFTP99 = spread(laterTTFTs)
	result.TPOTMean, _, result.TPOTP99 = spread(tpots)
	return result
}

func share(part, whole float64) *float64 {
	if whole == 0 {
		return nil
	}
	return new(part / whole)
}

// spread sorts values. Its percentiles are by nearest rank.
func spread(values []float64) (mean, p50, p99 float64) {
	if len(values) == 0 {
		return 0, 0, 0
	}
	slices.Sort(values)
	count := float64(len(values))
	for _, value := range values {
		mean += value / count
	}
	rank := func(share float64) float64 { return values[int(math.Ceil(share*count))-1] }
	return mean, rank(0.5), rank(0.99)
}
