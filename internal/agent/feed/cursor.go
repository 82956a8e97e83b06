package feed

import (
	"cmp"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/engine"
)

const (
	rememberedBatches = 256
	maxWaitingBatches = 1 << 14
	maxWaitingBytes   = 128 << 20
)

// cursor is a position in one engine process's sequence.
type cursor struct {
	next       uint64
	lastTime   float64 // of the last batch, by the engine's clock
	gapCounted uint64  // 1 + the last position at which a gap was counted
	waiting    queue

	// Batches carry their time, so a digest tells a repeat from another process's batch of the same number.
	recent [rememberedBatches]struct{ after, digest uint64 }
}

func digestOf(message engine.Message) uint64 { return xxh3.Hash(message.Payload) }

func (c *cursor) advance(message engine.Message) { c.advanceTo(message.Sequence+1, digestOf(message)) }

func (c *cursor) advanceTo(next, lastDigest uint64) {
	entry := &c.recent[(next-1)%rememberedBatches]
	c.next, entry.after, entry.digest = next, next, lastDigest
}

func (c *cursor) digestAt(sequence uint64) (digest uint64, known bool) {
	entry := c.recent[sequence%rememberedBatches]
	return entry.digest, entry.after == sequence+1 && entry.after != 0
}

// queue holds the batches that came before their turn, in order.
type queue struct {
	batches []arrival
	bytes   int
}

type arrival struct {
	engine.Message
	arrived time.Time
}

func (q *queue) empty() bool { return len(q.batches) == 0 }

func (q *queue) clear() { *q = queue{} }

// add reports false if the queue is full.
func (q *queue) add(now time.Time, message engine.Message) bool {
	at, found := slices.BinarySearchFunc(q.batches, message.Sequence, func(a arrival, sequence uint64) int {
		return cmp.Compare(a.Sequence, sequence)
	})
	if found {
		return true
	}
	if len(q.batches) >= maxWaitingBatches || q.bytes > maxWaitingBytes {
		return false
	}
	message.Payload = slices.Clone(message.Payload) // the caller reuses its memory
	q.batches = slices.Insert(q.batches, at, arrival{message, now})
	q.bytes += len(message.Payload)
	return true
}

// first drops the batches before a sequence, and returns the earliest that is left.
func (q *queue) first(from uint64) (arrival, bool) {
	for !q.empty() {
		if q.batches[0].Sequence >= from {
			return q.batches[0], true
		}
		q.bytes -= len(q.batches[0].Payload)
		q.batches[0] = arrival{}
		q.batches = q.batches[1:]
	}
	return arrival{}, false
}

// dropUntil drops the batches that had arrived by a moment.
func (q *queue) dropUntil(moment time.Time) {
	q.batches = slices.DeleteFunc(q.batches, func(a arrival) bool {
		if a.arrived.After(moment) {
			return false
		}
		q.bytes -= len(a.Payload)
		return true
	})
}
