package feed

import (
	"sync"
	"time"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/engine"
)

// batches are shared by all feeds, because one long prompt makes a batch as large as a third of a mirror.
var batches = sync.Pool{New: func() any { return new(engine.Batch) }}

// decode returns a batch, even with an error, which the caller puts back in batches.
func (f *Feed) decode(message engine.Message) (*engine.Batch, error) {
	batch := batches.Get().(*engine.Batch)
	return batch, f.config.Decoder.Decode(message.Payload, batch)
}

// apply takes in the batch at the cursor. If it mayWait, it reports false and
// does nothing while a hint could still explain one of the batch's chains.
func (f *Feed) apply(message engine.Message, mayWait bool) bool {
	batch, err := f.decode(message)
	defer batches.Put(batch)
	if _, learns := f.config.Decoder.(engine.ScopeLearner); err == nil && learns && mayWait && hasUnknownScope(batch) {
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
		f.fence.before = batch.Time
	}
	f.undecodable, f.lastTime = 0, batch.Time
	f.state.ShowsSalt = f.state.ShowsSalt || batch.ShowsSalt
	f.state.ShowsAdapter = f.state.ShowsAdapter || batch.ShowsAdapter
	f.state.Counts.Skipped += uint64(batch.Skipped)
	for i := range batch.Events {
		f.applyEvent(&batch.Events[i])
	}
	if f.history == None {
		f.repair = nil
	} else if f.replay.active && f.replay.repairs != nil {
		f.replay.repairs.live.add(time.Time{}, message) // if it is full, the next replay brings the rest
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
	outcome := f.record(event, f.cacheTokens)
	if event.Kind == engine.Stored && outcome != mirror.Skipped && outcome != mirror.Noted {
		f.state.Stores++
	}
	switch outcome {
	case mirror.Applied:
		f.state.Counts.Applied++
		f.newEpoch = f.newEpoch || isClear(event)
	case mirror.Noted:
		f.state.Counts.Applied++
	case mirror.Skipped:
		f.state.Counts.Skipped++
	case mirror.Orphaned, mirror.Incomplete:
		f.state.Counts.Orphaned++
	case mirror.Overflowed:
	}
}

// Distrust empties the mirror under a new epoch, as partial. No replay repairs that: it would bring back the same wrong blocks.
//
// A mirror that is only an upper bound stays, since the engine's own rule may explain any miss.
// So does a hybrid model's, unless the router knows which misses its windows explain.
func (f *Feed) Distrust(knowsWindows bool) {
	if f.mirror.UpperBound() || f.mirror.Windowed() && !knowsWindows {
		return
	}
	f.forget(Distrusted)
	f.newEpoch = true
	f.flush()
}

// forget empties the mirror, which can no longer be kept right.
func (f *Feed) forget(why Doubt) {
	f.mirror.Reset()
	f.history, f.evicted, f.restored, f.repair = why, 0, nil, nil
}
