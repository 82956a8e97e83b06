package lora

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// CatalogConfig configures a Catalog. Store and Sources are required.
type CatalogConfig struct {
	Store     Store
	Sources   *Sources
	Resolvers []Resolver // tried in order
	// Refresh is how often sources are checked for new and missing files. 0 means a minute, and a negative value never.
	Refresh time.Duration
	// RemovedKept is how many of the latest removed names are sure to keep their record. 0 means as many as can be in use.
	RemovedKept int
	Log         *zap.Logger
}

const (
	maxNames    = 100_000 // not counting removed ones
	maxReads    = 8       // adapters read at once
	readTimeout = 10 * time.Minute
)

// Catalog maps public names to versions. It answers from memory, so it keeps
// working while its Store is down, and it writes back what the Store has lost.
// It is safe for concurrent use.
type Catalog struct {
	config CatalogConfig
	synced chan struct{} // closed once the Store has been read
	reads  chan struct{}
	finder finder
	watch  sourceWatch

	mu      sync.RWMutex
	records map[string]Record
	live    int                 // records that are in use
	kept    map[string]struct{} // names with MinWorkers
	unsaved map[string]struct{} // names whose record the Store may lack
}

// NewCatalog returns an empty catalog. Run fills it.
func NewCatalog(config CatalogConfig) *Catalog {
	config.Log = cmp.Or(config.Log, zap.NewNop())
	config.Refresh = cmp.Or(config.Refresh, time.Minute)
	config.RemovedKept = cmp.Or(config.RemovedKept, maxNames)
	c := &Catalog{
		config:  config,
		synced:  make(chan struct{}),
		reads:   make(chan struct{}, maxReads),
		records: map[string]Record{},
		unsaved: map[string]struct{}{},
		kept:    map[string]struct{}{},
	}
	c.finder = finder{catalog: c, lookups: newLookups(), unloaded: map[string]upload{}}
	c.watch = sourceWatch{catalog: c, findings: map[string]finding{}}
	return c
}

func (c *Catalog) record(name string) Record {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.records[name]
}

func (c *Catalog) setLocked(record Record) {
	if c.records[record.Name].inUse() {
		c.live--
	}
	if record.inUse() {
		c.live++
	}
	c.finder.forget(record.Name)
	delete(c.kept, record.Name)
	if _, ok := record.current(); ok && record.MinWorkers > 0 {
		c.kept[record.Name] = struct{}{}
	}
	c.records[record.Name] = record
}

// Lookup returns a name's current version, from memory.
func (c *Catalog) Lookup(name string) (Version, bool) { return c.record(name).current() }

// Adapter is a name's current version, with what else is known of the name.
type Adapter struct {
	Version
	Canary     *Canary // nil for none
	MinWorkers int
	Problem    Problem
}

// Adapter is Lookup with the rest of what is known.
func (c *Catalog) Adapter(name string) (Adapter, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.adapterLocked(name)
}

func (c *Catalog) adapterLocked(name string) (Adapter, bool) {
	record := c.records[name]
	current, ok := record.current()
	return Adapter{Version: current, Canary: record.Canary, MinWorkers: record.MinWorkers, Problem: c.watch.problemOf(current)}, ok
}

// Adapters returns every adapter, sorted by name.
func (c *Catalog) Adapters() (adapters []Adapter) {
	for _, v := range c.List() {
		if adapter, ok := c.Adapter(v.Name); ok {
			adapters = append(adapters, adapter)
		}
	}
	return adapters
}

// Deleted reports whether a name was removed, and not registered since.
func (c *Catalog) Deleted(name string) bool { return c.record(name).Deleted }

// List returns every current version, sorted by name.
func (c *Catalog) List() []Version {
	c.mu.RLock()
	versions := make([]Version, 0, len(c.records))
	for _, record := range c.records {
		if v, ok := record.current(); ok {
			versions = append(versions, v)
		}
	}
	c.mu.RUnlock()
	slices.SortFunc(versions, func(a, b Version) int { return strings.Compare(a.Name, b.Name) })
	return versions
}

// History returns a name's last versions, newest first, also after its removal.
func (c *Catalog) History(ctx context.Context, name string) ([]Version, error) {
	if err := c.awaitSync(ctx); err != nil {
		return nil, err
	}
	if versions := c.record(name).Versions; len(versions) > 0 {
		return slices.Clone(versions), nil
	}
	return nil, notRegistered(name)
}

func notRegistered(name string) error {
	return apierror.New(apierror.NotFound, "adapter_not_found", "no adapter is registered as %.200q", name)
}

// Inspect checks and digests the adapter at uri, and writes nothing. An empty
// baseModel is filled in from adapter_config.json, which may also name none.
func (c *Catalog) Inspect(ctx context.Context, name, uri, baseModel string) (Version, error) {
	return c.inTurn(ctx, func(ctx context.Context) (Version, error) {
		return c.config.Sources.Inspect(ctx, name, uri, baseModel)
	})
}

func (c *Catalog) inTurn(ctx context.Context, read func(context.Context) (Version, error)) (Version, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	select {
	case c.reads <- struct{}{}:
		defer func() { <-c.reads }()
		return read(ctx)
	case <-ctx.Done():
		return Version{}, ctx.Err()
	}
}

// Commit makes v the current version of its name, which then follows no resolver.
// Committing the current version again changes nothing, and an older one rolls back.
func (c *Catalog) Commit(ctx context.Context, v Version) error {
	if err := v.Check(); err != nil {
		return err
	}
	if err := c.checkRoom(v.Name); err != nil {
		return err
	}
	return c.edit(ctx, v.Name, func(r *Record) error {
		if _, taken := r.alias(); taken {
			return apierror.Invalid("lora_name", "%q is the name of an alias; give the adapter another", v.Name)
		}
		if current, ok := r.current(); !ok || !current.same(v) || r.Stamp != "" {
			*r = r.with(v)
		}
		return nil
	})
}

func (c *Catalog) checkRoom(name string) error {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if !c.records[name].inUse() && c.live >= maxNames {
		return apierror.New(apierror.StorageFull, "registry_full", "the registry holds its limit of %d adapters; remove some", maxNames)
	}
	return nil
}

// Remove leaves a tombstone, which also keeps resolvers from finding the name again.
func (c *Catalog) Remove(ctx context.Context, name string) error {
	return c.edit(ctx, name, func(r *Record) error {
		if _, ok := r.current(); !ok {
			return notRegistered(name)
		}
		*r = Record{Name: name, Deleted: true, Versions: r.Versions}
		return nil
	})
}
