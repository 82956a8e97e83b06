package worker

import "slices"

// ProblemKind is a way in which cache-aware routing can fail without an error.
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
)

// ProblemKinds lists every kind.
var ProblemKinds = []ProblemKind{
	TokensDiffer, EventsSilent, EventsUndecodable, HitsNotDelivered,
	NoCachedTokens, WrongBlockSize, MirrorIncomplete,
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
