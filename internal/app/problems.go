package app

import (
	"fmt"
	"strings"

	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const maxNamedAdapters = 20

// problems lists what is wrong with this replica rather than with a worker, the worst first.
func (r *Router) problems() (problems []worker.Problem) {
	report := func(kind worker.ProblemKind, cause, fix string) {
		problems = append(problems, worker.Problem{Kind: kind, Cause: strings.ToValidUTF8(cause, "?"), Fix: fix}) // a path may be any bytes
	}
	if loss := r.adapterStore.Loss(); loss != "" {
		report("registry_loss", loss, "kvrouter lora restore")
	}
	if err := r.Discovery.Loss(); err != nil {
		report("added_workers_lost", "NATS has no list of the added workers, and its copy in --state-dir cannot be read: "+err.Error(),
			"add them again with kvrouter workers add; if there were none, delete the copy and restart")
	}
	if !r.conn.Connected() {
		report("nats_disconnected", "it cannot reach NATS, so it routes by predictions and loads no adapter", "check the servers at --nats")
	}
	if err := r.reloads.Failure(); err != nil {
		report("reload_failed", "older settings are in force: "+err.Error(), "correct that, and send SIGHUP again")
	}
	for _, source := range r.Discovery.Sources() {
		if source.Failure != nil {
			report("discovery_down", fmt.Sprintf("%s: %v", source.Name, source.Failure), "restore that source; until then its last list of workers holds")
		}
	}
	for _, kind := range []lora.ProblemKind{lora.UpdateRefused, lora.SourceMissing} {
		names := r.catalog.WithProblem(kind)
		for _, name := range names[:min(len(names), maxNamedAdapters)] {
			adapter, _ := r.catalog.Adapter(name)
			report(worker.ProblemKind(kind), fmt.Sprintf("adapter %q: %s", name, adapter.Problem.Cause), kind.Fix())
		}
		if more := len(names) - maxNamedAdapters; more > 0 {
			report(worker.ProblemKind(kind), fmt.Sprintf("kvrouter lora list names %d more adapters", more), kind.Fix())
		}
	}
	return problems
}
