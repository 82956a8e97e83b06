package lora

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Backups copies whole records out of a Table, and puts them back.
type Backups struct{ table *Table }

// NewBackups returns the backups of table.
func NewBackups(table *Table) *Backups { return &Backups{table} }

// Take returns every record, with its history and those of removed names, sorted by name.
func (b *Backups) Take(ctx context.Context) ([]Record, error) {
	if err := b.table.awaitSync(ctx); err != nil {
		return nil, err
	}
	return collect(b.table, b.table.size(), func(r Record) (Record, bool) { return r, true }, func(r Record) string { return r.Name }), nil
}

// Restore puts a name back as a backup has it, and reports whether that changed anything.
// Versions that were registered since stay in its history.
func (b *Backups) Restore(ctx context.Context, backup Record) (changed bool, err error) {
	if err := backup.Check(); err != nil {
		return false, apierror.Invalid("records", "the record of %.200q cannot be restored: %v", backup.Name, err)
	}
	if backup.inUse() {
		if err := b.table.checkRoom(backup.Name); err != nil {
			return false, err
		}
	}
	err = b.table.update(ctx, backup.Name, func(newest Record) (Record, error) {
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
