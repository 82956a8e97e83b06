package monitor

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A mirror that is behind for longer than this is a problem.
const catchUpLimit = 5 * time.Second

// Review derives the worker's problems and its mode's ceiling. The owner calls it after each status, and once a second.
func (m *Monitor) Review(now time.Time) {
	if m.left {
		return
	}
	problems, ceiling := slices.Clone(m.worker.Status.Problems), worker.Exact
	raise := func(kind worker.ProblemKind, mode worker.Mode, cause, fix string) {
		ceiling = ceiling.Worse(mode)
		if !worker.HasProblem(problems, kind) {
			problems = append(problems, worker.Problem{Kind: kind, Cause: cause, Fix: cmp.Or(fix, Advice(m.worker.Addressing, kind))})
		}
	}
	m.reviewHealth(now, raise)
	m.judgeMisses(now)
	m.reviewLink(now, raise)
	m.reviewChecks(now, raise)
	m.reviewSalts(now, raise)
	m.reviewTransfers(now, raise)
	m.reviewPulls(now, raise)
	if m.AgentIsSilent(now) {
		ceiling = worker.Predicted
	}
	m.worker.Ceiling, m.worker.Stale = ceiling, now.Sub(m.heard) > pool.PredictionLife
	for _, p := range problems {
		if !worker.HasProblem(m.problems, p.Kind) {
			m.log(true, "worker has a problem", "problem", string(p.Kind), "cause", p.Cause, "fix", p.Fix)
		}
	}
	for _, p := range m.problems {
		if !worker.HasProblem(problems, p.Kind) {
			m.log(false, "worker's problem is over", "problem", string(p.Kind))
		}
	}
	m.problems = problems
	m.logLowMode(now)
}

// logLowMode tells once of a worker that starts out below exact with no problem to say why.
func (m *Monitor) logLowMode(now time.Time) {
	if m.modeLogged || now.Sub(m.joined) < catchUpLimit {
		return
	}
	m.modeLogged = true
	if mode := m.worker.Mode(); mode != worker.Exact && len(m.problems) == 0 {
		m.log(false, "worker's cache is not known exactly", "mode", string(mode), "fix", Advice(m.worker.Addressing, worker.EventsSilent))
	}
}

var generalAdvice = map[worker.ProblemKind]string{
	worker.TokensDiffer: "give the router the engine's own tokenizer, chat template and template variables " +
		"(--tokenizer, --chat-template, or models in the config file)",
	worker.EventsSilent:     "if the engine can publish KV events in vLLM's format, add events=tcp://HOST:PORT to the worker",
	worker.ScopeIgnored:     "use a release of the engine that honours cache_salt and adapters, and until then do not share it between tenants",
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

// A raiser adds a problem, and caps the mode. With no fix, it takes the usual advice.
type raiser func(kind worker.ProblemKind, mode worker.Mode, cause, fix string)

func (m *Monitor) reviewLink(now time.Time, raise raiser) {
	if m.AgentIsLost(now) {
		raise(worker.EventsSilent, worker.Predicted, "nothing has come from its agent over NATS for some seconds",
			"check that the agent runs, and that it and the router reach the same NATS with the same --cluster")
		return
	}
	if m.predictions.silence.holds(m.heard, m.worker.Status.Events) {
		raise(worker.EventsSilent, worker.Predicted, "the engine computes new prompts, but its agent has read no event for them", "")
	}
	switch {
	case !slices.ContainsFunc(m.worker.Ranks, func(rank *pool.Rank) bool { return rank.Follower.Behind() }):
		m.behindSince = time.Time{}
	case m.behindSince.IsZero():
		m.behindSince = now
	case now.Sub(m.behindSince) > catchUpLimit:
		raise(worker.MirrorIncomplete, worker.Partial, "the router missed updates, and no snapshot has come from the agent",
			"a router that has just started fetches a large fleet's snapshots in turn; otherwise its log says why they fail, and it keeps asking")
	}
}

func (m *Monitor) reviewChecks(now time.Time, raise raiser) {
	if c := &m.predictions.tokens; c.isRaised(now, tokensRule) {
		mode, standIn := worker.Exact, "the engine's own rendering stands in"
		if !m.surroundings.MayRender(now) {
			mode, standIn = worker.Partial, "the engine cannot render for the router, so predictions stand in"
		}
		raise(worker.TokensDiffer, mode,
			fmt.Sprintf("the router counted %d prompt tokens where the engine counted %d; %s", c.predicted, c.reported, standIn), "")
	}
	if m.predictions.reporting.isRaised(now, reportingRule) {
		raise(worker.NoCachedTokens, worker.Exact, "its responses do not report cached tokens, so predictions cannot be checked", "")
	}
	if c := &m.predictions.delivery; c.isRaised(now, deliveryRule) {
		raise(worker.HitsNotDelivered, worker.Partial,
			fmt.Sprintf("its events promise cached tokens that it does not deliver (lately %d of %d)", c.reported, c.predicted), "")
	}
}
