package lora

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const maxMinWorkers = 1 << 14

// Canary is a version that gets a share of its name's conversations.
type Canary struct {
	Version Version   `json:"version"`
	Percent float64   `json:"percent"`
	Since   time.Time `json:"since"`
}

// CheckPercent refuses what cannot be a canary's share.
func CheckPercent(percent float64) error {
	if percent >= 0 && percent <= 100 {
		return nil
	}
	return apierror.Invalid("canary_percent", "canary_percent is %v, and must be from 0 to 100", percent)
}

// CheckMinWorkers refuses what cannot be the number of workers to keep an adapter on.
func CheckMinWorkers(count int) error {
	if count < 0 || count > maxMinWorkers {
		return apierror.Invalid("min_workers", "min_workers is %d, and must be from 0 to %d", count, maxMinWorkers)
	}
	return nil
}

// CheckCanary refuses a version that cannot be its name's canary now, so that no worker loads it in vain.
func (c *Catalog) CheckCanary(v Version) error { return c.record(v.Name).admitCanary(v) }

func (r Record) admitCanary(v Version) error {
	switch current, ok := r.current(); {
	case !ok:
		return apierror.Invalid("canary_percent", "%q has no current version for a canary to run beside; add it without one first", v.Name)
	case current.Digest == v.Digest:
		return apierror.Invalid("canary_percent", "these files are already the current version of %q", v.Name)
	}
	return nil
}

// StartCanary gives v a share of its name, in place of any other canary. The name then follows no resolver.
func (c *Catalog) StartCanary(ctx context.Context, v Version, percent float64) error {
	if err := CheckPercent(percent); err != nil {
		return err
	}
	return c.edit(ctx, v.Name, func(r *Record) error {
		canary := Canary{Version: v, Percent: percent, Since: time.Now().UTC()}
		if r.Canary != nil && r.Canary.Version.Digest == v.Digest {
			canary.Since = r.Canary.Since
		}
		r.Canary, r.Stamp = &canary, ""
		return r.admitCanary(v)
	})
}

// CanaryOf returns a name's canary, or says why there is none. It asks the Store, since another replica may just have started it.
func (c *Catalog) CanaryOf(ctx context.Context, name string) (canary Canary, err error) {
	err = c.editCanary(ctx, name, func(r *Record) error {
		canary = *r.Canary
		return nil
	})
	return canary, err
}

// SetCanaryPercent changes the share of a name's canary.
func (c *Catalog) SetCanaryPercent(ctx context.Context, name string, percent float64) error {
	if err := CheckPercent(percent); err != nil {
		return err
	}
	return c.editCanary(ctx, name, func(r *Record) error {
		r.Canary = &Canary{Version: r.Canary.Version, Percent: percent, Since: r.Canary.Since}
		return nil
	})
}

// Promote makes v current, if it is still its name's canary.
func (c *Catalog) Promote(ctx context.Context, v Version) error {
	return c.editCanary(ctx, v.Name, func(r *Record) error {
		if r.Canary.Version.Digest != v.Digest {
			return apierror.New(apierror.Conflict, "canary_changed", "the canary of %q was replaced meanwhile", v.Name)
		}
		*r = r.with(v)
		return nil
	})
}

// Abort ends a name's canary. It leaves no trace in the history, so that no rollback lands on it.
func (c *Catalog) Abort(ctx context.Context, name string) error {
	return c.editCanary(ctx, name, func(r *Record) error {
		r.Canary = nil
		return nil
	})
}

func (c *Catalog) editCanary(ctx context.Context, name string, change func(*Record) error) error {
	return c.edit(ctx, name, func(r *Record) error {
		if _, ok := r.current(); !ok {
			return notRegistered(name)
		}
		if r.Canary == nil {
			return apierror.New(apierror.NotFound, "canary_not_found", "adapter %q has no canary", name)
		}
		return change(r)
	})
}

// Keep sets how many workers are to have an adapter loaded even while it is idle.
func (c *Catalog) Keep(ctx context.Context, name string, workers int) error {
	if err := CheckMinWorkers(workers); err != nil {
		return err
	}
	return c.edit(ctx, name, func(r *Record) error {
		if _, ok := r.current(); !ok {
			return notRegistered(name)
		}
		r.MinWorkers = workers
		return nil
	})
}

// Kept returns the adapters that are to be kept loaded, in no order.
func (c *Catalog) Kept() []Adapter {
	c.mu.RLock()
	defer c.mu.RUnlock()
	var kept []Adapter
	for name := range c.kept {
		adapter, _ := c.adapterLocked(name)
		kept = append(kept, adapter)
	}
	return kept
}
