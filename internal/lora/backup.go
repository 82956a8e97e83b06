package lora

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"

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
	if _, live := backup.current(); live {
		if err := c.checkRoom(backup.Name); err != nil {
			return false, err
		}
	}
	err = c.update(ctx, backup.Name, func(newest Record) (Record, error) {
		next := backup.withHistoryOf(newest)
		next.Serial = newest.Serial
		changed = !reflect.DeepEqual(next, newest)
		if changed {
			next.Serial = serialAfter(newest)
		}
		return next, nil
	})
	return changed, err
}

// withHistoryOf adds the versions that only later has, right behind the current one.
func (r Record) withHistoryOf(later Record) Record {
	if len(r.Versions) == 0 {
		return r
	}
	since := slices.DeleteFunc(slices.Clone(later.Versions), func(v Version) bool {
		return slices.ContainsFunc(r.Versions, func(known Version) bool { return known.Digest == v.Digest })
	})
	r.Versions = slices.Concat(r.Versions[:1], since, r.Versions[1:])
	r.Versions = r.Versions[:min(len(r.Versions), maxHistory)]
	return r
}
