package replay

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// Comparison runs one setup under several policies.
type Comparison struct {
	Setup    Setup
	Policies []scheduler.Policy // at least one
	Rate     float64            // 0 keeps the trace's pace
	Capacity bool               // also search for each policy's capacity
	Curves   bool               // also run a range of rates, for Report.Plot; implies Capacity
	// Progress is told of each step, from several goroutines at once.
	Progress func(status string)
}

// Report is the result of a comparison. At its top level, it repeats the first policy's figures.
type Report struct {
	PolicyReport
	Simulated   bool `json:"simulated"`
	Workers     int  `json:"workers"`
	CacheTokens int  `json:"cache_tokens"`
	// PooledHitRate is that of one LRU cache as large as all the workers'.
	PooledHitRate float64        `json:"pooled_hit_rate"`
	Policies      []PolicyReport `json:"policies"`
}

// PolicyReport is one policy's figures. Its Result is at the comparison's rate.
type PolicyReport struct {
	Policy string `json:"policy"`
	Result
	Capacity   float64  `json:"capacity_rps,omitempty"`
	AtCapacity *Result  `json:"at_capacity,omitempty"`
	Curve      []Result `json:"curve,omitempty"`
}

// Run does the comparison, on all cores.
func (c *Comparison) Run(ctx context.Context) (*Report, error) {
	policies := make([]PolicyReport, len(c.Policies))
	if err := c.forEach(policies, func(s *Setup, p *PolicyReport) error { return c.measure(ctx, s, p) }); err != nil {
		return nil, err
	}
	if c.Curves {
		if err := c.forEach(policies, func(s *Setup, p *PolicyReport) error { return c.sweep(ctx, s, p, policies) }); err != nil {
			return nil, err
		}
	}
	return NewReport(c.Setup.Trace, c.Setup.Fleet, true, policies), nil
}

// NewReport sets at least one policy's figures beside the pooled cache's.
func NewReport(trace *Trace, fleet Fleet, simulated bool, policies []PolicyReport) *Report {
	return &Report{
		PolicyReport: policies[0], Policies: policies, Simulated: simulated,
		Workers: fleet.Workers, CacheTokens: fleet.CacheTokens, PooledHitRate: trace.PooledHitRate(fleet.Workers * fleet.CacheTokens),
	}
}

func (c *Comparison) forEach(policies []PolicyReport, job func(*Setup, *PolicyReport) error) error {
	var group sync.WaitGroup
	errs, cores := make([]error, len(policies)), make(chan struct{}, runtime.GOMAXPROCS(0))
	for i, policy := range c.Policies {
		cores <- struct{}{}
		group.Go(func() {
			defer func() { <-cores }()
			setup := c.Setup
			setup.Router.Scheduler.Policy, policies[i].Policy = policy, string(policy)
			errs[i] = job(&setup, &policies[i])
		})
	}
	group.Wait()
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil }); i >= 0 {
		return fmt.Errorf("policy %s: %w", c.Policies[i], errs[i])
	}
	return nil
}

func (c *Comparison) measure(ctx context.Context, s *Setup, p *PolicyReport) (err error) {
	c.Progress(fmt.Sprintf("%s: replaying %d requests", p.Policy, len(s.Trace.Requests)))
	if p.Result, err = s.Simulate(ctx, c.Rate); err != nil {
		return err
	}
	if p.Failed == p.Requests {
		return errors.New("every request failed: " + p.FirstFailure)
	}
	if !c.Capacity && !c.Curves {
		return nil
	}
	best, err := s.Capacity(ctx, func(rate float64) {
		c.Progress(fmt.Sprintf("%s: searching for the capacity, at %.4g requests/s", p.Policy, rate))
	})
	p.Capacity, p.AtCapacity = best.Rate, &best
	return err
}

// sweep runs from a light load to one past the best capacity, and stops once the policy has collapsed.
func (c *Comparison) sweep(ctx context.Context, s *Setup, p *PolicyReport, all []PolicyReport) error {
	const steps, collapsed = 12, 0.5
	top := 0.0
	for i := range all {
		top = max(top, 1.2*all[i].Capacity)
	}
	for step := 1; step <= steps; step++ {
		rate := top * float64(step) / steps
		c.Progress(fmt.Sprintf("%s: drawing its curve, at %.4g requests/s", p.Policy, rate))
		result, err := s.Simulate(ctx, rate)
		if err != nil {
			return err
		}
		if p.Curve = append(p.Curve, result); result.GoalMet < collapsed {
			break
		}
	}
	at := slices.IndexFunc(p.Curve, func(r Result) bool { return r.Rate > p.Capacity })
	if at < 0 {
		at = len(p.Curve)
	}
	p.Curve = slices.Insert(p.Curve, at, *p.AtCapacity)
	return nil
}
