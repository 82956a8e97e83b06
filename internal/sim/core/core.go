// Package core is one rank of a simulated inference engine: continuous batching
// with chunked prefill, a finite prefix cache, and adapter slots.
//
// It is a deterministic state machine with no I/O and no clock. Time is a
// duration since any fixed origin, and must not run backwards between calls. A
// driver submits requests, asks Next when something will happen, and calls
// Advance at that time. An Engine is not safe for concurrent use.
//
// Memory for a request's whole output is reserved when it is admitted, so
// nothing is ever preempted.
package core

import (
	"cmp"
	"time"
)

// Config describes an engine. Every zero value works.
type Config struct {
	BlockSize    int    // tokens in a block; 0 means 16
	CacheTokens  int    // size of the device's cache; 0 means 430,000
	HostTokens   int    // size of a second tier in host memory; 0 means none
	MaxSequences int    // requests that run at once; 0 means 256
	StepTokens   int    // tokens computed in a step; 0 means 8,192
	AdapterSlots int    // adapters resident at once; 0 means no limit
	Seed         uint64 // makes block hashes differ from another engine's

	// EveryToken reports progress at each token. Otherwise only a request's
	// first and last token are reported, and the steps between cost nothing.
	EveryToken bool
	// IDPerBlock means that Prompt.Tokens and Event.Tokens hold one id for each
	// block, as traces do, and Prompt.Length is required.
	IDPerBlock bool

	Rules  Rules
	Timing Timing // zero means H100
}

// Rules are the ways in which caches differ. The zero value is vLLM's.
type Rules struct {
	// Radix holds each block once, and stores generated tokens only at the end.
	Radix bool
	// Lookahead makes a block depend on the token after it, as EAGLE does.
	Lookahead bool
	// PartialBlocks also stores the short last block of a finished request.
	PartialBlocks bool
	// PartialReuse lets a hit end inside a block.
	PartialReuse bool
	// MoveToHost moves a block to the host tier when it is evicted. Otherwise
	// it is copied there when it is stored.
	MoveToHost bool
	// ReloadLastBlock counts all of a prompt as cached if a hit reaches its last block, and the host tier has that one.
	ReloadLastBlock bool
	// Window makes the model hybrid: a second cache group attends to so many tokens. A hit also needs that
	// group's blocks before its end, and the group keeps those only at a prompt's end and at a fork that it has missed.
	Window int
}

// Timing is the step model: a step takes the sum of these costs.
type Timing struct {
	Step         time.Duration // every step
	Token        time.Duration // each token computed
	PairNanos    float64       // each pair of tokens that attend in prefill
	ContextToken time.Duration // each token in the context of a decoding request
	HostToken    time.Duration // each token fetched from the host tier
	AdapterLoad  time.Duration // each adapter brought into a slot
}

// H100 is an 8B model on one H100, estimated from the data sheet and not
// calibrated on a real GPU.
var H100 = Timing{
	Step:         6 * time.Millisecond,
	Token:        25 * time.Microsecond,
	PairNanos:    1.2,
	ContextToken: 48 * time.Nanosecond,
	HostToken:    3 * time.Microsecond,
	AdapterLoad:  20 * time.Millisecond,
}

func (c Config) withDefaults() Config {
	c.BlockSize = cmp.Or(c.BlockSize, 16)
	c.CacheTokens = cmp.Or(c.CacheTokens, 430_000)
	c.MaxSequences = cmp.Or(c.MaxSequences, 256)
	c.StepTokens = cmp.Or(c.StepTokens, 8192)
	c.Timing = cmp.Or(c.Timing, H100)
	return c
}

// Scope is what keeps equal tokens apart in the cache. Empty means absent.
type Scope struct {
	Adapter   string
	Version   string // tells apart weights that were loaded under one name
	AdapterID uint64 // repeated in events, but no part of a block's identity
	Salt      string
}

// Media is an image or the like, which placeholder tokens stand for.
type Media struct {
	ID            string
	Start, Length int // in tokens
}

// Prompt is a token sequence in a scope. The engine keeps its slices and
// repeats them in events, so they must never change.
type Prompt struct {
	Scope Scope
	// Tokens is the prompt, and after it the tokens that will be generated.
	// Generated tokens that are not given here are never cached.
	Tokens []uint32
	// Length is the prompt's length in tokens; 0 means all of Tokens.
	Length int
	Media  []Media
}

// Request asks for exactly OutputTokens tokens, and at least one.
type Request struct {
	ID uint64 // the caller's own, unique among unfinished requests
	Prompt
	OutputTokens int
	SkipCache    bool // compute the whole prompt, as its log probabilities need
	// Received counts the leading prompt tokens whose KV another worker has handed over. The last token is computed all the same.
	Received int
}

// Progress says that a request has produced tokens.
type Progress struct {
	At           time.Duration
	ID           uint64
	Generated    int // tokens so far; 1 is the first token
	CachedTokens int // prompt tokens that were not computed
	Done         bool
}

// Tier is where a block is held.
type Tier uint8

// The tiers, fastest first.
const (
	Device Tier = iota
	Host
	// Window is not a slower tier, but the part of the device that the group of Rules.Window has. It only removes.
	Window
)

// Kind says what an Event did.
type Kind uint8

// The kinds of event.
const (
	Stored  Kind = iota // one more copy of each block is in the tier
	Removed             // one copy of each block has left the tier
	Moved               // the blocks went to the tier from the other one
	Cleared             // every tier is empty
)

// Event is a change to the cache. Fields after Hashes are set only for Stored.
type Event struct {
	Kind   Kind
	Tier   Tier
	Hashes []uint64 // in chain order for Stored

	Start     int      // position in its chain of the first block; 0 has no parent
	Parent    uint64   // hash of the block before the first
	Tokens    []uint32 // of all the blocks
	NextToken uint32   // the token after them, with Rules.Lookahead
	InWindow  []int    // the positions, among Hashes, of the blocks that the group of Rules.Window keeps too
	Scope     Scope
	Media     []Media // of the whole prompt
}

// Batch is the events of one step, which an engine publishes as one message.
type Batch struct {
	At     time.Duration
	Events []Event
}

// Output is what happened during a stretch of time, each list in order.
type Output struct {
	Progress []Progress
	Batches  []Batch
}

// Stats is the state of an engine, and its totals since it started.
type Stats struct {
	Waiting, Running int // requests
	TotalBlocks      int // on the device
	UsedBlocks       int // held by running requests
	CachedBlocks     int // that a prompt could hit, copies included

	PromptTokens    int64 // of admitted requests
	CachedTokens    int64
	GeneratedTokens int64
	Finished        int64 // requests, without the aborted ones
	AdapterLoads    int64 // into a slot
}
