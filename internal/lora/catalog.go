package lora

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// Record is all that is known of one name. Its JSON form is what a Store keeps.
type Record struct {
	Name string `json:"name"`
	// Serial orders the records of a name, also across a Store that lost its data.
	// A user's change takes it from the clock, and a resolver's only adds one, so
	// the user's wins.
	Serial   uint64    `json:"serial,string"`
	Deleted  bool      `json:"deleted,omitempty"`
	Versions []Version `json:"versions"` // newest first; the first is current unless Deleted
	// Stamp is set while the name follows a resolver, to the listing that it was read from.
	Stamp string `json:"stamp,omitempty"`
}

// Check refuses a record that a Catalog could not have written.
func (r Record) Check() error {
	if len(r.Versions) == 0 {
		return errors.New("the record has no versions")
	}
	for _, v := range r.Versions {
		if v.Name != r.Name {
			return errors.New("the record holds another adapter's version")
		}
		if err := v.Check(); err != nil {
			return err
		}
	}
	return nil
}

func (r Record) current() (Version, bool) {
	if r.Deleted || len(r.Versions) == 0 {
		return Version{}, false
	}
	return r.Versions[0], true
}

// with returns the record that has v as its current version.
func (r Record) with(v Version) Record {
	older := slices.DeleteFunc(slices.Clone(r.Versions), func(old Version) bool { return old.Digest == v.Digest })
	return Record{Name: v.Name, Versions: append([]Version{v}, older[:min(len(older), maxHistory-1)]...)}
}

// ErrConflict says that a record was written by someone else since it was read.
var ErrConflict = errors.New("the record changed meanwhile")

// Store keeps records where every router replica sees them.
type Store interface {
	// Get returns a record and its revision, or zero values if there is none.
	Get(ctx context.Context, name string) (Record, uint64, error)
	// Put replaces the revision that Get returned, or fails with ErrConflict.
	Put(ctx context.Context, record Record, revision uint64) error
	// Watch calls loaded once with every record, then changed with each one
	// written. It returns when it may have missed something, or when ctx ends.
	Watch(ctx context.Context, loaded func([]Record), changed func(Record)) error
}

// CatalogConfig configures a Catalog. Store and Sources are required.
type CatalogConfig struct {
	Store     Store
	Sources   *Sources
	Resolvers []Resolver // tried in order
	// Refresh is how often the names that resolvers found are checked for new
	// files. 0 means a minute, and a negative value never.
	Refresh time.Duration
	Log     *zap.Logger
}

const (
	maxHistory   = 20
	maxNames     = 100_000
	maxReads     = 8 // adapters read at once
	readTimeout  = 10 * time.Minute
	storeTimeout = 5 * time.Second
	retryEvery   = 500 * time.Millisecond
)

// Catalog maps public names to versions. It answers from memory, so it keeps
// working while its Store is down, and it writes back what the Store has lost.
type Catalog struct {
	config  CatalogConfig
	synced  chan struct{} // closed once the Store has been read
	reads   chan struct{}
	lookups *lookups

	mu      sync.RWMutex
	records map[string]Record
	unsaved map[string]struct{} // names whose record the Store may lack
}

// NewCatalog returns an empty catalog. Run fills it.
func NewCatalog(config CatalogConfig) *Catalog {
	config.Log = cmp.Or(config.Log, zap.NewNop())
	config.Refresh = cmp.Or(config.Refresh, time.Minute)
	return &Catalog{
		config:  config,
		synced:  make(chan struct{}),
		reads:   make(chan struct{}, maxReads),
		lookups: newLookups(),
		records: map[string]Record{},
		unsaved: map[string]struct{}{},
	}
}

// Run follows the Store and the resolvers until ctx ends.
func (c *Catalog) Run(ctx context.Context) {
	var loops sync.WaitGroup
	defer loops.Wait()
	defer c.lookups.close()
	loops.Go(func() {
		for sleep(ctx, retryEvery) {
			c.saveUnsaved(ctx)
		}
	})
	if len(c.config.Resolvers) > 0 && c.config.Refresh > 0 {
		loops.Go(func() { c.followResolvers(ctx) })
	}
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
	c.records[stored.Name] = stored
	delete(c.unsaved, stored.Name)
}

func (c *Catalog) saveUnsaved(ctx context.Context) {
	c.mu.RLock()
	names := make([]string, 0, len(c.unsaved))
	for name := range c.unsaved {
		names = append(names, name)
	}
	c.mu.RUnlock()
	for _, name := range names {
		if err := c.update(ctx, name, func(newest Record) (Record, error) { return newest, nil }); err != nil {
			return // the next round tries again
		}
	}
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
	refusal := openai.Refuse(http.StatusServiceUnavailable, "registry_unavailable", "the adapter registry is unavailable: %v", cause)
	refusal.RetryAfter = time.Second
	return refusal
}

func (c *Catalog) record(name string) Record {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.records[name]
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

// Lookup returns a name's current version, from memory.
func (c *Catalog) Lookup(name string) (Version, bool) { return c.record(name).current() }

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

func notRegistered(name string) error {
	return openai.Refuse(http.StatusNotFound, "adapter_not_found", "no adapter is registered as %.200q", name)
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
	return c.update(ctx, v.Name, func(newest Record) (Record, error) {
		if current, ok := newest.current(); ok && current.same(v) && newest.Stamp == "" {
			return newest, nil
		}
		next := newest.with(v)
		next.Serial = serialAfter(newest)
		return next, nil
	})
}

func (v Version) same(other Version) bool {
	return v.Digest == other.Digest && v.URI == other.URI && v.BaseModel == other.BaseModel
}

func (c *Catalog) checkRoom(name string) error {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if _, known := c.records[name]; !known && len(c.records) >= maxNames {
		return openai.Refuse(http.StatusInsufficientStorage, "registry_full", "the registry holds its limit of %d adapter names", maxNames)
	}
	return nil
}

// Remove leaves a tombstone, which also keeps resolvers from finding the name again.
func (c *Catalog) Remove(ctx context.Context, name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	return c.update(ctx, name, func(newest Record) (Record, error) {
		if _, ok := newest.current(); !ok {
			return Record{}, notRegistered(name)
		}
		return Record{Name: name, Serial: serialAfter(newest), Deleted: true, Versions: newest.Versions}, nil
	})
}

func serialAfter(record Record) uint64 { return max(record.Serial+1, uint64(time.Now().UnixNano())) }
