package lora

import (
	"context"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const (
	maxTargets = 16
	maxWeight  = 1e6
)

// Alias is a name whose conversations are shared among models by weight.
type Alias struct {
	Name    string    `json:"name"`
	Targets []Target  `json:"targets"` // none once it is removed
	Since   time.Time `json:"since"`   // its last change
}

// Target is a base model or an adapter, and its share of an alias.
type Target struct {
	Model  string  `json:"model"`
	Weight float64 `json:"weight"`
}

// Check refuses an alias that could serve no request.
func (a Alias) Check() error {
	if err := CheckName(a.Name); err != nil {
		return apierror.Invalid("name", "an alias is named like an adapter: %v", err)
	}
	if len(a.Targets) > maxTargets {
		return apierror.Invalid("targets", "an alias has at most %d targets", maxTargets)
	}
	total := 0.0
	for i, target := range a.Targets {
		switch inRange := target.Weight >= 0 && target.Weight <= maxWeight; {
		case target.Model == "" || !plainModel(target.Model):
			return apierror.Invalid("targets", "a target's model must be 1 to %d bytes of printable text", maxModelBytes)
		case slices.ContainsFunc(a.Targets[:i], func(other Target) bool { return other.Model == target.Model }):
			return apierror.Invalid("targets", "the target %q is given twice", target.Model)
		case !inRange:
			return apierror.Invalid("targets", "the weight of %q is %v, and must be from 0 to %.0f", target.Model, target.Weight, maxWeight)
		}
		total += target.Weight
	}
	if total == 0 {
		return apierror.Invalid("targets", "an alias needs a target with a weight above 0")
	}
	return nil
}

func (r Record) alias() (Alias, bool) {
	if r.Alias == nil || len(r.Alias.Targets) == 0 {
		return Alias{}, false
	}
	return *r.Alias, true
}

// Aliases reads and changes the aliases in a Table.
type Aliases struct{ table *Table }

// NewAliases returns the aliases in table.
func NewAliases(table *Table) *Aliases { return &Aliases{table} }

// Lookup returns the alias of that name, from memory.
func (a *Aliases) Lookup(name string) (Alias, bool) { return a.table.record(name).alias() }

// List returns every alias, sorted by name.
func (a *Aliases) List() []Alias {
	return collect(a.table, 0, Record.alias, func(alias Alias) string { return alias.Name })
}

// Set makes an alias, or replaces its targets.
func (a *Aliases) Set(ctx context.Context, alias Alias) error {
	if err := alias.Check(); err != nil {
		return err
	}
	if err := a.table.checkRoom(alias.Name); err != nil {
		return err
	}
	alias.Since = time.Now().UTC()
	return a.table.edit(ctx, alias.Name, func(r *Record) error {
		if _, taken := r.current(); taken {
			return apierror.Invalid("name", "%q is the name of an adapter; give the alias another", alias.Name)
		}
		if old, _ := r.alias(); !slices.Equal(old.Targets, alias.Targets) {
			r.Alias = &alias
		}
		return nil
	})
}

// Remove keeps the record, so that no replica writes the alias back.
func (a *Aliases) Remove(ctx context.Context, name string) error {
	return a.table.edit(ctx, name, func(r *Record) error {
		if _, ok := r.alias(); !ok {
			return apierror.New(apierror.NotFound, "alias_not_found", "no alias is set as %q", name)
		}
		r.Alias = &Alias{Name: name}
		return nil
	})
}
