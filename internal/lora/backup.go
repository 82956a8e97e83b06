package lora

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Backup returns every record, with its history and those of removed names, sorted by name.
func (c *Catalog) Backup(ctx context.Context) ([]Record, error) {
	if err := c.awaitSync(ctx); err != nil {
		return nil, err
	}
	c.mu.RLock()
	records := slices.Collect(maps.Values(c.records))
	c.mu.RUnlock()
	slices.SortFunc(records, func(a, b Record) int { return strings.Compare(a.Name, b.Name) })
	return records, nil
}

// Restore puts a name back as a backup has it, and reports whether that changed anything.
// Versions that were registered since stay in its history.
func (c *Catalog) Restore(ctx context.Context, backup Record) (changed bool, err error) {
	if err := backup.Check(); err != nil {
		return false, apierror.Invalid("records", "the record of %.200q cannot be restored: %v", backup.Name, err)
	}
	if backup.inUse() {
		if err := c.checkRoom(backup.Name); err != nil {
			return false, err
		}
	}
	err = c.update(ctx, backup.Name, func(newest Record) (Record, error) {
		next := backup.withHistoryOf(newest).datedAfter(newest)
		next.Serial = newest.Serial
		changed = !reflect.DeepEqual(next, newest)
		if changed {
			next.Serial = serialAfter(newest)
		}
		return next, nil
	})
	return changed, err
}

// datedAfter has a canary or an alias that differs from later's begin now, since the figures of sides never go back in time.
func (r Record) datedAfter(later Record) Record {
	if r.Canary != nil {
		canary := *r.Canary
		canary.Since = time.Now().UTC()
		if later.Canary != nil && later.Canary.Version.Digest == canary.Version.Digest {
			canary.Since = later.Canary.Since
		}
		r.Canary = &canary
	}
	if alias, ok := r.alias(); ok {
		alias.Since = time.Now().UTC()
		if old, _ := later.alias(); slices.Equal(old.Targets, alias.Targets) {
			alias.Since = old.Since
		}
		r.Alias = &alias
	}
	return r
}

// withHistoryOf adds the versions that only later has, right behind the current one.
func (r Record) withHistoryOf(later Record) Record {
	if len(r.Versions) == 0 { // an alias, whose name an adapter may have had since
		if len(later.Versions) > 0 {
			r.Versions, r.Deleted = later.Versions, true
		}
		return r
	}
	since := slices.DeleteFunc(slices.Clone(later.Versions), func(v Version) bool {
		return slices.ContainsFunc(r.Versions, func(known Version) bool { return known.Digest == v.Digest })
	})
	r.Versions = slices.Concat(r.Versions[:1], since, r.Versions[1:])
	r.Versions = r.Versions[:min(len(r.Versions), maxHistory)]
	return r
}
