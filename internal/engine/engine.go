// Package engine says what the router and the agent need from an inference engine.
//
// Each kind of engine has a Dialect in a sub-package, and package dialects picks
// one. Dialects hold no state and are safe for concurrent use; a Decoder belongs
// to one goroutine at a time.
package engine

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/worker"
)

// Dialect is everything that differs between kinds of engine.
type Dialect interface {
	Addressing
	// Name is the value of engine= in a worker spec, and of worker.Info.Engine.
	Name() string
	// Describe asks the engine for what stays the same while its process runs.
	Describe(ctx context.Context, client *Client) (Facts, error)
	// Observe asks the engine for what changes. It is called about once a second.
	Observe(ctx context.Context, client *Client) (Vitals, error)
	// NewDecoder returns a reader of one rank's events.
	NewDecoder() Decoder
}

// Poller is the part of a dialect whose engine hands out events over HTTP.
type Poller interface {
	// Poll takes the waiting events out of the engine, and passes each to deliver.
	Poll(ctx context.Context, client *Client, deliver func(rank int, message Message)) error
}

// Facts is an engine's account of itself. Zero values mean that it did not say.
type Facts struct {
	Models    []string // the names of the base model, its own favourite first; never empty
	Unrelated bool     // Models may name different models, so only one of them is used
	Tokenizer string

	MaxContext  int
	BlockSize   int
	CacheBlocks int // of one rank
	Ranks       int

	Role          worker.Role
	Transfer      worker.Transfer
	BootstrapPort int
	PeerPort      int // where its peer tier listens, unless it was told otherwise

	AdapterSlots  int
	FixedAdapters bool // the engine is known to have no way to load an adapter

	// The events may not show this part of a scope. Batch says when they turn out to.
	HidesSalt, HidesAdapter bool

	Streams  []Stream // one for each rank, if the engine says where it publishes
	Polled   bool     // events come from the dialect's Poller
	NoEvents string   // why there are no events to follow, if that is known
	NoReuse  bool     // prefix caching is off
}

// Stream is where one rank publishes its events.
type Stream struct {
	Events string // a ZMQ endpoint that can be dialled
	Replay string // empty if the engine keeps no history
}

// Vitals is an engine's state at one moment.
type Vitals struct {
	Started  float64 // when its process began, in Unix seconds; 0 if unknown
	Models   []string
	Adapters []string // nil if the engine cannot list them
	Ranks    []RankVitals

	Asleep     bool
	TokensDone uint64 // as in worker.Status
	PeerPort   int    // as in Facts, which may lack it until the engine has served a request
}

// RankVitals is one rank's load, and its counters since the engine started.
type RankVitals struct {
	Requests int // running or waiting
	Waiting  int

	HasCounters  bool
	PromptTokens float64 // looked up in the cache
	CachedTokens float64 // found there
	Finished     float64 // requests
}

// ServedName is a name that the engine knows its base model by. The canonical
// name may be the operator's own, and then the engine's names are the aliases.
func ServedName(info worker.Info) string {
	if len(info.Aliases) > 0 {
		return info.Aliases[0]
	}
	return info.Model
}
