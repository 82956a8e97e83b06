package router

import (
	"fmt"
	"math/bits"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// A problem that no response has shown for this long is over.
	problemLife = 5 * time.Minute
	// An agent resets its mirror at our word no more often than this.
	distrustInterval = time.Minute
	// A mirror that is behind for longer than this is a problem.
	catchUpLimit = 5 * time.Second
)

// A check is one symptom over a worker's latest responses.
type check struct {
	failures uint32 // a bit for each response, the latest lowest
	raised   bool
	failedAt time.Time
	// Our figure and the engine's, when they last disagreed.
	predicted, reported int
}

// A rule raises a check at failures among the last window responses, and clears it after a run of passes.
type rule struct{ failures, window, passes int }

var (
	// Token counts do not race, so a few are proof even if most requests agree.
	tokensRule = rule{failures: 3, window: 32, passes: 16}
	// Some engines leave the figure out when it is 0, so one lost race must not count.
	reportingRule = rule{failures: 8, window: 8, passes: 1}
	// A miss with no eviction to explain it can still be an event on its way.
	unexplainedRule = rule{failures: 4, window: 8, passes: 8}
	// A cache under pressure explains any one miss, but not all of them.
	deliveryRule = rule{failures: 22, window: 24, passes: 8}
)

func (c *check) record(now time.Time, by rule, failed bool, predicted, reported int) {
	c.failures = c.failures<<1 | uint32(flag(failed))
	if failed {
		c.failedAt, c.predicted, c.reported = now, predicted, reported
	}
	if bits.OnesCount32(c.failures<<(32-by.window)) >= by.failures {
		c.raised = true
	}
	if c.raised && bits.TrailingZeros32(c.failures) >= by.passes {
		*c = check{}
	}
}

func (c *check) isRaised(now time.Time) bool {
	if c.raised && now.Sub(c.failedAt) > problemLife {
		*c = check{}
	}
	return c.raised
}

type checks struct {
	tokens, reporting, unexplained, delivery check
	distrustedAt                             time.Time
}

func (c *checks) raised() [4]bool {
	return [...]bool{c.tokens.raised, c.reporting.raised, c.unexplained.raised, c.delivery.raised}
}

// compare holds a prediction against the engine's own figures. It needs the model's lock.
func (r *Router) compare(now time.Time, v *Reservation, usage openai.Usage) {
	if !usage.HasPrompt || v.plan.body == nil || !v.plan.body.Endpoint.Generates() {
		return
	}
	w, before := v.member, v.member.checks.raised()
	if own := v.plan.ownCount; own > 0 {
		w.checks.tokens.record(now, tokensRule, own != usage.Prompt, own, usage.Prompt)
	}
	// Of a batch, an engine reports one prompt's cached tokens.
	if len(v.plan.prompts) == 1 && v.plan.body.Endpoint.IsCompletion() && !v.plan.body.SkipsCache() {
		r.compareReuse(now, v, usage)
	}
	if w.checks.raised() != before {
		r.review(now, w)
	}
}

func (r *Router) compareReuse(now time.Time, v *Reservation, usage openai.Usage) {
	w, rank := v.member, v.booking.Chosen()
	c := &w.checks
	if usage.HasCached || v.CachedTokens > 0 {
		c.reporting.record(now, reportingRule, !usage.HasCached, v.CachedTokens, 0)
	}
	if !usage.HasCached || v.MirroredTokens == 0 || v.PromptTokens != usage.Prompt {
		return
	}
	missed := usage.Cached <= v.MirroredTokens/2
	c.delivery.record(now, deliveryRule, missed, v.MirroredTokens, usage.Cached)
	if !missed || rank.Follower.Evicted() == v.evictedBefore {
		c.unexplained.record(now, unexplainedRule, missed, v.MirroredTokens, usage.Cached)
	}
	if missed && (c.unexplained.raised || c.delivery.raised) && now.Sub(c.distrustedAt) > distrustInterval {
		c.distrustedAt = now
		w.model.pool.Forget(rank)
		r.config.Fleet.Distrust(w.Status.Agent, rank.Number)
	}
}

// review derives a worker's problems and its mode's ceiling, and logs what changed.
// It needs the model's lock.
func (r *Router) review(now time.Time, w *member) {
	problems, ceiling := slices.Clone(w.Status.Problems), worker.Exact
	raise := func(kind worker.ProblemKind, mode worker.Mode, cause, fix string) {
		ceiling = ceiling.Worse(mode)
		if !hasProblem(problems, kind) {
			problems = append(problems, worker.Problem{Kind: kind, Cause: cause, Fix: fix})
		}
	}
	w.reviewLink(now, raise)
	w.reviewChecks(now, raise)
	if w.isSilent(now) {
		ceiling = worker.Predicted
	}
	w.Ceiling, w.Stale = ceiling, now.Sub(w.heard) > pool.PredictionLife
	for _, p := range problems {
		if !hasProblem(w.problems, p.Kind) {
			r.log.Warn("worker has a problem", zap.String("worker", w.Status.ID), zap.String("problem", string(p.Kind)),
				zap.String("cause", p.Cause), zap.String("fix", p.Fix))
		}
	}
	for _, p := range w.problems {
		if !hasProblem(problems, p.Kind) {
			r.log.Info("worker's problem is over", zap.String("worker", w.Status.ID), zap.String("problem", string(p.Kind)))
		}
	}
	parityChanged := hasProblem(problems, worker.TokensDiffer) != hasProblem(w.problems, worker.TokensDiffer)
	if w.problems = problems; parityChanged {
		w.model.noteTokenParity()
	}
}

type raiser func(kind worker.ProblemKind, mode worker.Mode, cause, fix string)

func (w *member) reviewLink(now time.Time, raise raiser) {
	if w.isSilent(now) && now.Sub(w.joined) > silenceLimit {
		raise(worker.EventsSilent, worker.Predicted, "nothing has come from its agent over NATS for some seconds",
			"check that the agent runs, and that it and the router reach the same NATS with the same --cluster")
		return
	}
	for _, s := range w.syncs {
		if !s.behindSince.IsZero() && now.Sub(s.behindSince) > catchUpLimit {
			raise(worker.MirrorIncomplete, worker.Partial, "the router missed updates, and no snapshot has come from the agent",
				"see the router's log for why snapshots fail; it keeps asking")
		}
	}
}

func (w *member) reviewChecks(now time.Time, raise raiser) {
	advise := func(kind worker.ProblemKind, general string) string {
		if advice := w.Addressing.Advice(kind); advice != "" {
			return advice
		}
		return general
	}
	if c := &w.checks.tokens; c.isRaised(now) {
		mode, standIn := worker.Exact, "the engine's own rendering stands in"
		if !w.model.mayRender(now) {
			mode, standIn = worker.Partial, "the engine cannot render for the router, so predictions stand in"
		}
		raise(worker.TokensDiffer, mode,
			fmt.Sprintf("the router counted %d prompt tokens where the engine counted %d; %s", c.predicted, c.reported, standIn),
			"give the router the engine's own tokenizer, chat template and template variables (--tokenizer, --chat-template, or models in the config file)")
	}
	if w.checks.reporting.isRaised(now) {
		raise(worker.NoCachedTokens, worker.Exact, "its responses do not report cached tokens, so predictions cannot be checked",
			advise(worker.NoCachedTokens, "make the engine report usage.prompt_tokens_details.cached_tokens"))
	}
	for _, c := range []*check{&w.checks.unexplained, &w.checks.delivery} {
		if c.isRaised(now) {
			raise(worker.HitsNotDelivered, worker.Partial,
				fmt.Sprintf("its events promise cached tokens that it does not deliver (lately %d of %d)", c.reported, c.predicted),
				advise(worker.HitsNotDelivered, "check that the worker's events= belongs to this engine, and that nothing resets its cache"))
		}
	}
}

func hasProblem(problems []worker.Problem, kind worker.ProblemKind) bool {
	return slices.ContainsFunc(problems, func(p worker.Problem) bool { return p.Kind == kind })
}

// noteTokenParity needs the model's lock.
func (m *model) noteTokenParity() {
	differ := false
	for _, w := range m.members {
		differ = differ || hasProblem(w.problems, worker.TokensDiffer)
	}
	m.tokensDiffer.Store(differ)
}
