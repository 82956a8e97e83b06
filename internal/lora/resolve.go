package lora

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const findTimeout = 5 * time.Second

// Resolve returns a name's current version, and asks the resolvers if it has none.
// What they find is registered by Loaded, so it needs no Commit. It fails with ErrUnknown if
// none knows the name, or if the name was removed.
func (c *Catalog) Resolve(ctx context.Context, name string) (Version, error) {
	if len(c.config.Resolvers) > 0 && !c.Synced() {
		// The name may be registered, or removed.
		if err := c.awaitSync(ctx); err != nil {
			return Version{}, err
		}
	}
	record := c.record(name)
	if v, ok := record.current(); ok {
		return v, nil
	}
	if len(c.config.Resolvers) == 0 || record.inUse() || record.closedToResolvers() || CheckName(name) != nil {
		return Version{}, ErrUnknown
	}
	running, err := c.finder.lookups.join(name, c.finder.resolveNew)
	if err != nil {
		return Version{}, err
	}
	select {
	case <-running.done:
		return running.version, running.err
	case <-ctx.Done():
		return Version{}, ctx.Err()
	}
}

// finder asks the resolvers, and holds what they found for unregistered names until a worker has loaded it.
type finder struct {
	catalog *Catalog
	lookups *lookups

	mu       sync.RWMutex // taken after the catalog's
	unloaded map[string]upload
}

// forget drops what was found for a name, which its record has made stale.
func (f *finder) forget(name string) {
	f.lookups.forget(name)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.unloaded, name)
}

func (f *finder) resolveNew(ctx context.Context, name string) (Version, error) {
	if err := f.catalog.checkRoom(name); err != nil {
		return Version{}, err
	}
	location, _, err := f.find(ctx, name)
	if err != nil {
		return Version{}, err
	}
	latest := f.readLocation(ctx, name, location)
	if latest.err != nil {
		cause := apierror.From(latest.err)
		return Version{}, apierror.New(cause.Kind, cause.Code, "adapter %q was found, but cannot be used: %s", name, cause.Message)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.unloaded) >= maxLookups {
		clear(f.unloaded) // their next request finds them again
	}
	f.unloaded[name] = latest
	return latest.version, nil
}

// readLocation does not read again the files of a version that has yet to load.
func (f *finder) readLocation(ctx context.Context, name string, location Location) upload {
	listCtx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	found, err := f.catalog.config.Sources.list(listCtx, location.URI)
	if err != nil {
		return upload{err: err}
	}
	if known := f.awaitingLoad(name); known.stamp == found.stamp() {
		return known
	}
	return f.readUpload(ctx, name, location, found)
}

func (f *finder) readUpload(ctx context.Context, name string, location Location, found listing) upload {
	version, err := f.catalog.inTurn(ctx, func(ctx context.Context) (Version, error) {
		return f.catalog.config.Sources.read(ctx, name, location.BaseModel, found)
	})
	return upload{found.stamp(), version, err}
}

func (f *finder) awaitingLoad(name string) upload {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.unloaded[name]
}

// Loaded takes the news that a worker has a version. If Resolve gave it for an unregistered name, that registers it.
func (c *Catalog) Loaded(v Version) {
	if found := c.finder.awaitingLoad(v.Name); found.stamp != "" && found.version.Digest == v.Digest {
		if record := c.record(v.Name); !record.inUse() && !record.closedToResolvers() {
			c.follow(found.version, found.stamp, record.Serial)
		}
	}
}

// find asks the resolvers in order. One that fails does not hide the next, but
// then the answer is not sure: it might have known the name too.
func (f *finder) find(ctx context.Context, name string) (location Location, sure bool, err error) {
	var failure error
	for _, resolver := range f.catalog.config.Resolvers {
		findCtx, cancel := context.WithTimeout(ctx, findTimeout)
		location, err := resolver.Find(findCtx, name)
		cancel()
		if err == nil {
			return location, failure == nil, nil
		}
		if errors.Is(err, ErrUnknown) || ctx.Err() != nil {
			continue
		}
		f.catalog.config.Log.Warn("an adapter resolver failed", zap.Stringer("resolver", resolver), zap.String("adapter", name), zap.Error(err))
		if failure == nil {
			failure = apierror.New(apierror.UpstreamFailed, "resolver_failed", "cannot tell whether %q is an adapter, because the resolver %s failed: %v", name, resolver, err)
		}
	}
	if failure != nil {
		return Location{}, false, failure
	}
	return Location{}, true, ErrUnknown
}

// follow makes a resolver's version current, unless the record has moved on from
// serial meanwhile. The Store is written later, so that serving never waits for it.
func (c *Catalog) follow(v Version, stamp string, serial uint64) {
	c.mu.Lock()
	record := c.records[v.Name]
	unchanged := record.Serial == serial
	if unchanged {
		record = record.with(v)
		record.Serial, record.Stamp = serial+1, stamp
		c.setLocked(record)
		c.unsaved[v.Name] = struct{}{}
	}
	c.mu.Unlock()
	if unchanged {
		c.config.Log.Info("resolved an adapter", zap.String("adapter", v.Name), zap.String("uri", v.URI), zap.String("digest", v.Digest))
	}
}
