// Package worker holds the plain types that describe a worker.
//
// Agents produce these values and routers consume them. Once handed over, a
// value is never changed, so it can be shared between goroutines.
package worker

// Info is what stays the same while an engine process runs.
type Info struct {
	ID     string
	URL    string // where routers reach the engine
	Engine string // the name of its dialect
	Model  string // the canonical name, which seeds every key

	Role          Role
	Transfer      Transfer
	BootstrapPort int // where a prefill worker keeps its rooms, if Transfer is Bootstrap
	// PeerAddress is the host:port where other workers pull rank 0's cached prefixes. It is empty without a peer tier.
	PeerAddress string

	Aliases   []string // other names that the engine serves Model under
	Tokenizer string   // the folder or hub id that the engine loaded; empty if unknown

	NamedByOperator bool // the engine does not list Model itself

	MaxContext  int // tokens; 0 if unknown
	BlockSize   int // tokens per block; always positive
	CacheBlocks int // blocks in one rank's cache; 0 if unknown

	AdapterSlots  int  // adapters that fit in one batch; 0 if unknown
	LoadsAdapters bool // the agent can load adapters from the registry

	// The engine's events do not tell this part of a scope, so routers send the
	// agent a ScopeHint when they route one.
	HidesSalt, HidesAdapter bool

	// UpperBound says that hits also depend on a cache group that the agent cannot
	// follow, so a hit that is shorter than the mirror's is no fault.
	UpperBound bool
	// KeysMedia says that the agent's keys cover the identifiers of media items. The first release's do not.
	KeysMedia bool
}

// Status is an agent's heartbeat.
type Status struct {
	Info
	Agent    string // random for each run of an agent
	InRouter bool   // the agent runs inside a router, so other replicas may run its twin
	Ranks    []Rank // one for each data-parallel rank; never empty
	Adapters []Adapter
	Problems []Problem
	Events   EventCounts
	Restarts uint64 // of the engine, as far as this agent has seen them

	Poller   Poller
	Draining bool // the source that lists the worker says that it is to get no new requests

	Asleep bool // the engine holds requests until it is woken
	// TokensDone is 1 more than the engine's count of the tokens that it has computed. It is 0 unless the
	// engine counts at every step, and has just been asked.
	TokensDone uint64
}

// Rank is the state of one data-parallel rank.
type Rank struct {
	// Epoch is random and never 0. It changes whenever the updates published so
	// far stop describing the engine: a restart of either side, a clear, a reset.
	// Each epoch starts empty at sequence 0.
	Epoch    uint64
	Sequence uint64 // of the latest update, so that a lost last one is noticed
	Mode     Mode
	// Requests is what the engine itself reports as running or waiting, and Waiting is the second part of that.
	Requests, Waiting int
}

// EventCounts are totals since the agent started.
type EventCounts struct {
	Applied     uint64 // events that reached the mirror
	Skipped     uint64 // events left out on purpose, such as those of a cache group that is not followed
	Orphaned    uint64 // stores whose parent or scope is unknown
	Undecodable uint64 // batches that could not be read
	Gaps        uint64 // breaks in the engine's sequence
}

// Mode says how much of a worker's cache the router knows from events.
type Mode string

// The modes, from best to worst.
const (
	Exact     Mode = "exact"     // events tell all
	Partial   Mode = "partial"   // the mirror missed history, and predictions fill in
	Predicted Mode = "predicted" // only predictions count
)

// Worse returns whichever of the two modes knows less.
func (m Mode) Worse(other Mode) Mode {
	if m == Exact || other == Predicted {
		return other
	}
	return m
}

// AdapterState is how far a worker has got with an adapter.
type AdapterState string

// The states of an adapter on a worker.
const (
	AdapterLoading AdapterState = "loading"
	AdapterReady   AdapterState = "ready"
	AdapterFailed  AdapterState = "failed"
)

// Adapter is one adapter on one worker.
type Adapter struct {
	EngineName string // its identity in scopes and in the engine
	Digest     string // the registry's version; empty if the engine came with it
	Path       string // its folder on the worker, for engines that take it in the request
	State      AdapterState
	Error      string // why it failed
}

// ScopeHint tells an agent of a scope that its engine's events hide. It holds
// only values derived from the salt, never the salt.
type ScopeHint struct {
	Seed      uint64   // the scope's seed
	AdapterID uint64   // the number that the engine knows the adapter by; 0 for none
	SaltIDs   []uint64 // each number that the engine may derive from the salt; empty for none
	// Root is the digest of the adapter and the salt, for an engine that hashes the salt itself.
	// It is empty without a salt, and from the first release's routers.
	Root []byte
}
