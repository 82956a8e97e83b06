package feed

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/engine"
)

const (
	repairRetry = time.Second
	// maxHoles is how often in a row the engine may leave out the batch that a repair needs next.
	maxHoles = 8
)

// A repair is a whole account that was set aside because replays failed. The feed goes on
// without it, as partial. Once replays work, the account catches up without publishing,
// and takes over when it has seen every batch that the feed has.
type repair struct {
	account
	next       uint64
	lastDigest uint64 // of the batch before next

	due   time.Time
	holes int
	// live has the batches that the feed applied during the replay, which a busy engine's replies never catch up with.
	live queue
}

// setAside returns a repair for an account that is about to be given up, or nil if none could make it whole.
func (f *Feed) setAside() *repair {
	whole := f.account
	if f.restored != nil {
		whole = *f.restored
	}
	digest, anchored := f.digestAt(f.next - 1)
	switch {
	case f.repair != nil || !f.config.Replays:
		return f.repair
	case f.next == 0 && (whole.history == None || whole.history == Unconfirmed):
		return f.repairFromStart()
	case anchored && whole.history == None:
		return &repair{account: whole, next: f.next, lastDigest: digest}
	}
	return nil
}

func (f *Feed) repairFromStart() *repair { return &repair{account: newAccount(f.config.Mirror, None)} }

// startRepair is StartReplay for a feed that misses nothing else.
func (f *Feed) startRepair(now time.Time) (from uint64, ok bool) {
	p := f.repair
	if p == nil || f.next == 0 || now.Before(p.due) {
		return 0, false
	}
	f.replay.begin(now, p.next, p.lastDigest, p.next > 0)
	f.replay.repairs = p
	return f.replay.from, true
}

// repairWith takes a reply to a repair's replay, and reports whether more are of use.
func (f *Feed) repairWith(message engine.Message) bool {
	r, p := &f.replay, f.repair
	switch first := r.replies == 1; {
	case first && message.Sequence > r.from:
		f.repair = nil // the engine no longer keeps what is missing
		return false
	case first && r.anchored && digestOf(message) != r.anchor:
		f.repair = f.repairFromStart() // the account is another process's
		return false
	case message.Sequence > p.next:
		p.holes++
		if p.holes == maxHoles {
			f.repair = nil
		}
		return false
	case message.Sequence == p.next && p.next < f.next:
		f.catchUp(message)
	}
	for f.repair == p {
		live, ok := p.live.first(p.next)
		if !ok || live.Sequence != p.next {
			break
		}
		f.catchUp(live.Message)
	}
	if f.repair == p && p.next == f.next {
		f.repair = nil
		if digest, _ := f.digestAt(f.next - 1); digest != p.lastDigest {
			return false
		}
		f.adopt(p.account)
		r.repairs = nil // further replies are for the feed itself
		return true
	}
	return f.repair == p && p.next < f.next
}

// catchUp applies the repair's next batch, or ends the repair if that cannot be trusted.
func (f *Feed) catchUp(message engine.Message) {
	p, digest := f.repair, digestOf(message)
	seen, known := f.digestAt(message.Sequence)
	batch, err := f.decode(message)
	defer batches.Put(batch)
	if known && seen != digest || err != nil {
		f.repair = nil
		return
	}
	p.next, p.lastDigest, p.holes = message.Sequence+1, digest, 0
	for i := range batch.Events {
		p.record(&batch.Events[i], f.cacheTokens)
	}
	if p.mirror.Unflushed() >= flushBlocks {
		p.mirror.Flush() // it frees what was evicted
	}
}

// endRepairReplay tries again soon if the replay got anywhere.
func (f *Feed) endRepairReplay(now time.Time, complete bool) {
	r, p := &f.replay, f.replay.repairs
	p.live.clear()
	switch p.due = now.Add(repairRetry); {
	case p != f.repair || r.void:
	case complete && r.replies == 0 && r.anchored:
		f.repair = f.repairFromStart() // this process has not got as far as the account's had
	case p.next > r.from+1:
		p.due = now
	}
}
