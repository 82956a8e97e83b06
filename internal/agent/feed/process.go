package feed

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
)

// fenceFor is how long after a restart the old process's batches are filtered out.
const fenceFor = 10 * time.Second

// fence keeps out batches that a process sent before it was replaced.
type fence struct {
	before float64 // by the engine's clock
	until  time.Time
}

// Connected says that a subscription has begun. SameProcess says that the engine
// is known not to have restarted since the last one; with replay it may be false.
func (f *Feed) Connected(now time.Time, sameProcess bool) {
	// An earlier disconnection that is still unverified may have hidden a restart.
	f.connected, f.sameProcess = true, sameProcess && (f.sameProcess || !f.unverified)
	f.replay.void, f.replay.due, f.replay.stuckSince = true, now, now
	if f.next == 0 {
		f.history = Unconfirmed
		return
	}
	f.unverified = true
	if !sameProcess && !f.config.Replays {
		// A new process may have caught up with the old one's sequence.
		f.Restarted(now)
	}
}

// Disconnected says that the subscription has ended.
func (f *Feed) Disconnected() {
	f.connected, f.replay.void = false, true
	f.waiting.clear()
}

// Cold says that the engine had served nothing at some moment of the current subscription.
func (f *Feed) Cold() {
	if f.connected && f.next == 0 && f.history == Unconfirmed && f.waiting.empty() {
		f.history = None
	}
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
	f.cursor, f.account = cursor{waiting: f.waiting}, newAccount(f.config.Mirror, Unconfirmed)
	f.restored, f.repair = nil, nil
	f.unverified, f.undecodable, f.newEpoch = false, 0, true
	f.replay.void, f.replay.works, f.replay.due, f.replay.stuckSince = true, false, now, now
	f.state.ShowsSalt, f.state.ShowsAdapter = false, false
	f.state.Restarts++
}

// fenced reports whether a message is older than the process that is followed.
func (f *Feed) fenced(now time.Time, message engine.Message) bool {
	if !now.Before(f.fence.until) {
		return false
	}
	batch, err := f.decode(message)
	defer batches.Put(batch)
	return err == nil && batch.Time != 0 && batch.Time < f.fence.before
}

// showsRestart tells a new process's batch from a repeat, given that the cursor has passed its sequence.
func (f *Feed) showsRestart(message engine.Message) bool {
	if f.unverified && !f.sameProcess {
		return true
	}
	batch, err := f.decode(message)
	defer batches.Put(batch)
	if err != nil {
		return false
	}
	if batch.Startup && message.Sequence == 0 && (f.next > 1 || f.unverified) {
		return true
	}
	if digest, known := f.digestAt(message.Sequence); known {
		return digest != digestOf(message) && (batch.Time >= f.lastTime || f.unverified)
	}
	return batch.Time > f.lastTime || batch.Time == 0 && f.unverified
}

// giveUpVerifying goes on without proof that the cursor is in the running process.
func (f *Feed) giveUpVerifying(now time.Time) {
	if !f.sameProcess || f.restored != nil {
		kept := f.setAside()
		f.restart(now)
		f.repair = kept
	} else if !f.waiting.empty() {
		f.unverified = false
	}
}
