package feed

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
)

const (
	replayRetry = 100 * time.Millisecond
	// flushBlocks keeps a long replay from becoming thousands of small updates.
	flushBlocks = 1 << 15
)

// replay is the state of asking the engine to repeat itself.
//
// A replay starts at the last batch that was applied, the anchor, and not after it.
// If the anchor comes back unchanged, the process is the same one. If it comes
// back different or not at all, the engine has restarted, however far its new
// sequence has got.
type replay struct {
	due        time.Time
	stuckSince time.Time // when the cursor last moved while batches were waiting
	works      bool      // this process has replayed something

	active   bool
	void     bool // the rest of the active replay is to be ignored
	began    time.Time
	from     uint64
	anchored bool
	anchor   uint64 // the digest of batch from
	replies  int
	repairs  *repair // what the replies are for; nil if they are for the feed itself
}

// begin starts a replay of the batches from next on, and of the one before if its digest is known.
func (r *replay) begin(now time.Time, next, anchor uint64, anchored bool) {
	*r = replay{due: r.due, stuckSince: r.stuckSince, works: r.works, active: true, began: now, from: next, anchored: anchored, anchor: anchor}
	if anchored {
		r.from--
	}
}

// StartReplay reports whether the caller should now ask for the batches from a sequence on.
func (f *Feed) StartReplay(now time.Time) (from uint64, ok bool) {
	r := &f.replay
	if !f.config.Replays || !f.connected || r.active {
		return 0, false
	}
	first, waiting := f.waiting.first(f.next)
	gap := waiting && first.Sequence > f.next
	missing := gap || f.unverified || f.history == Unconfirmed
	if now.Before(r.due) || !missing && f.config.ProbeEvery == 0 {
		if missing {
			return 0, false
		}
		return f.startRepair(now)
	}
	anchor, anchored := f.digestAt(f.next - 1)
	r.begin(now, f.next, anchor, anchored)
	if gap && (f.next > 0 || f.history == None) {
		f.countGap()
	}
	return r.from, true
}

// Replayed takes the next reply, and reports whether more are of use.
func (f *Feed) Replayed(now time.Time, message engine.Message) bool {
	r := &f.replay
	if !r.active || r.void {
		return false
	}
	if message.Sequence < r.from {
		return true
	}
	r.replies++
	if r.repairs != nil {
		return r.repairs == f.repair && f.repairWith(message)
	}
	if r.replies == 1 && !f.checkAnchor(now, message) {
		f.flush()
		return false
	}
	r.works = true
	f.drain(now)
	if message.Sequence > f.next {
		if r.replies > 1 {
			return false // the engine dropped a reply; the next replay starts here
		}
		f.skipTo(message.Sequence) // the engine no longer keeps what is missing
	}
	// A batch that has also come live may be waiting for its hint.
	if first, waiting := f.waiting.first(f.next); message.Sequence == f.next && (!waiting || first.Sequence != f.next) {
		f.apply(message, false)
		r.stuckSince = now
	}
	if f.mirror.Unflushed() >= flushBlocks {
		f.flush()
	}
	return true
}

// checkAnchor reports whether a replay's first reply comes from the process that the cursor is in.
func (f *Feed) checkAnchor(now time.Time, first engine.Message) bool {
	r := &f.replay
	present := r.anchored && first.Sequence == r.from
	if present && digestOf(first) != r.anchor || !present && f.unverified && (!f.sameProcess || f.restored != nil) {
		f.restart(now)
		return false
	}
	f.unverified = false
	if f.restored != nil {
		f.adopt(*f.restored)
	}
	return true
}

// missAnchor handles an engine that has no batch from the anchor on.
func (f *Feed) missAnchor(now time.Time) {
	switch {
	case f.unverified && (!f.sameProcess || f.restored != nil):
		f.restart(now)
	case f.replay.works || f.unverified:
		// A restart would have broken the subscription. Either way the mirror cannot be checked any more.
		f.forget(Gap)
		f.countGap()
		f.unverified, f.replay.works = false, false
	}
}

// ReplayEnded says that the replay is over. It is complete if the engine's end marker came.
func (f *Feed) ReplayEnded(now time.Time, complete bool) {
	r := &f.replay
	if !r.active {
		return
	}
	if r.repairs != nil {
		r.active = false
		f.endRepairReplay(now, complete)
		return
	}
	if complete && !r.void && r.replies == 0 && r.anchored {
		f.missAnchor(now)
	}
	r.active = false
	f.drain(now)
	switch {
	case r.void:
		r.due = now
	case complete && f.connected:
		if now.Before(f.fence.until) {
			// Batches that arrived before the replay and lie beyond its end came from an earlier process.
			if first, ok := f.waiting.first(f.next); ok && first.Sequence > f.next {
				f.waiting.dropUntil(r.began)
			}
		}
		if r.from == 0 {
			f.Cold()
		}
		fallthrough
	default:
		r.due = now.Add(replayRetry)
		if f.waiting.empty() && (complete || now.Sub(r.stuckSince) > replayWait) {
			r.due = now.Add(max(f.config.ProbeEvery, replayRetry))
		}
	}
	f.flush()
}
