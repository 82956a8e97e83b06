package lora

import (
	"context"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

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

// Canaries starts, steers and ends the canaries in a Table.
type Canaries struct{ table *Table }

// NewCanaries returns the canaries in table.
func NewCanaries(table *Table) *Canaries { return &Canaries{table} }

// Check refuses a version that cannot be its name's canary now, so that no worker loads it in vain.
func (c *Canaries) Check(v Version) error { return c.table.record(v.Name).admitCanary(v) }

func (r Record) admitCanary(v Version) error {
	switch current, ok := r.current(); {
	case !ok:
		return apierror.Invalid("canary_percent", "%q has no current version for a canary to run beside; add it without one first", v.Name)
	case current.Digest == v.Digest:
		return apierror.Invalid("canary_percent", "these files are already the current version of %q", v.Name)
	}
	return nil
}

// Start gives v a share of its name, in place of any other canary. The name then follows no resolver.
func (c *Canaries) Start(ctx context.Context, v Version, percent float64) error {
	if err := CheckPercent(percent); err != nil {
		return err
	}
	return c.table.edit(ctx, v.Name, func(r *Record) error {
		canary := Canary{Version: v, Percent: percent, Since: time.Now().UTC()}
		if r.Canary != nil && r.Canary.Version.Digest == v.Digest {
			canary.Since = r.Canary.Since
		}
		r.Canary, r.Stamp = &canary, ""
		return r.admitCanary(v)
	})
}

// Get returns a name's canary, or says why there is none. It asks the Store, since another replica may just have started it.
func (c *Canaries) Get(ctx context.Context, name string) (canary Canary, err error) {
	err = c.editCanary(ctx, name, func(r *Record) error {
		canary = *r.Canary
		return nil
	})
	return canary, err
}

// SetPercent changes the share of a name's canary.
func (c *Canaries) SetPercent(ctx context.Context, name string, percent float64) error {
	if err := CheckPercent(percent); err != nil {
		return err
	}
	return c.editCanary(ctx, name, func(r *Record) error {
		r.Canary = &Canary{Version: r.Canary.Version, Percent: percent, Since: r.Canary.Since}
		return nil
	})
}

// Promote makes v current, if it is still its name's canary.
func (c *Canaries) Promote(ctx context.Context, v Version) error {
	return c.editCanary(ctx, v.Name, func(r *Record) error {
		if r.Canary.Version.Digest != v.Digest {
			return apierror.New(apierror.Conflict, "canary_changed", "the canary of %q was replaced meanwhile", v.Name)
		}
		*r = r.with(v)
		return nil
	})
}

// Abort ends a name's canary. It leaves no trace in the history, so that no rollback lands on it.
func (c *Canaries) Abort(ctx context.Context, name string) error {
	return c.editCanary(ctx, name, func(r *Record) error {
		r.Canary = nil
		return nil
	})
}

func (c *Canaries) editCanary(ctx context.Context, name string, change func(*Record) error) error {
	return c.table.edit(ctx, name, func(r *Record) error {
		if _, ok := r.current(); !ok {
			return notRegistered(name)
		}
		if r.Canary == nil {
			return apierror.New(apierror.NotFound, "canary_not_found", "adapter %q has no canary", name)
		}
		return change(r)
	})
}
