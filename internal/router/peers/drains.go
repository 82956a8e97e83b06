package peers

import (
	"maps"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	// DrainRetention is how long an order is kept at least. After that it goes with its worker.
	// An undone order is a tombstone, which overrules a replica that comes back from a partition or a long stop.
	DrainRetention = time.Hour
	// maxDrains keeps a message under the 1 MiB that NATS allows by default, with ids as long as a pod's name.
	maxDrains = 1 << 13
)

// Drain is the latest order about one worker.
type Drain struct {
	Draining bool
	Move     bool // its open streams are to move to other workers
	At       time.Time
}

// Presence reports whether a worker is, or may be, in the fleet.
type Presence func(workerID string) bool

func (d Drain) isObsolete(now time.Time, id string, present Presence) bool {
	return now.Sub(d.At) > DrainRetention && !present(id)
}

// Draining reports whether a worker is to get no new requests.
func (t *Table) Draining(id string) bool { return t.drains[id].Draining }

// Moving reports whether a worker is to give up its open streams too.
func (t *Table) Moving(id string) bool { return t.drains[id].Draining && t.drains[id].Move }

// Order drains a worker, or undoes that. It sets the order's time.
func (t *Table) Order(now time.Time, id string, order Drain) error {
	last, known := t.drains[id]
	if !known && len(t.drains) >= maxDrains {
		maps.DeleteFunc(t.drains, func(_ string, d Drain) bool { return !d.Draining && now.Sub(d.At) > DrainRetention })
	}
	if !known && len(t.drains) >= maxDrains {
		return apierror.New(apierror.StorageFull, "too_many_drains", "%d workers were drained within an hour, which is the limit", maxDrains)
	}
	order.At = now.Round(0)
	if !order.At.After(last.At) { // another replica's clock is ahead
		order.At = last.At.Add(time.Nanosecond)
	}
	t.drains[id] = order
	t.ShareSoon()
	return nil
}

// Drains returns a copy of every order.
func (t *Table) Drains() map[string]Drain { return maps.Clone(t.drains) }

// Restore takes the orders of an earlier run. Their workers may be restarting too, so none expires for DrainRetention.
func (t *Table) Restore(now time.Time, drains map[string]Drain) {
	maps.Copy(t.drains, drains)
	if len(drains) > 0 {
		t.keepUntil = now.Add(DrainRetention)
	}
}

// Left ends the drain of a worker that said goodbye, so that a pod's successor of the same name starts undrained.
func (t *Table) Left(id string) {
	if drain := t.drains[id]; drain.Draining {
		t.drains[id] = Drain{At: drain.At.Add(time.Nanosecond)}
	}
}

// receiveDrain keeps the latest order. It refuses one that Expire would drop, or replicas would hand it back and forth for ever.
func (t *Table) receiveDrain(now time.Time, id string, drain Drain, present Presence) {
	last, known := t.drains[id]
	acceptable := known || (len(t.drains) < maxDrains && !drain.isObsolete(now, id, present))
	if acceptable && drain.At.After(last.At) {
		t.drains[id] = drain
	}
}
