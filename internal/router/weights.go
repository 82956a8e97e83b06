package router

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A change of weights that no other worker contradicts is taken as meant after this long.
const weightsNotice = time.Hour

// weights is what an engine says of the model that it loaded.
type weights struct {
	root  string // empty if it does not say
	names []string
}

func weightsOf(info *worker.Info) weights {
	if info.NamedByOperator && len(info.Aliases) > 0 {
		return weights{info.Tokenizer, info.Aliases}
	}
	return weights{info.Tokenizer, append([]string{info.Model}, info.Aliases...)}
}

// differ goes by the names where the root does not tell, since containers often load every model from one folder.
func (a weights) differ(b weights) bool {
	if a.root != "" && b.root != "" && (a.root != b.root || strings.Contains(a.root, "/") && lora.NamesModel(a.root)) {
		return a.root != b.root
	}
	return !slices.ContainsFunc(a.names, func(name string) bool { return slices.Contains(b.names, name) })
}

// knownWeights is what a worker id last had without doubt.
type knownWeights struct {
	weights
	changedAt time.Time // zero unless it has others now
}

// checkWeights adds a problem to the status of a worker that has come back with other weights. It needs Members.mu.
func (m *model) checkWeights(now time.Time, status *worker.Status) {
	current := weightsOf(&status.Info)
	known, seen := m.weights.get(status.ID)
	changed := seen && known.differ(current)
	if changed && known.changedAt.IsZero() {
		known.changedAt = now
	}
	if !changed || now.Sub(known.changedAt) > weightsNotice && !m.othersHave(known.weights, status.ID) {
		m.weights.put(status.ID, knownWeights{weights: current}, maxWorkers)
		return
	}
	m.weights.put(status.ID, known, maxWorkers)
	status.Problems = append(slices.Clip(status.Problems), worker.Problem{
		Kind:  worker.WeightsChanged,
		Cause: fmt.Sprintf("it answers as %q, but came back with other weights: %s in place of %s", m.name, current, known.weights),
		Fix: "start the engine with the former weights, or serve the new ones under another name; " +
			"if the change is meant, this ends after an hour, once no worker has the former",
	})
}

func (a weights) String() string { return fmt.Sprintf("%q from %q", a.names[0], a.root) }

func (m *model) othersHave(former weights, id string) bool {
	for _, w := range m.members {
		if w.id != id && !former.differ(weightsOf(&w.Status.Info)) {
			return true
		}
	}
	return false
}
