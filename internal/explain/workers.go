package explain

import (
	"cmp"
	"slices"
	"strings"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// These keep requests from a worker, and the worst comes first.
var outOfService = []worker.ProblemKind{worker.Down, worker.Unreachable, worker.Ejected, worker.Asleep}

// Health is healthy, or else the kind of the problem that keeps requests from the worker.
func Health(w *pb.Worker) string {
	if w.Healthy {
		return "healthy"
	}
	for _, kind := range outOfService {
		if slices.ContainsFunc(w.Problems, func(p *pb.Problem) bool { return p.Kind == string(kind) }) {
			return string(kind)
		}
	}
	return "unhealthy"
}

// trouble is 0 for a worker that needs no attention.
func trouble(w *pb.Worker) int {
	switch {
	case !w.Healthy:
		return 3 + len(outOfService) - slices.Index(outOfService, worker.ProblemKind(Health(w)))
	case len(w.Problems) > 0:
		return 2
	case w.Draining:
		return 1
	}
	return 0
}

// slower puts a speed that is not known yet last.
func slower(a, b float64) int {
	if a == 0 || b == 0 {
		return cmp.Compare(b, a)
	}
	return cmp.Compare(a, b)
}

// Each order puts first the worker that an operator would want to see first.
var workerOrders = map[string]func(a, b *pb.Worker) int{
	"state": func(a, b *pb.Worker) int {
		return cmp.Or(cmp.Compare(trouble(b), trouble(a)), cmp.Compare(b.ActiveRequests, a.ActiveRequests))
	},
	"id":       func(_, _ *pb.Worker) int { return 0 },
	"model":    func(a, b *pb.Worker) int { return cmp.Compare(a.Model, b.Model) },
	"requests": func(a, b *pb.Worker) int { return cmp.Compare(b.ActiveRequests, a.ActiveRequests) },
	"cached": func(a, b *pb.Worker) int {
		return cmp.Compare(uint64(b.CachedBlocks)*uint64(b.BlockSize), uint64(a.CachedBlocks)*uint64(a.BlockSize))
	},
	"prefill":   func(a, b *pb.Worker) int { return slower(a.PrefillTokensPerSecond, b.PrefillTokensPerSecond) },
	"decode":    func(a, b *pb.Worker) int { return slower(a.DecodeTokensPerSecond, b.DecodeTokensPerSecond) },
	"ejections": func(a, b *pb.Worker) int { return cmp.Compare(b.Ejections, a.Ejections) },
}

// PickWorkers returns the workers that have every word of filter in their id, URL, model, engine, role, state, mode or
// kinds of problem, whatever its case. An order that is unknown is taken for "state", which is the worst and then the busiest first.
func PickWorkers(workers []*pb.Worker, filter, order string) []*pb.Worker {
	wanted := strings.Fields(strings.ToLower(filter))
	picked := slices.DeleteFunc(slices.Clone(workers), func(w *pb.Worker) bool {
		return slices.ContainsFunc(wanted, func(word string) bool { return !hasWord(w, word) })
	})
	compare, known := workerOrders[order]
	if !known {
		compare = workerOrders["state"]
	}
	slices.SortFunc(picked, func(a, b *pb.Worker) int { return cmp.Or(compare(a, b), cmp.Compare(a.Id, b.Id)) })
	return picked
}

// hasWord takes a state only from its start, since "healthy" is a part of "unhealthy".
func hasWord(w *pb.Worker, word string) bool {
	states := []string{Health(w), w.Mode, w.Role}
	if !w.Healthy {
		states = append(states, "unhealthy")
	}
	if w.Draining {
		states = append(states, "draining")
	}
	for _, problem := range w.Problems {
		states = append(states, problem.Kind, "problems")
	}
	return slices.ContainsFunc(states, func(state string) bool { return strings.HasPrefix(state, word) }) ||
		strings.Contains(strings.ToLower(strings.Join([]string{w.Id, w.Url, w.Model, w.Engine}, " ")), word)
}
