package explain

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/call"
)

// RateWindow is the span that a rate of requests is taken over.
const RateWindow = 10 * time.Second

// Filter picks the traffic of one base model, one tenant or both. An empty field picks all.
type Filter struct{ Model, Tenant string }

// Picks reports whether the filter picks what a tenant asks of a model.
func (f Filter) Picks(model, tenant string) bool {
	return f.PicksModel(model) && (f.Tenant == "" || f.Tenant == tenant)
}

// PicksModel is Picks for what belongs to no tenant.
func (f Filter) PicksModel(model string) bool { return f.Model == "" || f.Model == model }

// Timeline is recent traffic, in equal steps that end now.
type Timeline struct {
	StepSeconds int     `json:"step_seconds"`
	Points      []Point `json:"points"`
	Total       Total   `json:"total"`
	// The same total by model and by tenant, with the most requests first.
	Models  []Total `json:"models"`
	Tenants []Total `json:"tenants"`
}

// Total is the requests that ended in the last Window.
type Total struct {
	Name string `json:"name,omitempty"`
	Point
	Rate float64 `json:"rate"` // a second, over the last RateWindow
}

// Point is the requests that ended in some span of time.
type Point struct {
	Requests        int `json:"requests"`
	Errors          int `json:"errors"`  // status 500 and above, refused for overload, or cut
	Cut             int `json:"cut"`     // their answer had begun
	Resumed         int `json:"resumed"` // another worker took over their stream
	Split           int `json:"split"`
	Pulled          int `json:"pulled"` // their worker was told to copy a prefix
	PromptTokens    int `json:"prompt_tokens"`
	AvailableTokens int `json:"available_tokens"` // never less than ReusedTokens
	ReusedTokens    int `json:"reused_tokens"`    // as reported, or else as predicted
	// Quantiles of the time to a stream's first token, within 20%; 0 if there was no stream.
	FirstTokenP50 float64 `json:"first_token_p50_seconds"`
	FirstTokenP90 float64 `json:"first_token_p90_seconds"`
}

const (
	pointCount    = 60
	coarseSeconds = int64(Window/time.Second) / pointCount
	// Waits fall in bins that start at 100 µs and double every fourth, up to half an hour.
	bins, binsPerDoubling, shortestWait = 96, 4, 100e-6
)

// A tally is a Point that can still be added to.
type tally struct {
	Point
	waits [bins]uint32
}

func tallyOf(e *entry) (t tally) {
	t.Requests = 1
	if e.cut {
		t.Cut = 1
	}
	if e.failed() {
		t.Errors = 1
	}
	if e.resumed {
		t.Resumed = 1
	}
	if e.decode != nil {
		t.Split = 1
	}
	if slices.ContainsFunc(e.attempts, func(a call.AttemptRecord) bool { return a.Pull.Source != "" }) {
		t.Pulled = 1
	}
	if e.firstToken > 0 {
		bin := binsPerDoubling * math.Log2(e.firstToken.Seconds()/shortestWait)
		t.waits[int(min(max(bin, 0), bins-1))] = 1
	}
	if e.computed {
		t.PromptTokens, t.ReusedTokens = e.promptTokens, e.reused()
		t.AvailableTokens = max(min(e.inEngineTokens(e.availableTokens), e.promptTokens), e.reused())
	}
	return t
}

func (t *tally) add(other *tally) {
	t.Requests += other.Requests
	t.Errors += other.Errors
	t.Cut += other.Cut
	t.Resumed += other.Resumed
	t.Split += other.Split
	t.Pulled += other.Pulled
	t.PromptTokens += other.PromptTokens
	t.AvailableTokens += other.AvailableTokens
	t.ReusedTokens += other.ReusedTokens
	for bin, count := range other.waits {
		t.waits[bin] += count
	}
}

func (t *tally) point() Point {
	point := t.Point
	point.FirstTokenP50, point.FirstTokenP90 = t.quantile(0.5), t.quantile(0.9)
	return point
}

func (t *tally) quantile(q float64) float64 {
	var count, below float64
	for _, n := range t.waits {
		count += float64(n)
	}
	for bin, n := range t.waits {
		if n > 0 && below+float64(n) >= q*count {
			return shortestWait * math.Exp2((float64(bin)+(q*count-below)/float64(n+1))/binsPerDoubling)
		}
		below += float64(n)
	}
	return 0
}

// tallies are kept by a key, and start at zero.
type tallies[K comparable] map[K]*tally

func (t tallies[K]) of(key K) *tally {
	if t[key] == nil {
		t[key] = &tally{}
	}
	return t[key]
}

// A ring holds the latest steps. Steps are numbered from 1970, so that a point keeps its value from one reading to the next.
type ring [pointCount]struct {
	number int64
	byPair tallies[Filter]
}

func (r *ring) add(number int64, pair Filter, t *tally) {
	step := &r[number%pointCount]
	if step.number < number {
		step.number, step.byPair = number, tallies[Filter]{}
	}
	if step.number == number {
		step.byPair.of(pair).add(t)
	}
}

// each visits what a filter picks of the steps from first to last.
func (r *ring) each(first, last int64, filter Filter, visit func(number int64, pair Filter, t *tally)) {
	for _, step := range r {
		for pair, t := range step.byPair {
			if step.number >= first && step.number <= last && filter.Picks(pair.Model, pair.Tenant) {
				visit(step.number, pair, t)
			}
		}
	}
}

// timeline keeps a minute by the second, and the whole Window in longer steps.
type timeline struct{ fine, coarse ring }

func (t *timeline) add(e *entry, pair Filter) {
	unix, counts := e.end().Unix(), tallyOf(e)
	t.fine.add(unix, pair, &counts)
	t.coarse.add(unix/coarseSeconds, pair, &counts)
}

// read draws by the second while that reaches back to the oldest traffic.
func (t *timeline) read(now time.Time, filter Filter) Timeline {
	unix, all := now.Unix(), func(Filter) string { return "" }
	out := Timeline{
		Models:  t.totals(unix, filter, func(pair Filter) string { return pair.Model }),
		Tenants: t.totals(unix, filter, func(pair Filter) string { return pair.Tenant }),
	}
	if totals := t.totals(unix, filter, all); len(totals) > 0 {
		out.Total = totals[0]
	}
	for _, scale := range []struct {
		steps   *ring
		seconds int64
	}{{&t.fine, 1}, {&t.coarse, coarseSeconds}} {
		first, drawn := unix/scale.seconds-pointCount+1, 0
		var sums [pointCount]tally
		scale.steps.each(first, first+pointCount-1, filter, func(number int64, _ Filter, t *tally) { sums[number-first].add(t) })
		out.StepSeconds, out.Points = int(scale.seconds), make([]Point, pointCount)
		for i := range sums {
			out.Points[i], drawn = sums[i].point(), drawn+sums[i].Requests
		}
		if drawn >= out.Total.Requests {
			break
		}
	}
	return out
}

func (t *timeline) totals(unix int64, filter Filter, nameOf func(Filter) string) (totals []Total) {
	sums, lately, last := tallies[string]{}, map[string]int{}, unix/coarseSeconds
	t.coarse.each(last-pointCount+1, last, filter, func(_ int64, pair Filter, t *tally) { sums.of(nameOf(pair)).add(t) })
	// The second that has only begun is left out.
	t.fine.each(unix-int64(RateWindow/time.Second), unix-1, filter, func(_ int64, pair Filter, t *tally) { lately[nameOf(pair)] += t.Requests })
	for name, sum := range sums {
		totals = append(totals, Total{Name: name, Point: sum.point(), Rate: float64(lately[name]) / RateWindow.Seconds()})
	}
	slices.SortFunc(totals, func(a, b Total) int { return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Name, b.Name)) })
	return totals
}
