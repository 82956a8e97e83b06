package lora

import (
	"context"
	"errors"
	"slices"
	"time"
)

const maxHistory = 20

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

	// The first release ignores these. It serves the current version alone, and knows no alias.
	Canary     *Canary `json:"canary,omitempty"`
	MinWorkers int     `json:"min_workers,omitempty"`
	Alias      *Alias  `json:"alias,omitempty"` // only while there is no current version
}

// Check refuses a record that a Table could not have written.
func (r Record) Check() error {
	if len(r.Versions) == 0 && r.Alias == nil {
		return errors.New("the record has no versions")
	}
	if err := CheckName(r.Name); err != nil {
		return err
	}
	if alias, ok := r.alias(); ok {
		if _, both := r.current(); both {
			return errors.New("the record holds both an adapter and an alias")
		}
		if alias.Name != r.Name {
			return errors.New("the record holds the alias of another name")
		}
		if err := alias.Check(); err != nil {
			return err
		}
	}
	versions := r.Versions
	if r.Canary != nil {
		if err := CheckPercent(r.Canary.Percent); err != nil {
			return err
		}
		versions = append(slices.Clip(versions), r.Canary.Version)
	}
	for _, v := range versions {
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

// inUse reports whether the name stands for an adapter or an alias.
func (r Record) inUse() bool {
	_, isAdapter := r.current()
	_, isAlias := r.alias()
	return isAdapter || isAlias
}

// closedToResolvers is true of a name that an operator removed, but not of one that went because its files had.
func (r Record) closedToResolvers() bool { return r.Deleted && r.Stamp == "" }

// with returns the record that has v as its current version. A change of version ends a canary.
func (r Record) with(v Version) Record {
	older := slices.DeleteFunc(slices.Clone(r.Versions), func(old Version) bool { return old.Digest == v.Digest })
	next := Record{Name: v.Name, Versions: append([]Version{v}, older[:min(len(older), maxHistory-1)]...), MinWorkers: r.MinWorkers}
	if current, _ := r.current(); current.Digest == v.Digest {
		next.Canary = r.Canary
	}
	return next
}

func serialAfter(record Record) uint64 { return max(record.Serial+1, uint64(time.Now().UnixNano())) }

// ErrConflict says that a record was written by someone else since it was read.
var ErrConflict = errors.New("the record changed meanwhile")

// Store keeps records where every router replica sees them.
type Store interface {
	// Get returns a record and its revision, or zero values if there is none.
	Get(ctx context.Context, name string) (Record, uint64, error)
	// Put replaces the revision that Get returned, or fails with ErrConflict.
	Put(ctx context.Context, record Record, revision uint64) error
	// Purge drops a name's record, unless it has a later revision than Get returned.
	Purge(ctx context.Context, name string, revision uint64) error
	// Watch calls loaded once with every record, then changed with each one
	// written. It returns when it may have missed something, or when ctx ends.
	Watch(ctx context.Context, loaded func([]Record), changed func(Record)) error
}
