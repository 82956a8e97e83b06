package explain

import (
	"math"
	"net/http"
	"time"
)

// Timeline is recent traffic, in equal steps that end now.
type Timeline struct {
	StepSeconds int     `json:"step_seconds"`
	Points      []Point `json:"points"`
	Total       Point   `json:"total"`
}

// Point is the requests that ended in some span of time.
type Point struct {
	Requests        int `json:"requests"`
	Errors          int `json:"errors"` // status 500 and above, or refused for overload
	PromptTokens    int `json:"prompt_tokens"`
	AvailableTokens int `json:"available_tokens"` // never less than ReusedTokens
	ReusedTokens    int `json:"reused_tokens"`    // as reported, or else as predicted
	// Quantiles of the time to a stream's first token, within 20%; 0 if there was no stream.
	FirstTokenP50 float64 `json:"first_token_p50_seconds"`
	FirstTokenP90 float64 `json:"first_token_p90_seconds"`
}

const (
	windowSeconds = int64(Window / time.Second)
	pointCount    = 60
	// Waits fall in bins that start at 100 µs and double every fourth, up to half an hour.
	bins, binsPerDoubling, shortestWait = 96, 4, 100e-6
)

type second struct {
	unix int64
	Point
	waits [bins]uint32
}

// timeline is a ring of seconds.
type timeline [windowSeconds]second

func (t *timeline) add(e *entry) {
	unix := e.end().Unix()
	s := &t[unix%windowSeconds]
	if s.unix != unix {
		*s = second{unix: unix}
	}
	s.Requests++
	if e.status >= http.StatusInternalServerError || e.status == http.StatusTooManyRequests {
		s.Errors++
	}
	if e.firstToken > 0 {
		bin := binsPerDoubling * math.Log2(e.firstToken.Seconds()/shortestWait)
		s.waits[int(min(max(bin, 0), bins-1))]++
	}
	if e.computed {
		s.PromptTokens += e.promptTokens
		s.ReusedTokens += e.reused()
		s.AvailableTokens += max(min(e.availableTokens, e.promptTokens), e.reused())
	}
}

// read takes the shortest step that reaches back to the oldest traffic.
func (t *timeline) read(now time.Time) Timeline {
	end, step := now.Unix()+1, int64(1)
	oldest := end
	for i := range t {
		if unix := t[i].unix; unix >= end-windowSeconds {
			oldest = min(oldest, unix)
		}
	}
	for _, step = range []int64{1, 2, 5, windowSeconds / pointCount} {
		if end-oldest <= step*(pointCount-1) {
			break
		}
	}
	out := Timeline{StepSeconds: int(step), Total: t.sum(end-windowSeconds, end)}
	// Steps start at multiples of their length, so that a point keeps its value from one reading to the next.
	end += (step - end%step) % step
	for from := end - step*pointCount; from < end; from += step {
		out.Points = append(out.Points, t.sum(from, from+step))
	}
	return out
}

func (t *timeline) sum(from, to int64) Point {
	var sum second
	for unix := from; unix < to; unix++ {
		s := &t[unix%windowSeconds]
		if s.unix != unix {
			continue
		}
		sum.Requests += s.Requests
		sum.Errors += s.Errors
		sum.PromptTokens += s.PromptTokens
		sum.AvailableTokens += s.AvailableTokens
		sum.ReusedTokens += s.ReusedTokens
		for bin, count := range s.waits {
			sum.waits[bin] += count
		}
	}
	sum.FirstTokenP50, sum.FirstTokenP90 = sum.quantile(0.5), sum.quantile(0.9)
	return sum.Point
}

func (s *second) quantile(q float64) float64 {
	var count, below float64
	for _, n := range s.waits {
		count += float64(n)
	}
	for bin, n := range s.waits {
		if n > 0 && below+float64(n) >= q*count {
			return shortestWait * math.Exp2((float64(bin)+(q*count-below)/float64(n+1))/binsPerDoubling)
		}
		below += float64(n)
	}
	return 0
}
