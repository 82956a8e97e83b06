package lora

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"
)

// purgeRemoved drops the oldest records of removed names, once there are a tenth too many.
// Every replica does so, and finds the same ones.
func (t *Table) purgeRemoved(ctx context.Context) {
	purged := 0
	for _, record := range t.surplus() {
		if t.purge(ctx, record) != nil {
			break // if there are still too many, the next round goes on
		}
		purged++
	}
	if purged > 0 {
		t.config.Log.Info("the oldest removed adapters and aliases are forgotten", zap.Int("names", purged))
	}
}

func (t *Table) surplus() (removed []Record) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	kept := t.config.RemovedKept
	if len(t.records)-t.live <= kept+kept/10 {
		return nil
	}
	for _, record := range t.records {
		if !record.inUse() {
			removed = append(removed, record)
		}
	}
	slices.SortFunc(removed, func(a, b Record) int { return cmp.Or(cmp.Compare(a.Serial, b.Serial), cmp.Compare(a.Name, b.Name)) })
	return removed[:len(removed)-kept]
}

// purge leaves a record that has changed meanwhile.
func (t *Table) purge(ctx context.Context, record Record) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	stored, revision, err := t.config.Store.Get(ctx, record.Name)
	if err != nil || stored.Serial > record.Serial {
		return err
	}
	if err := t.config.Store.Purge(ctx, record.Name, revision); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.records[record.Name].Serial == record.Serial {
		delete(t.records, record.Name)
		delete(t.unsaved, record.Name)
	}
	return nil
}
