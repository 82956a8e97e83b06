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

// upload is what a resolver's location held when it was last read, so that the same files are not read again.
type upload struct {
	stamp   string
	version Version
	err     error
}

// Finder asks the resolvers, and holds what they found for unregistered names until a worker has loaded it.
type Finder struct {
	table     *Table
	sources   *Sources
	resolvers []Resolver
	lookups   *lookups
	log       *zap.Logger

	mu       sync.RWMutex
	unloaded map[string]upload
}

// NewFinder returns a finder that tries resolvers in order, and registers in table what they find.
func NewFinder(table *Table, sources *Sources, resolvers []Resolver, log *zap.Logger) *Finder {
	f := &Finder{table: table, sources: sources, resolvers: resolvers, lookups: newLookups(), log: log, unloaded: map[string]upload{}}
	table.observe(f.forget)
	return f
}

// Close ends the look-ups that are running, and waits for them.
func (f *Finder) Close() { f.lookups.close() }

// Resolve returns a name's current version, and asks the resolvers if it has none.
// What they find is registered by Loaded, so it needs no Commit. It fails with ErrUnknown if
// none knows the name, or if the name was removed.
func (f *Finder) Resolve(ctx context.Context, name string) (Version, error) {
	if len(f.resolvers) > 0 && !f.table.Synced() {
		// The name may be registered, or removed.
		if err := f.table.awaitSync(ctx); err != nil {
			return Version{}, err
		}
	}
	record := f.table.record(name)
	if v, ok := record.current(); ok {
		return v, nil
	}
	if len(f.resolvers) == 0 || record.inUse() || record.closedToResolvers() || CheckName(name) != nil {
		return Version{}, ErrUnknown
	}
	running, err := f.lookups.join(name, f.resolveNew)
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

// forget drops what was found for a name, which its record has made stale.
func (f *Finder) forget(record Record) {
	f.lookups.forget(record.Name)
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.unloaded, record.Name)
}

func (f *Finder) resolveNew(ctx context.Context, name string) (Version, error) {
	if err := f.table.checkRoom(name); err != nil {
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
func (f *Finder) readLocation(ctx context.Context, name string, location Location) upload {
	listCtx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	found, err := f.sources.list(listCtx, location.URI)
	if err != nil {
		return upload{err: err}
	}
	if known := f.awaitingLoad(name); known.stamp == found.stamp() {
		return known
	}
	return f.readUpload(ctx, name, location, found)
}

func (f *Finder) readUpload(ctx context.Context, name string, location Location, found listing) upload {
	version, err := f.sources.inTurn(ctx, func(ctx context.Context) (Version, error) {
		return f.sources.read(ctx, name, location.BaseModel, found)
	})
	return upload{found.stamp(), version, err}
}

func (f *Finder) awaitingLoad(name string) upload {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.unloaded[name]
}

// Loaded takes the news that a worker has a version. If Resolve gave it for an unregistered name, that registers it.
func (f *Finder) Loaded(v Version) {
	if found := f.awaitingLoad(v.Name); found.stamp != "" && found.version.Digest == v.Digest {
		if record := f.table.record(v.Name); !record.inUse() && !record.closedToResolvers() {
			f.follow(found.version, found.stamp, record.Serial)
		}
	}
}

// find asks the resolvers in order. One that fails does not hide the next, but
// then the answer is not sure: it might have known the name too.
func (f *Finder) find(ctx context.Context, name string) (location Location, sure bool, err error) {
	var failure error
	for _, resolver := range f.resolvers {
		findCtx, cancel := context.WithTimeout(ctx, findTimeout)
		location, err := resolver.Find(findCtx, name)
		cancel()
		if err == nil {
			return location, failure == nil, nil
		}
		if errors.Is(err, ErrUnknown) || ctx.Err() != nil {
			continue
		}
		f.log.Warn("an adapter resolver failed", zap.Stringer("resolver", resolver), zap.String("adapter", name), zap.Error(err))
		if failure == nil {
			failure = apierror.New(apierror.UpstreamFailed, "resolver_failed", "cannot tell whether %q is an adapter, because the resolver %s failed: %v", name, resolver, err)
		}
	}
	if failure != nil {
		return Location{}, false, failure
	}
	return Location{}, true, ErrUnknown
}

// follow makes a resolver's version current, unless the record has moved on from serial meanwhile.
func (f *Finder) follow(v Version, stamp string, serial uint64) {
	followed := f.table.editInMemory(v.Name, serial, func(r *Record) {
		*r = r.with(v)
		r.Stamp = stamp
	})
	if followed {
		f.log.Info("resolved an adapter", zap.String("adapter", v.Name), zap.String("uri", v.URI), zap.String("digest", v.Digest))
	}
}
