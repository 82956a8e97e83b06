package worker

import "slices"

// ProblemKind is a way in which a worker fails its requests, or in which cache-aware routing fails without an error.
type ProblemKind string

// The kinds of problem. They are label values of a metric, so the set is closed.
const (
	TokensDiffer      ProblemKind = "tokens_differ"
	EventsSilent      ProblemKind = "events_silent"
	EventsUndecodable ProblemKind = "events_undecodable"
	HitsNotDelivered  ProblemKind = "hits_not_delivered"
	NoCachedTokens    ProblemKind = "no_cached_tokens"
	WrongBlockSize    ProblemKind = "wrong_block_size"
	MirrorIncomplete  ProblemKind = "mirror_incomplete"
	ScopeIgnored      ProblemKind = "scope_ignored"

	Down    ProblemKind = "down"
	Asleep  ProblemKind = "asleep"
	Ejected ProblemKind = "ejected"
	// CannotSplit is a worker with a role that KV does not get to or from.
	CannotSplit ProblemKind = "cannot_split"
	// PullsFail is a worker with a peer tier that prefixes do not get to or from.
	PullsFail ProblemKind = "pulls_fail"
	// WeightsChanged is a worker that came back with another model under the same name. It goes on serving.
	WeightsChanged ProblemKind = "weights_changed"
	// Unreachable is a worker that has not joined, because its engine has yet to answer.
	Unreachable ProblemKind = "unreachable"
)

// ProblemKinds lists every kind.
var ProblemKinds = []ProblemKind{
	TokensDiffer, EventsSilent, EventsUndecodable, HitsNotDelivered,
	NoCachedTokens, WrongBlockSize, MirrorIncomplete, ScopeIgnored,
	Down, Asleep, Ejected, WeightsChanged, Unreachable, CannotSplit, PullsFail,
}

// IsAboutCache is false for the kinds that keep requests or transfers from a worker, rather than its own hits from its requests.
func (k ProblemKind) IsAboutCache() bool {
	return !slices.Contains([]ProblemKind{Down, Asleep, Ejected, WeightsChanged, Unreachable, CannotSplit, PullsFail}, k)
}

// Problem is something wrong with a worker, in words for its operator.
type Problem struct {
	Kind  ProblemKind
	Cause string
	Fix   string
}

// HasProblem reports whether any of problems is of a kind.
func HasProblem(problems []Problem, kind ProblemKind) bool {
	return slices.ContainsFunc(problems, func(p Problem) bool { return p.Kind == kind })
}
