package lora

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
)

const (
	storeTimeout = 5 * time.Second
	retryEvery   = 500 * time.Millisecond
)

// Run follows the Store until ctx ends.
func (t *Table) Run(ctx context.Context) {
	var loops sync.WaitGroup
	defer loops.Wait()
	loops.Go(func() {
		for sleep(ctx, retryEvery) {
			t.purgeRemoved(ctx) // first, or it would write back what another replica has purged
			t.saveUnsaved(ctx)
		}
	})
	for warned := false; ctx.Err() == nil; sleep(ctx, retryEvery) {
		err := t.config.Store.Watch(ctx, func(stored []Record) {
			warned = false
			t.load(stored)
		}, t.merge)
		if !warned && ctx.Err() == nil {
			t.config.Log.Warn("the adapter registry is out of reach; known adapters keep serving", zap.Error(err))
			warned = true
		}
	}
}

func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return true
	case <-ctx.Done():
		return false
	}
}

// load takes in the Store's whole content. A name that it lacks was lost, not deleted.
func (t *Table) load(stored []Record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name := range t.records {
		t.unsaved[name] = struct{}{}
	}
	for _, record := range stored {
		t.mergeLocked(record)
	}
	if !t.Synced() {
		close(t.synced)
	}
}

// merge takes in a record that the Store holds.
func (t *Table) merge(stored Record) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.mergeLocked(stored)
}

func (t *Table) mergeLocked(stored Record) {
	if stored.Serial < t.records[stored.Name].Serial {
		t.unsaved[stored.Name] = struct{}{}
		return
	}
	t.setLocked(stored)
	delete(t.unsaved, stored.Name)
}

func (t *Table) saveUnsaved(ctx context.Context) {
	t.mu.RLock()
	names := slices.Collect(maps.Keys(t.unsaved))
	t.mu.RUnlock()
	for _, name := range names {
		if err := t.update(ctx, name, func(newest Record) (Record, error) { return newest, nil }); err != nil {
			return // the next round tries again
		}
	}
}

// Synced reports whether the Store has been read once. Until then, a name that
// the table lacks may well be registered.
func (t *Table) Synced() bool {
	select {
	case <-t.synced:
		return true
	default:
		return false
	}
}

func (t *Table) awaitSync(ctx context.Context) error {
	select {
	case <-t.synced:
		return nil
	case <-time.After(storeTimeout):
		return registryDown(errors.New("it has not answered since this router started"))
	case <-ctx.Done():
		return ctx.Err()
	}
}
