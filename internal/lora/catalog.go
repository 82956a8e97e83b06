package lora

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const maxMinWorkers = 1 << 14

// Catalog reads and changes the adapters in a Table.
type Catalog struct {
	table    *Table
	problems problems

	mu   sync.Mutex
	kept map[string]struct{} // names with MinWorkers
}

// NewCatalog returns the adapters in table.
func NewCatalog(table *Table) *Catalog {
	c := &Catalog{table: table, problems: problems{byName: map[string]finding{}}, kept: map[string]struct{}{}}
	table.observe(c.noteKept)
	table.observe(c.problems.dropIfRemoved)
	return c
}

// Lookup returns a name's current version, from memory.
func (c *Catalog) Lookup(name string) (Version, bool) { return c.table.record(name).current() }

// Adapter is a name's current version, with what else is known of the name.
type Adapter struct {
	Version
	Canary     *Canary // nil for none
	MinWorkers int
	Problem    Problem
}

// Adapter is Lookup with the rest of what is known.
func (c *Catalog) Adapter(name string) (Adapter, bool) { return c.adapterIn(c.table.record(name)) }

func (c *Catalog) adapterIn(record Record) (Adapter, bool) {
	current, ok := record.current()
	return Adapter{Version: current, Canary: record.Canary, MinWorkers: record.MinWorkers, Problem: c.problems.of(current)}, ok
}

// Adapters returns every adapter, sorted by name.
func (c *Catalog) Adapters() []Adapter {
	return collect(c.table, c.table.size(), c.adapterIn, func(adapter Adapter) string { return adapter.Name })
}

// Deleted reports whether a name was removed, and not registered since.
func (c *Catalog) Deleted(name string) bool { return c.table.record(name).Deleted }

// List returns every current version, sorted by name.
func (c *Catalog) List() []Version {
	return collect(c.table, c.table.size(), Record.current, func(v Version) string { return v.Name })
}

// WithProblem returns the names of the adapters that were last seen with a kind of problem, sorted.
func (c *Catalog) WithProblem(kind ProblemKind) []string {
	return slices.DeleteFunc(c.problems.names(), func(name string) bool {
		adapter, ok := c.Adapter(name)
		return !ok || adapter.Problem.Kind != kind
	})
}

// History returns a name's last versions, newest first, also after its removal.
func (c *Catalog) History(ctx context.Context, name string) ([]Version, error) {
	if err := c.table.awaitSync(ctx); err != nil {
		return nil, err
	}
	if versions := c.table.record(name).Versions; len(versions) > 0 {
		return slices.Clone(versions), nil
	}
	return nil, notRegistered(name)
}

func notRegistered(name string) error {
	return apierror.New(apierror.NotFound, "adapter_not_found", "no adapter is registered as %.200q", name)
}

// Commit makes v the current version of its name, which then follows no resolver.
// Committing the current version again changes nothing, and an older one rolls back.
func (c *Catalog) Commit(ctx context.Context, v Version) error {
	if err := v.Check(); err != nil {
		return err
	}
	if err := c.table.checkRoom(v.Name); err != nil {
		return err
	}
	return c.table.edit(ctx, v.Name, func(r *Record) error {
		if _, taken := r.alias(); taken {
			return apierror.Invalid("lora_name", "%q is the name of an alias; give the adapter another", v.Name)
		}
		if current, ok := r.current(); !ok || !current.same(v) || r.Stamp != "" {
			*r = r.with(v)
		}
		return nil
	})
}

// Remove leaves a tombstone, which also keeps resolvers from finding the name again.
func (c *Catalog) Remove(ctx context.Context, name string) error {
	return c.table.edit(ctx, name, func(r *Record) error {
		if _, ok := r.current(); !ok {
			return notRegistered(name)
		}
		*r = Record{Name: name, Deleted: true, Versions: r.Versions}
		return nil
	})
}

// CheckMinWorkers refuses what cannot be the number of workers to keep an adapter on.
func CheckMinWorkers(count int) error {
	if count < 0 || count > maxMinWorkers {
		return apierror.Invalid("min_workers", "min_workers is %d, and must be from 0 to %d", count, maxMinWorkers)
	}
	return nil
}

// Keep sets how many workers are to have an adapter loaded even while it is idle.
func (c *Catalog) Keep(ctx context.Context, name string, workers int) error {
	if err := CheckMinWorkers(workers); err != nil {
		return err
	}
	return c.table.edit(ctx, name, func(r *Record) error {
		if _, ok := r.current(); !ok {
			return notRegistered(name)
		}
		r.MinWorkers = workers
		return nil
	})
}

// Kept returns the adapters that are to be kept loaded, in no order.
func (c *Catalog) Kept() (kept []Adapter) {
	c.mu.Lock()
	names := slices.Collect(maps.Keys(c.kept))
	c.mu.Unlock()
	for _, name := range names {
		if adapter, ok := c.Adapter(name); ok && adapter.MinWorkers > 0 { // it may just have changed
			kept = append(kept, adapter)
		}
	}
	return kept
}

func (c *Catalog) noteKept(record Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.kept, record.Name)
	if _, ok := record.current(); ok && record.MinWorkers > 0 {
		c.kept[record.Name] = struct{}{}
	}
}
