package worker

// Poller is an agent's part in following an engine that hands out each event once, when the worker has several agents.
type Poller string

// The parts.
const (
	SolePoller    Poller = ""        // it takes no turns: a sidecar, an earlier release, or an engine that is not polled
	ActivePoller  Poller = "active"  // it has the turn
	StandbyPoller Poller = "standby" // it leaves the events to another, and so knows nothing of the cache
)
