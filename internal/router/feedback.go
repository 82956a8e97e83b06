package router

import (
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// An agent resets its mirror at our word no more often than this.
	distrustInterval = time.Minute
	// A response can outrun the eviction that explains its miss, so the miss is judged this much later.
	evictionGrace = 3 * time.Second
	// An eviction is noted just before it leaves the index, so a booking in between still counts on its blocks.
	evictionSlack = time.Second
	// maxPromises bounds the responses that await judgement. Those past it go unjudged.
	maxPromises = 64
)

type checks struct {
	tokens, reporting, delivery check
	promises                    []promise // in the order of their responses, from the first unjudged miss on
	distrustedAt                time.Time
	silence                     silence
	modeLogged                  bool
}

// A promise is a hit that events vouched for, and what came of it.
type promise struct {
	rank                *pool.Rank
	swaps               int
	keys                []block.Key
	booked, answered    time.Time
	predicted, reported int
}

func (p *promise) broken() bool { return p.reported <= p.predicted/2 }

// compare holds a prediction against the engine's own figures. It needs the model's lock.
func (r *Router) compare(now time.Time, v *Reservation, usage openai.Usage) {
	if !usage.HasPrompt || v.plan.body == nil || !v.plan.body.Endpoint.Generates() {
		return
	}
	c := &v.member.checks
	tokens, reporting := c.tokens.raised, c.reporting.raised
	if own := v.plan.ownCount; own > 0 {
		c.tokens.record(now, tokensRule, own != usage.Prompt, own, usage.Prompt)
	}
	// Of a batch, an engine reports one prompt's cached tokens.
	if len(v.plan.prompts) == 1 && v.plan.body.Endpoint.IsCompletion() && !v.plan.body.SkipsCache() {
		c.compareReuse(now, v, usage)
		c.silence.count(now, v, usage)
	}
	if c.tokens.raised != tokens || c.reporting.raised != reporting {
		r.review(now, v.member)
	}
}

func (c *checks) compareReuse(now time.Time, v *Reservation, usage openai.Usage) {
	if usage.HasCached || v.CachedTokens > 0 {
		c.reporting.record(now, reportingRule, !usage.HasCached, v.CachedTokens, 0)
	}
	if !usage.HasCached || v.MirroredTokens == 0 || v.PromptTokens != usage.Prompt {
		return
	}
	p := promise{
		rank: v.booking.Chosen(), swaps: v.swaps, booked: v.bookedAt, answered: now,
		predicted: v.MirroredTokens, reported: usage.Cached,
	}
	if p.broken() {
		// Only the loss of a block up to the first missing one explains the miss.
		keys := v.booking.Keys()
		p.keys = slices.Clone(keys[:min(len(keys), max(usage.Cached, 0)/v.Target.Worker.BlockSize+1)])
	}
	switch {
	case !p.broken() && len(c.promises) == 0:
		c.delivery.record(now, deliveryRule, false, 0, 0)
	case len(c.promises) < maxPromises:
		c.promises = append(c.promises, p)
	}
}

// judgePromises counts the misses that no event has come to explain. Enough of them
// mean that the mirror is wrong, so it is dropped. It needs the model's lock.
func (r *Router) judgePromises(now time.Time, w *member) {
	c := &w.checks
	for len(c.promises) > 0 {
		p := c.promises[0]
		if p.broken() && now.Sub(p.answered) < evictionGrace {
			return
		}
		c.promises = c.promises[1:]
		if p.broken() && r.isExcused(now, w, &p) {
			continue
		}
		c.delivery.record(now, deliveryRule, p.broken(), p.predicted, p.reported)
		if p.broken() && c.delivery.raised && now.Sub(c.distrustedAt) > distrustInterval {
			c.distrustedAt = now
			w.model.pool.Forget(p.rank)
			r.config.Fleet.Distrust(w.Status.Agent, p.rank.Number)
		}
	}
	c.promises = nil
}

// isExcused is true if the blocks are known to have left, or if the news of that could not have come.
func (r *Router) isExcused(now time.Time, w *member, p *promise) bool {
	return w.isSilent(now) || p.rank.Mode() == worker.Predicted || p.rank.Follower.Behind() ||
		p.rank.Follower.Swaps() != p.swaps || !r.LastEviction(p.keys).Before(p.booked.Add(-evictionSlack))
}
