// Package feed turns one rank's event stream, with all its faults, into numbered
// updates that routers can trust.
//
// A Feed keeps a cursor in the engine's sequence. It drops repeats, puts batches
// back in order, fills gaps by replay, and notices restarts. When history is lost
// for good it starts a new epoch and calls itself partial.
//
// It is a deterministic state machine for one goroutine at a time: the caller
// owns the sockets and the clock. The caller reports its subscription with
// Connected and Disconnected, passes messages to Receive, and calls Tick several
// times a second. Whenever StartReplay says so, it asks the engine, passes the
// replies to Replayed and finishes with ReplayEnded.
package feed

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	// reorderWait is how long a missing batch is awaited when there is no replay.
	reorderWait = 100 * time.Millisecond
	// replayWait is how long replays may fail to repair a gap before it is given up.
	replayWait  = time.Second
	replayRetry = 100 * time.Millisecond
	// hintWait is how long a chain of unknown scope waits for a router's hint.
	hintWait = 500 * time.Millisecond
	// fenceFor is how long after a restart the old process's batches are looked out for.
	fenceFor = 10 * time.Second

	// unreadableRun is how many batches in a row must be undecodable for the events to be useless.
	unreadableRun = 3
	// flushBlocks keeps a long replay from becoming thousands of small updates.
	flushBlocks = 1 << 15
)

// Config describes a feed. Only Replays, ProbeEvery and MaxUpdateKeys may be left out.
type Config struct {
	Source  index.Source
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

// Doubt is why a feed is not exact.
type Doubt uint8

// The doubts.
const (
	None         Doubt = iota
	Disconnected       // there is no subscription
	Unreadable         // the events cannot be decoded
	Ambiguous          // the engine gives different blocks the same hash
	Unconfirmed        // nothing has shown yet that no batch was missed
	Warm               // the engine had a past that cannot be replayed
	Gap                // batches were lost
	Orphans            // the engine builds on blocks that it never announced
	Overflow           // the mirror reached its bound
	Distrusted         // a router found that the mirror was wrong
	Unexplained        // some chains have a scope that is not known
)

// State is what a feed knows.
type State struct {
	Epoch, Sequence uint64
	Next            uint64 // the engine's batch that is awaited
	Doubt           Doubt
	BlockSize       int // 0 until an event tells

	ShowsSalt, ShowsAdapter bool // the events have shown this part of a scope

	Counts      worker.EventCounts
	Stores      uint64 // how many were about the mirrored group
	Restarts    int    // how often the engine restarted, or may have
	DecodeError error  // the latest
}

// Mode is the mode that the state's doubt leaves.
func (s State) Mode() worker.Mode {
	switch s.Doubt {
	case None:
		return worker.Exact
	case Disconnected, Unreadable, Ambiguous:
		return worker.Predicted
	default:
		return worker.Partial
	}
}

// Feed follows one rank.
type Feed struct {
	config Config
	state  State
	mirror *mirror.Mirror
	batch  engine.Batch

	cursor
	replay replay
	fence  fence

	connected bool
	// unverified means that the subscription broke, and the cursor may be in a dead process.
	unverified  bool
	sameProcess bool // the caller vouched for the process when it reconnected
	undecodable int  // batches in a row
	newEpoch    bool // the next flush starts one, even if the current one is empty
	restored    *checkpoint
}

// fence keeps out batches that a process sent before it was replaced.
type fence struct {
	before float64 // by the engine's clock
	until  time.Time
}

// New returns a feed that is not connected yet.
func New(config Config) *Feed {
	f := &Feed{config: config, mirror: mirror.New(config.Mirror), cursor: newCursor()}
	f.state.Epoch = config.NewEpoch()
	return f
}

// State returns the feed's state.
func (f *Feed) State() State {
	state := f.state
	state.BlockSize, state.Next = f.mirror.BlockSize(), f.next
	switch {
	case !f.connected:
		state.Doubt = Disconnected
	case f.undecodable >= unreadableRun:
		state.Doubt = Unreadable
	case f.mirror.Ambiguous():
		state.Doubt = Ambiguous
	case f.history != None:
		state.Doubt = f.history
	case f.unverified:
		state.Doubt = Unconfirmed
	case f.mirror.Unexplained():
		state.Doubt = Unexplained
	}
	return state
}

// Connected says that a subscription has begun. SameProcess says that the engine
// is known not to have restarted since the last one; with replay it may be false.
func (f *Feed) Connected(now time.Time, sameProcess bool) {
	f.connected, f.sameProcess = true, sameProcess
	f.replay.void, f.replay.due, f.replay.stuckSince = true, now, now
	if f.next == 0 {
		f.history = Unconfirmed
		return
	}
	if f.unverified = true; !sameProcess && !f.config.Replays {
		// A new process may have caught up with the old one's sequence.
		f.Restarted(now)
	}
}

// Disconnected says that the subscription has ended.
func (f *Feed) Disconnected() {
	f.connected, f.replay.void = false, true
	f.waiting.clear()
}

// Restarted says that the engine is a new process.
func (f *Feed) Restarted(now time.Time) {
	f.waiting.clear()
	f.restart(now)
	f.flush()
}

// restart forgets the old process, but not the waiting batches.
func (f *Feed) restart(now time.Time) {
	f.fence = fence{before: f.lastTime, until: now.Add(fenceFor)}
	waiting := f.waiting
	f.cursor = newCursor()
	f.waiting, f.mirror, f.restored = waiting, mirror.New(f.config.Mirror), nil
	f.unverified, f.undecodable, f.newEpoch = false, 0, true
	f.replay.void, f.replay.works, f.replay.due, f.replay.stuckSince = true, false, now, now
	f.state.ShowsSalt, f.state.ShowsAdapter = false, false
	f.state.Restarts++
}

// Cold says that the engine had served nothing at some moment of the current subscription.
func (f *Feed) Cold() {
	if f.connected && f.next == 0 && f.history == Unconfirmed && f.waiting.empty() {
		f.history = None
	}
}

// Distrust empties the mirror under a new epoch, as partial.
func (f *Feed) Distrust() {
	f.forget(Distrusted)
	f.newEpoch = true
	f.flush()
}

// forget empties the mirror, which can no longer be kept right.
func (f *Feed) forget(why Doubt) {
	f.mirror.Reset()
	f.history, f.restored = why, nil
}

// Receive takes a published message, whose payload it may keep.
func (f *Feed) Receive(now time.Time, message engine.Message) {
	if !f.connected || f.fenced(now, message) {
		return
	}
	if message.Sequence < f.next && f.restored == nil {
		if !f.showsRestart(message) {
			return
		}
		f.waiting.clear()
		f.restart(now)
	}
	if f.unverified && !f.config.Replays {
		f.unverified = false // from here the sequence tells
	}
	if !f.unverified && message.Sequence == f.next && f.waiting.empty() && f.apply(message, true) {
		f.replay.due = now.Add(f.config.ProbeEvery)
	} else {
		f.hold(now, message)
		f.drain(now)
	}
	f.flush()
}

// Garbled counts a message that could not be read. If it was a batch, the sequence will show it.
func (f *Feed) Garbled(err error) {
	f.undecodable++
	f.state.Counts.Undecodable++
	f.state.DecodeError = err
}

// fenced reports whether a message is older than the process that is followed.
func (f *Feed) fenced(now time.Time, message engine.Message) bool {
	return now.Before(f.fence.until) && f.config.Decoder.Decode(message.Payload, &f.batch) == nil &&
		f.batch.Time != 0 && f.batch.Time < f.fence.before
}

// showsRestart tells a new process's batch from a repeat, given that the cursor has passed its sequence.
func (f *Feed) showsRestart(message engine.Message) bool {
	if f.unverified && !f.sameProcess {
		return true
	}
	if f.config.Decoder.Decode(message.Payload, &f.batch) != nil {
		return false
	}
	if f.batch.Startup && message.Sequence == 0 && (f.next > 1 || f.unverified) {
		return true
	}
	if digest, known := f.digestOf(message.Sequence); known {
		return digest != digestOf(message) && (f.batch.Time >= f.lastTime || f.unverified)
	}
	return f.batch.Time > f.lastTime || f.batch.Time == 0 && f.unverified
}

func (f *Feed) hold(now time.Time, message engine.Message) {
	if f.waiting.empty() {
		f.replay.stuckSince, f.replay.due = now, now
	}
	if !f.waiting.add(now, message) && !f.config.Replays {
		// The queue is full and nothing can bring this batch back.
		f.skipTo(message.Sequence)
		f.waiting.clear()
		f.waiting.add(now, message)
	}
}

// drain applies the waiting batches whose turn has come.
func (f *Feed) drain(now time.Time) {
	for !f.unverified {
		first, ok := f.waiting.first(f.next)
		if !ok || first.Sequence != f.next || !f.apply(first.Message, now.Sub(first.arrived) < hintWait) {
			return
		}
		f.replay.stuckSince = now
	}
}

// Tick ends waits that have lasted too long. Call it also after the decoder has learnt a scope.
func (f *Feed) Tick(now time.Time) {
	if !f.connected {
		return
	}
	f.drain(now)
	wait := reorderWait
	if f.config.Replays {
		wait = replayWait
	}
	if !f.replay.active && now.Sub(f.replay.stuckSince) >= wait {
		if f.unverified && f.config.Replays {
			f.giveUpVerifying(now)
		}
		if first, ok := f.waiting.first(f.next); ok && first.Sequence > f.next {
			f.skipTo(first.Sequence)
		}
		f.drain(now)
	}
	f.flush()
}

// giveUpVerifying goes on without proof that the cursor is in the running process.
func (f *Feed) giveUpVerifying(now time.Time) {
	if !f.sameProcess || f.restored != nil {
		f.restart(now)
	} else if !f.waiting.empty() {
		f.unverified = false
	}
}

// skipTo gives up the batches before sequence. They may have held removals, so the mirror goes too.
func (f *Feed) skipTo(sequence uint64) {
	if f.next == 0 && f.history != None {
		f.forget(Warm)
	} else {
		f.forget(Gap)
		f.countGap()
	}
	f.next = sequence
}

// countGap counts the break at the cursor, once.
func (f *Feed) countGap() {
	if f.gapCounted != f.next+1 {
		f.gapCounted = f.next + 1
		f.state.Counts.Gaps++
	}
}

// apply takes in the batch at the cursor. If it mayWait, it reports false and
// does nothing while a hint could still explain one of the batch's chains.
func (f *Feed) apply(message engine.Message, mayWait bool) bool {
	err := f.config.Decoder.Decode(message.Payload, &f.batch)
	if _, learns := f.config.Decoder.(engine.ScopeLearner); err == nil && learns && mayWait && hasUnknownScope(&f.batch) {
		return false
	}
	if f.next == 0 && f.history == Unconfirmed {
		f.history = None
	}
	f.advance(message)
	if err != nil {
		f.Garbled(err)
		f.forget(Gap)
		return true
	}
	if f.lastTime == 0 {
		f.fence.before = f.batch.Time
	}
	f.undecodable, f.lastTime = 0, f.batch.Time
	f.state.ShowsSalt = f.state.ShowsSalt || f.batch.ShowsSalt
	f.state.ShowsAdapter = f.state.ShowsAdapter || f.batch.ShowsAdapter
	f.state.Counts.Skipped += uint64(f.batch.Skipped)
	for i := range f.batch.Events {
		f.applyEvent(&f.batch.Events[i])
	}
	return true
}

func hasUnknownScope(batch *engine.Batch) bool {
	for i := range batch.Events {
		if event := &batch.Events[i]; event.Kind == engine.Stored && !event.HasParent && event.Origin == engine.Unknown {
			return true
		}
	}
	return false
}

func (f *Feed) applyEvent(event *engine.Event) {
	outcome := f.mirror.Apply(event)
	if event.Kind == engine.Stored && outcome != mirror.Skipped {
		f.state.Stores++
	}
	switch outcome {
	case mirror.Applied:
		f.state.Counts.Applied++
		if event.Kind == engine.Cleared || event.Kind == engine.ClearedAll {
			f.history, f.newEpoch = None, true
		}
	case mirror.Skipped:
		f.state.Counts.Skipped++
	case mirror.Orphaned:
		f.state.Counts.Orphaned++
	case mirror.Incomplete:
		if f.state.Counts.Orphaned++; f.history == None {
			f.history = Orphans
		}
	case mirror.Overflowed:
		f.history = Overflow
	}
}

// Snapshot returns all that the rank holds, cut at the latest update.
func (f *Feed) Snapshot() index.Snapshot {
	f.flush()
	return index.Snapshot{Epoch: f.state.Epoch, Sequence: f.state.Sequence, Changes: f.mirror.Snapshot()}
}

func (f *Feed) flush() {
	changes, renewed := f.mirror.Flush()
	if f.newEpoch || renewed && f.state.Sequence > 0 {
		f.state.Epoch, f.state.Sequence, f.newEpoch = f.config.NewEpoch(), 0, false
	}
	for len(changes) > 0 {
		var part []index.Change
		if f.config.MaxUpdateKeys == nil {
			part, changes = changes, nil
		} else {
			part, changes = cut(changes, f.config.MaxUpdateKeys())
		}
		f.config.Publish(index.Update{Source: f.config.Source, Epoch: f.state.Epoch, Sequence: f.state.Sequence + 1, Changes: part})
		f.state.Sequence++
	}
}

const (
	changeOverhead = 4
	// minUpdateKeys lets every piece of a store reach the next anchor.
	minUpdateKeys = index.AnchorStride + 1 + changeOverhead
)

// cut returns as many changes as fit in one update, and the rest. A store too big
// for any update is divided, and its second piece starts at a key that the first has stored.
func cut(changes []index.Change, maxKeys int) (first, rest []index.Change) {
	room := max(maxKeys, minUpdateKeys)
	if fit := room - changeOverhead; len(changes[0].Keys) > fit {
		head, shared := changes[0], index.AnchorFor(fit-1)
		head.Keys = head.Keys[: shared+1 : shared+1]
		changes[0].Depth, changes[0].Keys = head.Depth+shared, changes[0].Keys[shared:]
		return []index.Change{head}, changes
	}
	for i := range changes {
		if room -= len(changes[i].Keys) + changeOverhead; room < 0 {
			return changes[:i:i], changes[i:]
		}
	}
	return changes, nil
}
