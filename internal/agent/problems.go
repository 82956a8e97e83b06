package agent

import (
	"cmp"
	"fmt"
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/feed"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// graceBeats is how long, in heartbeats, a fault that often passes by itself must last to be a problem.
	graceBeats = 2
	// lingerBeats is how long a fault that is over at once stays in sight.
	lingerBeats = 10
)

// problems derives each kind of problem from the present state, so each clears when its cause does.
func (s *session) problems(now time.Time, info worker.Info) []worker.Problem {
	var problems []worker.Problem
	report := func(kind worker.ProblemKind, cause, fix string) {
		if cause != "" && !worker.HasProblem(problems, kind) {
			problems = append(problems, worker.Problem{Kind: kind, Cause: cause, Fix: cmp.Or(fix, s.dialect.Advice(kind))})
		}
	}
	if part, since := s.hiddenScope(info); part != "" && s.ranks[0].source() != "" && s.lasted(now, since) {
		report(worker.MirrorIncomplete,
			"the engine's events do not show a request's "+part+", and it has served one, so the router goes by predictions",
			"upgrade the engine to a release whose KV events show the "+part)
	}
	if s.strayRanks {
		report(worker.MirrorIncomplete,
			"the engine spreads requests over ranks that the router cannot choose between, so the router goes by predictions",
			"run one server for each data-parallel rank")
	}
	for _, r := range s.ranks {
		for _, check := range []struct {
			kind     worker.ProblemKind
			diagnose func(time.Time, feed.State) (cause, fix string)
		}{
			{worker.EventsUndecodable, r.whyUndecodable}, {worker.EventsSilent, r.whySilent}, {worker.MirrorIncomplete, r.whyIncomplete},
		} {
			cause, fix := check.diagnose(now, r.feed.State())
			if cause != "" && len(s.ranks) > 1 && r.source() != "" {
				cause = fmt.Sprintf("rank %d: %s", r.number, cause)
			}
			report(check.kind, cause, fix)
		}
	}
	if given := s.config.Spec.BlockSize; given != 0 && given != info.BlockSize {
		report(worker.WrongBlockSize, fmt.Sprintf(
			"the worker has block-size=%d, but the engine's blocks hold %d tokens, which is the size in use", given, info.BlockSize), "")
	} else if stated := s.facts.BlockSize; stated != 0 && stated != info.BlockSize && given == 0 {
		report(worker.WrongBlockSize, fmt.Sprintf(
			"the engine says that its blocks hold %d tokens, but those in its events hold %d, which is the size in use", stated, info.BlockSize),
			fmt.Sprintf("check that the events come from this engine; if they do, add block-size=%d to the worker", info.BlockSize))
	}
	return problems
}

func (s *session) lasted(now, since time.Time) bool {
	return now.Sub(since) >= graceBeats*s.config.Heartbeat
}

func (r *rank) whyUndecodable(now time.Time, state feed.State) (cause, fix string) {
	recent := !r.undecodableAt.IsZero() && now.Sub(r.undecodableAt) < lingerBeats*r.session.config.Heartbeat
	if !recent && state.Doubt != feed.Unreadable {
		return "", ""
	}
	return fmt.Sprintf("events from %s cannot be decoded: %v", r.source(), state.DecodeError),
		"check that this address is the engine's KV event publisher and that engine= is right; a newer engine may need a newer kvrouter"
}

func (r *rank) whySilent(now time.Time, state feed.State) (cause, fix string) {
	s := r.session
	switch {
	case s.info.Role == worker.Decode && !s.info.ServesAlone() && (s.facts.NoReuse || r.source() == ""): // it computes no prompt
		return "", ""
	case s.facts.NoReuse:
		return "the engine's prefix caching is off", ""
	case r.source() == "":
		return s.facts.NoEvents, ""
	case state.Doubt == feed.Disconnected && s.down:
		return "", "" // its flags are not at fault, and routers' probes tell that it is down
	case state.Doubt == feed.Disconnected && r.linkError != nil && (r.connection == 0 || s.lasted(now, r.doubtSince)):
		return fmt.Sprintf("no events can be had from %s: %v", r.source(), r.linkError), ""
	case r.neverHeard(state) && s.lasted(now, r.doubtSince):
		return "the engine has handed out no events: they are off, or it has been idle since another poller took them", ""
	case r.silence.silent && state.Doubt != feed.Unreadable:
		return fmt.Sprintf("the engine computes new blocks, but %s announces none that can be used", r.source()), ""
	}
	return "", ""
}

func (r *rank) whyIncomplete(now time.Time, state feed.State) (cause, fix string) {
	const untilGone = "; predictions fill in until the engine has evicted what the mirror lacks"
	switch state.Doubt {
	case feed.Warm:
		cause = "the engine was serving before the agent began, and cannot replay all its events"
	case feed.Gap:
		cause = "some of the engine's events were lost, and could not be replayed"
	case feed.Orphans:
		cause = "the engine builds on blocks that it never announced"
	case feed.Overflow:
		return "the engine announces more blocks than any cache holds, so it does not announce their removal" +
				"; predictions fill in until the engine's cache is cleared or it restarts",
			"check that no client reaches the engine directly with kv_cache_report_mode"
	case feed.Distrusted:
		return "the engine did not deliver hits that its events promised, so its mirror was dropped" + untilGone,
			"check whether the engine's cache was wiped without an event; a restart of the engine makes it exact at once"
	case feed.Ambiguous:
		return "the engine gives blocks of different scopes the same hash, so its removals cannot be told apart",
			"upgrade the engine to a release whose block hashes cover the cache salt and the adapter"
	case feed.Unexplained:
		if r.session.lasted(now, r.doubtSince) {
			return "the engine holds chains whose salt or adapter is unknown; predictions fill in until they are evicted",
				"send every salted and adapter request through the router"
		}
		return "", ""
	default:
		return "", ""
	}
	if r.replayError != nil {
		cause += fmt.Sprintf(" (its replay socket %s does not answer)", r.stream.Replay)
	}
	return cause + untilGone, ""
}
