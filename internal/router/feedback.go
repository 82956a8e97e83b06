package router

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// A problem that no response has shown for this long is over.
	problemLife = 5 * time.Minute
	// A problem lasts at least this long, and twice as long each time that it soon returns.
	problemHold = 2 * time.Second
	// An agent resets its mirror at our word no more often than this.
	distrustInterval = time.Minute
	// A mirror that is behind for longer than this is a problem.
	catchUpLimit = 5 * time.Second
	// A response can outrun the eviction that explains its miss, so the miss is judged this much later.
	evictionGrace = 3 * time.Second
	// An eviction is noted just before it leaves the index, so a booking in between still counts on its blocks.
	evictionSlack = time.Second
	// maxPromises bounds the responses that await judgement. Those past it go unjudged.
	maxPromises = 64
)

// A check is one symptom over a worker's latest responses.
type check struct {
	failures uint32 // a bit for each response, the latest lowest
	raised   bool
	failedAt time.Time
	hold     time.Duration
	heldTo   time.Time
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
	// A miss that an eviction explains is not counted at all.
	deliveryRule = rule{failures: 4, window: 12, passes: 8}
)

func (c *check) record(now time.Time, by rule, failed bool, predicted, reported int) {
	c.failures = c.failures<<1 | uint32(flag(failed))
	if !failed {
		return
	}
	c.failedAt, c.predicted, c.reported = now, predicted, reported
	if !c.raised && bits.OnesCount32(c.failures<<(32-by.window)) >= by.failures {
		if now.Sub(c.heldTo) > problemLife {
			c.hold = 0
		}
		c.hold = min(max(2*c.hold, problemHold), problemLife)
		c.raised, c.heldTo = true, now.Add(c.hold)
	}
}

// isRaised first clears a check whose time has come.
func (c *check) isRaised(now time.Time, by rule) bool {
	passing := bits.TrailingZeros32(c.failures) >= by.passes
	if c.raised && now.After(c.heldTo) && (passing || now.Sub(c.failedAt) > problemLife) {
		c.raised, c.failures = false, 0
	}
	return c.raised
}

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

// review derives a worker's problems and its mode's ceiling, and logs what changed.
// It needs the model's lock.
func (r *Router) review(now time.Time, w *member) {
	problems, ceiling := slices.Clone(w.Status.Problems), worker.Exact
	raise := func(kind worker.ProblemKind, mode worker.Mode, cause, fix string) {
		ceiling = ceiling.Worse(mode)
		if !worker.HasProblem(problems, kind) {
			problems = append(problems, worker.Problem{Kind: kind, Cause: cause, Fix: fix})
		}
	}
	r.judgePromises(now, w)
	w.reviewLink(now, raise)
	w.reviewChecks(now, raise)
	if w.isSilent(now) {
		ceiling = worker.Predicted
	}
	w.Ceiling, w.Stale = ceiling, now.Sub(w.heard) > pool.PredictionLife
	for _, p := range problems {
		if !worker.HasProblem(w.problems, p.Kind) {
			r.log.Warn("worker has a problem", zap.String("worker", w.Status.ID), zap.String("problem", string(p.Kind)),
				zap.String("cause", p.Cause), zap.String("fix", p.Fix))
		}
	}
	for _, p := range w.problems {
		if !worker.HasProblem(problems, p.Kind) {
			r.log.Info("worker's problem is over", zap.String("worker", w.Status.ID), zap.String("problem", string(p.Kind)))
		}
	}
	parityChanged := worker.HasProblem(problems, worker.TokensDiffer) != worker.HasProblem(w.problems, worker.TokensDiffer)
	if w.problems = problems; parityChanged {
		w.model.noteTokenParity()
	}
	r.logLowMode(now, w)
}

// logLowMode tells once of a worker that starts out below exact with no problem to say why.
func (r *Router) logLowMode(now time.Time, w *member) {
	if w.checks.modeLogged || now.Sub(w.joined) < catchUpLimit {
		return
	}
	w.checks.modeLogged = true
	if mode := w.Mode(); mode != worker.Exact && len(w.problems) == 0 {
		r.log.Info("worker's cache is not known exactly", zap.String("worker", w.Status.ID), zap.String("mode", string(mode)),
			zap.String("fix", Advice(w.Addressing, worker.EventsSilent)))
	}
}

var generalAdvice = map[worker.ProblemKind]string{
	worker.TokensDiffer: "give the router the engine's own tokenizer, chat template and template variables " +
		"(--tokenizer, --chat-template, or models in the config file)",
	worker.EventsSilent:     "if the engine can publish KV events in vLLM's format, add events=tcp://HOST:PORT to the worker",
	worker.NoCachedTokens:   "make the engine report usage.prompt_tokens_details.cached_tokens",
	worker.HitsNotDelivered: "check that nothing resets the engine's cache without an event, and that the worker's URL and events= name one and the same engine",
}

// Advice says how to cure a problem, with the engine's own flags where it has any.
func Advice(dialect engine.Addressing, kind worker.ProblemKind) string {
	flags := dialect.Advice(kind)
	if kind == worker.HitsNotDelivered && flags != "" {
		return generalAdvice[kind] + "; if it never reuses a prompt, " + flags
	}
	return cmp.Or(flags, generalAdvice[kind])
}

type raiser func(kind worker.ProblemKind, mode worker.Mode, cause, fix string)

func (w *member) reviewLink(now time.Time, raise raiser) {
	if w.isSilent(now) && now.Sub(w.joined) > silenceLimit {
		raise(worker.EventsSilent, worker.Predicted, "nothing has come from its agent over NATS for some seconds",
			"check that the agent runs, and that it and the router reach the same NATS with the same --cluster")
		return
	}
	if w.checks.silence.holds(w.heard, w.Status.Events) {
		raise(worker.EventsSilent, worker.Predicted, "the engine computes new prompts, but its agent has read no event for them",
			Advice(w.Addressing, worker.EventsSilent))
	}
	for _, s := range w.syncs {
		if !s.behindSince.IsZero() && now.Sub(s.behindSince) > catchUpLimit {
			raise(worker.MirrorIncomplete, worker.Partial, "the router missed updates, and no snapshot has come from the agent",
				"see the router's log for why snapshots fail; it keeps asking")
		}
	}
}

func (w *member) reviewChecks(now time.Time, raise raiser) {
	if c := &w.checks.tokens; c.isRaised(now, tokensRule) {
		mode, standIn := worker.Exact, "the engine's own rendering stands in"
		if !w.model.mayRender(now) {
			mode, standIn = worker.Partial, "the engine cannot render for the router, so predictions stand in"
		}
		raise(worker.TokensDiffer, mode,
			fmt.Sprintf("the router counted %d prompt tokens where the engine counted %d; %s", c.predicted, c.reported, standIn),
			Advice(w.Addressing, worker.TokensDiffer))
	}
	if w.checks.reporting.isRaised(now, reportingRule) {
		raise(worker.NoCachedTokens, worker.Exact, "its responses do not report cached tokens, so predictions cannot be checked",
			Advice(w.Addressing, worker.NoCachedTokens))
	}
	if c := &w.checks.delivery; c.isRaised(now, deliveryRule) {
		raise(worker.HitsNotDelivered, worker.Partial,
			fmt.Sprintf("its events promise cached tokens that it does not deliver (lately %d of %d)", c.reported, c.predicted),
			Advice(w.Addressing, worker.HitsNotDelivered))
	}
}

// noteTokenParity needs the model's lock.
func (m *model) noteTokenParity() {
	differ := false
	for _, w := range m.members {
		differ = differ || worker.HasProblem(w.problems, worker.TokensDiffer)
	}
	m.tokensDiffer.Store(differ)
}
