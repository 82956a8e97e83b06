package lora

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"
)

// purgeRemoved drops the oldest records of removed names, once there are a tenth too many.
// Every replica does so, and finds the same ones.
func (c *Catalog) purgeRemoved(ctx context.Context) {
	purged := 0
	for _, record := range c.surplus() {
		if c.purge(ctx, record) != nil {
			break // if there are still too many, the next round goes on
		}
		purged++
	}
	if purged > 0 {
		c.config.Log.Info("the oldest removed adapters and aliases are forgotten", zap.Int("names", purged))
	}
}

func (c *Catalog) surplus() (removed []Record) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	kept := c.config.RemovedKept
	if len(c.records)-c.live <= kept+kept/10 {
		return nil
	}
	for _, record := range c.records {
		if !record.inUse() {
			removed = append(removed, record)
		}
	}
	slices.SortFunc(removed, func(a, b Record) int { return cmp.Or(cmp.Compare(a.Serial, b.Serial), cmp.Compare(a.Name, b.Name)) })
	return removed[:len(removed)-kept]
}

// purge leaves a record that has changed meanwhile.
func (c *Catalog) purge(ctx context.Context, record Record) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	stored, revision, err := c.config.Store.Get(ctx, record.Name)
	if err != nil || stored.Serial > record.Serial {
		return err
	}
	if err := c.config.Store.Purge(ctx, record.Name, revision); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.records[record.Name].Serial == record.Serial {
		delete(c.records, record.Name)
		delete(c.unsaved, record.Name)
	}
	return nil
}
