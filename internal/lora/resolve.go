package lora

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// Any client can name any model, so look-ups are limited: a flood of made-up names
// must not become a flood of calls to S3.
const (
	lookupsPerSecond = 50
	lookupBurst      = 200
	maxLookups       = 1024 // running or remembered
	rememberFor      = 3 * time.Second
	findTimeout      = 5 * time.Second
)

// lookups runs one look-up per name at a time, and remembers those that failed.
type lookups struct {
	ctx     context.Context // outlives each caller, so that one that gives up harms no other
	cancel  context.CancelFunc
	running sync.WaitGroup
	limiter *rate.Limiter

	mu     sync.Mutex
	byName map[string]*lookup
}

type lookup struct {
	done    chan struct{}
	version Version
	err     error
	expires time.Time // zero while it runs
}

func (l *lookup) expired() bool { return !l.expires.IsZero() && time.Now().After(l.expires) }

func newLookups() *lookups {
	ctx, cancel := context.WithCancel(context.Background())
	return &lookups{ctx: ctx, cancel: cancel, limiter: rate.NewLimiter(lookupsPerSecond, lookupBurst), byName: map[string]*lookup{}}
}

func (l *lookups) close() {
	l.mu.Lock()
	l.cancel()
	l.mu.Unlock()
	l.running.Wait()
}

// join returns the name's look-up, and starts one if there is none.
func (l *lookups) join(name string, find func(context.Context, string) (Version, error)) (*lookup, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known := l.byName[name]; known != nil && !known.expired() {
		return known, nil
	}
	if len(l.byName) >= maxLookups {
		maps.DeleteFunc(l.byName, func(_ string, old *lookup) bool { return old.expired() })
	}
	if l.ctx.Err() != nil || len(l.byName) >= maxLookups || !l.limiter.Allow() {
		return nil, openai.Overloaded("too_many_lookups", "too many unknown model names are being looked up; try again shortly")
	}
	started := &lookup{done: make(chan struct{})}
	l.byName[name] = started
	l.running.Go(func() {
		defer close(started.done)
		started.version, started.err = find(l.ctx, name)
		l.mu.Lock()
		defer l.mu.Unlock()
		started.expires = time.Now().Add(rememberFor)
	})
	return started, nil
}

// Resolve returns a name's current version, and asks the resolvers if it has none.
// What they find is registered, so it needs no Commit. It fails with ErrUnknown if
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
	if len(c.config.Resolvers) == 0 || record.Deleted || CheckName(name) != nil {
		return Version{}, ErrUnknown
	}
	running, err := c.lookups.join(name, c.resolveNew)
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

func (c *Catalog) resolveNew(ctx context.Context, name string) (Version, error) {
	if err := c.checkRoom(name); err != nil {
		return Version{}, err
	}
	location, _, err := c.find(ctx, name)
	if err != nil {
		return Version{}, err
	}
	var stamp string
	v, err := c.inTurn(ctx, func(ctx context.Context) (Version, error) {
		found, err := c.config.Sources.list(ctx, location.URI)
		if err != nil {
			return Version{}, err
		}
		stamp = found.stamp()
		return c.config.Sources.read(ctx, name, location.BaseModel, found)
	})
	if err != nil {
		cause := openai.AsError(err)
		return Version{}, openai.Refuse(cause.Status, cause.Code, "adapter %q was found, but cannot be used: %s", name, cause.Message)
	}
	if current, ok := c.follow(v, stamp, 0).current(); ok {
		return current, nil
	}
	return Version{}, ErrUnknown
}

// find asks the resolvers in order. One that fails does not hide the next, but
// then the answer is not sure: it might have known the name too.
func (c *Catalog) find(ctx context.Context, name string) (location Location, sure bool, err error) {
	var failure error
	for _, resolver := range c.config.Resolvers {
		findCtx, cancel := context.WithTimeout(ctx, findTimeout)
		location, err := resolver.Find(findCtx, name)
		cancel()
		if err == nil {
			return location, failure == nil, nil
		}
		if errors.Is(err, ErrUnknown) || ctx.Err() != nil {
			continue
		}
		c.config.Log.Warn("an adapter resolver failed", zap.Stringer("resolver", resolver), zap.String("adapter", name), zap.Error(err))
		if failure == nil {
			failure = openai.Refuse(http.StatusBadGateway, "resolver_failed", "cannot tell whether %q is an adapter, because the resolver %s failed: %v", name, resolver, err)
		}
	}
	if failure != nil {
		return Location{}, false, failure
	}
	return Location{}, true, ErrUnknown
}

// follow makes a resolver's version current, unless the record has moved on from
// serial meanwhile. The Store is written later, so that serving never waits for it.
func (c *Catalog) follow(v Version, stamp string, serial uint64) Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	record := c.records[v.Name]
	if record.Serial == serial {
		record = record.with(v)
		record.Serial, record.Stamp = serial+1, stamp
		c.records[v.Name] = record
		c.unsaved[v.Name] = struct{}{}
		c.config.Log.Info("resolved an adapter", zap.String("adapter", v.Name), zap.String("uri", v.URI), zap.String("digest", v.Digest))
	}
	return record
}

// followResolvers keeps the names that resolvers found up to date with their files.
func (c *Catalog) followResolvers(ctx context.Context) {
	seen := map[string]string{} // the last stamp that needed no new version, so that it is not read again
	for sleep(ctx, c.config.Refresh) {
		for _, v := range c.List() {
			record := c.record(v.Name)
			if record.Stamp == "" {
				continue
			}
			if !sleep(ctx, time.Second/lookupsPerSecond) {
				return
			}
			if err := c.refresh(ctx, record, seen); err != nil && ctx.Err() == nil {
				c.config.Log.Warn("an adapter cannot be refreshed, and keeps its version", zap.String("adapter", v.Name), zap.Error(err))
			}
		}
	}
}

func (c *Catalog) refresh(ctx context.Context, record Record, seen map[string]string) error {
	location, sure, err := c.find(ctx, record.Name)
	if err != nil || !sure {
		return err
	}
	_, err = c.inTurn(ctx, func(ctx context.Context) (Version, error) {
		found, err := c.config.Sources.list(ctx, location.URI)
		stamp := found.stamp()
		if err != nil || stamp == record.Stamp || stamp == seen[record.Name] {
			return Version{}, err
		}
		v, err := c.config.Sources.read(ctx, record.Name, location.BaseModel, found)
		switch {
		case err == nil && !v.same(record.Versions[0]):
			delete(seen, record.Name)
			c.follow(v, stamp, record.Serial)
		case err == nil || openai.AsError(err).Status == http.StatusBadRequest:
			seen[record.Name] = stamp
		}
		return v, err
	})
	return err
}
