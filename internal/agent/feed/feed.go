// Package feed turns one rank's event stream, with all its faults, into numbered
// updates that routers can trust.
//
// A Feed keeps a cursor in the engine's sequence. It drops repeats, puts batches
// back in order, fills gaps by replay, and notices restarts. When history is lost
// it starts a new epoch and calls itself partial, until a repair brings the history
// back or the cache no longer holds anything from it.
//
// It is a deterministic state machine for one goroutine at a time: the caller
// owns the sockets and the clock. The caller reports its subscription with
// Connected and Disconnected, passes messages to Receive, and calls Tick several
// times a second. Whenever StartReplay says so, it asks the engine, passes the
// replies to Replayed and finishes with ReplayEnded.
//
// A batch passes through receive.go, or replay.go if it was missed, then apply.go
// and publish.go. Restarts are told apart in process.go.
package feed

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

// Config describes a feed. Only Replays, ProbeEvery and MaxUpdateKeys may be left out.
type Config struct {
	RankID  index.RankID
	Mirror  mirror.Config
	Decoder engine.Decoder

	Replays    bool          // the engine can repeat recent batches
	ProbeEvery time.Duration // how often a quiet engine is asked for a lost last batch; 0 for never

	// MaxUpdateKeys bounds an update, counting 4 extra for each change. Nil means no bound.
	MaxUpdateKeys func() int
	NewEpoch      func() uint64 // random, and never 0
	// Publish is handed each update. State, if called from it, does not count that update yet.
	Publish func(index.Update)
}

// Feed follows one rank.
type Feed struct {
	config Config
	state  State

	account
	cursor
	replay replay
	fence  fence
	repair *repair // nil unless one is under way
	// restored is a checkpoint that waits for proof that its engine still runs.
	restored *account

	cacheTokens int // 0 if unknown

	connected bool
	// unverified means that the subscription broke, and the cursor may be in a dead process.
	unverified  bool
	sameProcess bool // the caller vouched for the process when it reconnected
	undecodable int  // batches in a row
	newEpoch    bool // the next flush starts one, even if the current one is empty
}

// New returns a feed that is not connected yet.
func New(config Config) *Feed {
	f := &Feed{config: config, account: newAccount(config.Mirror, Unconfirmed)}
	f.state.Epoch = config.NewEpoch()
	return f
}

// SetCacheTokens says how many tokens the engine holds at most. While that is 0, evictions end no doubt.
func (f *Feed) SetCacheTokens(tokens int) { f.cacheTokens = tokens }
