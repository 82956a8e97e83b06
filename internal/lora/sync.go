package lora

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	storeTimeout = 5 * time.Second
	retryEvery   = 500 * time.Millisecond
)

// Run follows the Store until ctx ends.
func (c *Catalog) Run(ctx context.Context) {
	var loops sync.WaitGroup
	defer loops.Wait()
	defer c.finder.lookups.close()
	loops.Go(func() {
		for sleep(ctx, retryEvery) {
			c.purgeRemoved(ctx) // first, or it would write back what another replica has purged
			c.saveUnsaved(ctx)
		}
	})
	for warned := false; ctx.Err() == nil; sleep(ctx, retryEvery) {
		err := c.config.Store.Watch(ctx, func(stored []Record) {
			warned = false
			c.load(stored)
		}, c.merge)
		if !warned && ctx.Err() == nil {
			c.config.Log.Warn("the adapter registry is out of reach; known adapters keep serving", zap.Error(err))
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
func (c *Catalog) load(stored []Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name := range c.records {
		c.unsaved[name] = struct{}{}
	}
	for _, record := range stored {
		c.mergeLocked(record)
	}
	if !c.Synced() {
		close(c.synced)
	}
}

// merge takes in a record that the Store holds.
func (c *Catalog) merge(stored Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.mergeLocked(stored)
}

func (c *Catalog) mergeLocked(stored Record) {
	if stored.Serial < c.records[stored.Name].Serial {
		c.unsaved[stored.Name] = struct{}{}
		return
	}
	c.setLocked(stored)
	delete(c.unsaved, stored.Name)
}

func (c *Catalog) saveUnsaved(ctx context.Context) {
	c.mu.RLock()
	names := slices.Collect(maps.Keys(c.unsaved))
	c.mu.RUnlock()
	for _, name := range names {
		if err := c.update(ctx, name, func(newest Record) (Record, error) { return newest, nil }); err != nil {
			return // the next round tries again
		}
	}
}

// edit saves an operator's change to a record, if it changes anything. change must replace what the record points to, not write to it.
func (c *Catalog) edit(ctx context.Context, name string, change func(*Record) error) error {
	if err := CheckName(name); err != nil {
		return err
	}
	return c.update(ctx, name, func(newest Record) (Record, error) {
		next := newest
		if err := change(&next); err != nil || reflect.DeepEqual(next, newest) {
			return newest, err
		}
		next.Name, next.Serial = name, serialAfter(newest)
		return next, nil
	})
}

// update applies change to the newest record of a name, ours or the Store's, and saves the result.
func (c *Catalog) update(ctx context.Context, name string, change func(newest Record) (Record, error)) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	for {
		stored, revision, err := c.config.Store.Get(ctx, name)
		if err != nil {
			return registryDown(err)
		}
		newest := c.record(name)
		if stored.Serial >= newest.Serial {
			newest = stored
		}
		next, err := change(newest)
		if err != nil {
			return err
		}
		if next.Serial != stored.Serial {
			err = c.config.Store.Put(ctx, next, revision)
		}
		if err == nil {
			c.merge(next)
			return nil
		}
		if !errors.Is(err, ErrConflict) || !sleep(ctx, 5*time.Millisecond) {
			return registryDown(err)
		}
	}
}

func registryDown(cause error) error {
	refusal := apierror.New(apierror.Unavailable, "registry_unavailable", "the adapter registry is unavailable: %v", cause)
	refusal.RetryAfter = time.Second
	return refusal
}

// Synced reports whether the Store has been read once. Until then, a name that
// Lookup lacks may well be registered.
func (c *Catalog) Synced() bool {
	select {
	case <-c.synced:
		return true
	default:
		return false
	}
}

func (c *Catalog) awaitSync(ctx context.Context) error {
	select {
	case <-c.synced:
		return nil
	case <-time.After(storeTimeout):
		return registryDown(errors.New("it has not answered since this router started"))
	case <-ctx.Done():
		return ctx.Err()
	}
}
