package feed

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/engine"
)

const (
	// reorderWait is how long a missing batch is awaited when there is no replay.
	reorderWait = 100 * time.Millisecond
	// replayWait is how long replays may fail to fill a gap before the feed goes on without.
	replayWait = time.Second
	// hintWait is how long a chain of unknown scope waits for a router's hint.
	hintWait = 500 * time.Millisecond
)

// Receive takes a published message, and keeps no part of its memory.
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
		f.unverified = false // from here on, a restart shows in the sequence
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

// Waits reports whether the feed has a wait to end or a replay to try again, and so wants frequent ticks.
func (f *Feed) Waits() bool {
	return f.connected && (!f.waiting.empty() || f.unverified || f.repair != nil || f.history == Unconfirmed)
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
			f.giveUpGap(first.Sequence)
		}
		f.drain(now)
	}
	f.flush()
}

// giveUpGap goes on at a sequence without the batches before it, which a later replay may still bring.
func (f *Feed) giveUpGap(sequence uint64) {
	f.repair = f.setAside()
	if f.repair != nil && f.repair.mirror == f.mirror {
		f.mirror, f.newEpoch = mirror.New(f.config.Mirror), true
	}
	f.skipTo(sequence)
}

// skipTo gives up the batches before sequence. They may have held removals, so the mirror goes too.
func (f *Feed) skipTo(sequence uint64) {
	kept := f.repair
	if f.next == 0 && f.history != None {
		f.forget(Warm)
	} else {
		f.forget(Gap)
		f.countGap()
	}
	f.next, f.repair = sequence, kept
}

// countGap counts the break at the cursor, once.
func (f *Feed) countGap() {
	if f.gapCounted != f.next+1 {
		f.gapCounted = f.next + 1
		f.state.Counts.Gaps++
	}
}
