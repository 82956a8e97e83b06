package router

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A mirror that is behind for longer than this is a problem.
const catchUpLimit = 5 * time.Second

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
