package discovery

import (
	"errors"
	"slices"

	"github.com/kvrouter/kvrouter/internal/worker"
)

var errEmpty = errors.New("it lists no worker")

// listing is what one source has said.
type listing struct {
	name string
	// deliberate says that an operator gave this list to the router, so that an empty one is no accident.
	deliberate bool

	heard     bool
	failure   error      // of the latest answer
	endpoints []endpoint // of the latest good one
}

// take notes an answer, and reports whether it may have changed the entries. A failure with no list leaves the last one as it is.
// So does an empty answer, which is also what a truncated file or a DNS server that has just restarted gives.
func (l *listing) take(answer []endpoint, failure error) (changed bool) {
	before, wasEmpty := l.endpoints, l.isEmpty()
	switch {
	case failure != nil && answer == nil:
	case len(answer) == 0 && !l.deliberate:
		failure = errEmpty
		l.endpoints = slices.DeleteFunc(slices.Clone(before), func(e endpoint) bool { return e.condition == terminating })
	default:
		l.endpoints = withoutStarting(answer, before)
	}
	l.heard, l.failure = true, failure
	return wasEmpty != l.isEmpty() || !slices.Equal(before, l.endpoints)
}

// withoutStarting leaves out the endpoints that have never been ready, which would only be listed as down while they start.
func withoutStarting(answer, before []endpoint) []endpoint {
	known := map[worker.Spec]bool{}
	for _, e := range before {
		known[e.spec] = true
	}
	return slices.DeleteFunc(slices.Clone(answer), func(e endpoint) bool { return e.condition != ready && !known[e.spec] })
}

// isEmpty is true while the endpoints are only left over from before an empty answer.
func (l *listing) isEmpty() bool { return errors.Is(l.failure, errEmpty) }

// drop removes the left-over endpoints that are gone, and reports whether there were any.
func (l *listing) drop(isGone func(worker.Spec) bool) bool {
	before := len(l.endpoints)
	if l.isEmpty() {
		l.endpoints = slices.DeleteFunc(l.endpoints, func(e endpoint) bool { return isGone(e.spec) })
	}
	return len(l.endpoints) < before
}

// entry is a worker that should have an agent.
type entry struct {
	spec     worker.Spec
	from     *listing
	draining bool
}

// roster is every source's listing, in order of precedence.
type roster []*listing

// entries merges the listings, by worker id. An engine that several of them list is one worker.
func (r roster) entries() map[string]entry {
	entries, urls := map[string]entry{}, map[string]*listing{}
	// What is left over must not hide what another source lists now.
	current := slices.DeleteFunc(slices.Clone(r), (*listing).isEmpty)
	leftOver := slices.DeleteFunc(slices.Clone(r), func(l *listing) bool { return !l.isEmpty() })
	for _, l := range slices.Concat(current, leftOver) {
		// Where none is ready, the router's own view of their health is the better one.
		anyReady := slices.ContainsFunc(l.endpoints, func(e endpoint) bool { return e.condition == ready })
		for _, e := range l.endpoints {
			spec := e.spec
			if _, taken := entries[spec.ID(spec.URL)]; taken {
				spec.Name = "" // such as pods of one name in two namespaces
			}
			id := spec.ID(spec.URL)
			_, taken := entries[id]
			if first := urls[spec.URL]; taken || first != nil && (first != l || !l.deliberate) { // an operator may name an engine twice
				continue
			}
			entries[id], urls[spec.URL] = entry{spec, l, e.condition == terminating || e.condition == unready && anyReady}, l
		}
	}
	return entries
}
