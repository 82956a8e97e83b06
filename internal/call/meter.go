package call

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
)

// demand is what a request asks of a worker.
type demand struct {
	prompt    int // tokens, of all its prompts
	sequences int // that it generates
	maxTokens int // of each; 0 for no limit
	// tokenEvents says that its output comes as an event for each token, so that what was seen is all that was generated.
	tokenEvents bool
}

// meter gives each request that a worker ran a count of tokens, and charges the tenant for them.
type meter struct {
	demand demand
	charge charge
	// These read an answer that is passed on in pieces.
	usage openai.UsageFinder
	text  openai.TextCounter
}

// startMeter takes a planned request's predicted cost from its tenant's limits, or refuses it.
func (c *Call) startMeter(ctx context.Context) error {
	if err := c.payForPlan(c.plan); err != nil {
		return err
	}
	body, size := c.request.Body, &c.meter.demand
	if c.caller != Client || !body.Endpoint.RunsModel() {
		return c.meter.charge.take(ctx, *size)
	}
	prompts, tokens := c.plan.PromptSize()
	*size = demand{prompt: tokens, maxTokens: body.MaxTokens, tokenEvents: body.Stream}
	if body.Endpoint.Generates() {
		size.sequences = prompts * body.Choices
	}
	return c.meter.charge.take(ctx, *size)
}

func (c *Call) payForPlan(plan *router.Plan) error {
	if c.request.PayForPlan == nil {
		return nil
	}
	return c.request.PayForPlan(plan.Bytes() - c.request.Body.ListBytes()) // the door has paid for the lists
}

// ReadUsage takes each piece of an answer that was passed on before it was whole.
func (c *Call) ReadUsage(piece []byte) {
	c.meter.usage.Read(piece, &c.record.Usage)
	if c.record.Endpoint.IsOpaque() { // the time says too little of these, which may be batches
		c.meter.text.Read(piece)
		c.record.seenTokens = c.meter.text.Tokens()
	}
}

// lacksOutput reports whether any text in an answer is output that the engine has not counted.
func lacksOutput(endpoint openai.Endpoint, usage openai.Usage) bool {
	if usage.HasPrompt && (endpoint == openai.Completions || endpoint.IsOpaque()) { // its text may be an echo
		return false
	}
	return usage.Output == 0 && (endpoint.Generates() || endpoint.IsOpaque())
}

// close completes a record's usage, settles the charge, and hands the record on.
func (m *meter) close(g *Gate, r *Record) {
	if len(r.Attempts) > 0 && r.Endpoint.RunsModel() {
		m.complete(&g.paces, r)
	}
	m.charge.settle(r.Usage.Prompt + r.Usage.Output)
	g.Observe(r)
}

func (m *meter) complete(paces *paces, r *Record) {
	last, size := r.Attempts[len(r.Attempts)-1], m.demand
	served := last.Verdict == monitor.Served
	switch {
	case r.Usage.HasPrompt && !r.Estimated && (r.seenTokens == 0 || !lacksOutput(r.Endpoint, r.Usage)):
		if !served || size.sequences == 0 {
			return
		}
		output := float64(r.Usage.Output) / float64(size.sequences)
		if m.charge.taken {
			m.charge.ledger.LearnOutput(m.charge.tenant, size.maxTokens, output)
		}
		if !last.Resumed {
			paces.learn(r.Model, last.Ended-last.Sent, output)
		}
	case served || r.FirstToken > 0 || r.ClientLeft && last.Verdict == monitor.Abandoned:
		m.estimate(paces, r)
	}
}

// estimate fills in the figures that the engine has left out.
func (m *meter) estimate(paces *paces, r *Record) {
	last := r.Attempts[len(r.Attempts)-1]
	r.Estimated = true
	if !r.Usage.HasPrompt {
		r.Usage = openai.Usage{Prompt: m.demand.prompt, HasPrompt: true, Output: r.Usage.Output}
		if r.Endpoint.IsOpaque() { // a recording or a batch can be longer than one context
			r.Usage.Prompt = r.PromptTokens
		}
	}
	served := last.Verdict == monitor.Served
	if served && r.Usage.Output > 0 {
		return
	}
	r.Usage.Output = max(r.Usage.Output, r.seenTokens)
	// A worker that failed may have spent the time on nothing.
	if !m.demand.tokenEvents && !last.IsPrefill && (served || r.Code == "") {
		r.Usage.Output = max(r.Usage.Output, m.outputIn(last.Ended-last.Sent, paces, r))
	}
}

// outputIn estimates what a request has generated in so much time.
func (m *meter) outputIn(elapsed time.Duration, paces *paces, r *Record) int {
	size, each := m.demand, int(elapsed/paces.timePerToken(r.Model))
	if r.Endpoint.IsOpaque() {
		size.sequences = 1
	}
	if context := r.Target.Worker.MaxContext; context > 0 {
		each = min(each, max(context-size.prompt/max(size.sequences, 1), 0))
	}
	return size.sequences * min(each, cmp.Or(size.maxTokens, each))
}

// paces learns how long each model takes for a token of output. Nothing else tells how far
// an answer had come that is not streamed. The zero value is ready.
type paces struct {
	mu      sync.Mutex
	byModel map[string]pace
}

// pace is sums that decay, in which a long answer counts for more.
type pace struct{ seconds, tokens float64 }

const (
	usualTimePerToken = 25 * time.Millisecond
	// Of a shorter answer, most of the time is the prompt's.
	minPacedTokens = 16
	maxPacedModels = 1024
)

func (p *paces) learn(model string, elapsed time.Duration, tokens float64) {
	if tokens < minPacedTokens {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.byModel == nil || len(p.byModel) > maxPacedModels {
		p.byModel = map[string]pace{}
	}
	const kept = 0.95
	old := p.byModel[model]
	p.byModel[model] = pace{kept*old.seconds + elapsed.Seconds(), kept*old.tokens + tokens}
}

func (p *paces) timePerToken(model string) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	known, ok := p.byModel[model]
	if !ok {
		return usualTimePerToken
	}
	return max(time.Duration(known.seconds/known.tokens*float64(time.Second)), time.Microsecond)
}
