package lora

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// A remote source that can bring no new version is listed only in one of this many refreshes, since each listing is billed or limited.
const remoteCheckEvery = 10

// ProblemKind is a way in which an adapter's source no longer matches its current version.
type ProblemKind string

// The kinds of problem. They are label values of a metric.
const (
	SourceMissing ProblemKind = "source_missing"
	UpdateRefused ProblemKind = "update_refused"
)

// Fix says what an operator can do about it.
func (k ProblemKind) Fix() string {
	if k == SourceMissing {
		return "put the files back, or remove all such adapters with kvrouter lora prune; until then, only workers with a copy can serve it"
	}
	return "upload files that the engines accept; until then, the current version keeps serving"
}

// Problem is what this replica last found wrong with an adapter's source. The zero value is none.
type Problem struct {
	Kind  ProblemKind
	Cause string
}

// finding is a problem of one record. It no longer counts once the name has another current version.
type finding struct {
	Problem
	of Version
}

// upload is what a resolver's location held when it was last read, so that the same files are not read again.
type upload struct {
	stamp   string
	version Version
	err     error
}

// Loader returns once a worker has loaded a version.
type Loader func(context.Context, Version) error

// WatchSources follows the files of the names that resolvers found, and notes the adapters whose files are gone, until ctx ends.
func (c *Catalog) WatchSources(ctx context.Context, load Loader) {
	uploads := map[string]upload{}
	for round := 0; c.config.Refresh > 0 && sleep(ctx, c.config.Refresh); round++ {
		for _, v := range c.List() {
			record := c.record(v.Name)
			_, registered := record.current()
			if !registered || !c.watch.follows(record) && !strings.HasPrefix(v.URI, "file:") && round%remoteCheckEvery != 0 {
				continue
			}
			if !sleep(ctx, time.Second/lookupsPerSecond) {
				return
			}
			problem, err := c.watch.refresh(ctx, record, uploads, load)
			switch {
			case ctx.Err() != nil:
			case err != nil:
				c.config.Log.Warn("an adapter's source cannot be checked", zap.String("adapter", v.Name), zap.Error(err))
			default:
				c.watch.report(record.Versions[0], problem)
			}
		}
	}
}

// sourceWatch compares adapters with their sources, and keeps what it finds wrong.
type sourceWatch struct {
	catalog *Catalog

	mu       sync.RWMutex // taken after the catalog's
	findings map[string]finding
}

func (w *sourceWatch) problemOf(current Version) Problem {
	w.mu.RLock()
	defer w.mu.RUnlock()
	if found := w.findings[current.Name]; found.of.same(current) {
		return found.Problem
	}
	return Problem{}
}

func (w *sourceWatch) follows(record Record) bool {
	return record.Stamp != "" && len(w.catalog.config.Resolvers) > 0
}

func (w *sourceWatch) report(v Version, problem Problem) {
	w.mu.Lock()
	known := w.findings[v.Name].Problem
	if problem.Kind == "" {
		delete(w.findings, v.Name)
	} else {
		w.findings[v.Name] = finding{problem, v}
	}
	w.mu.Unlock()
	if problem.Kind != "" && problem != known {
		w.catalog.config.Log.Warn("an adapter has a problem, and keeps its version",
			zap.String("adapter", v.Name), zap.String("problem", string(problem.Kind)), zap.String("cause", problem.Cause))
	}
}

// source lists where a record's files are now, and says so if they are gone. An error means that it could not tell.
func (w *sourceWatch) source(ctx context.Context, record Record) (location Location, found listing, gone Problem, err error) {
	location = Location{URI: record.Versions[0].URI}
	if w.follows(record) {
		var sure bool
		location, sure, err = w.catalog.finder.find(ctx, record.Name)
		switch {
		case errors.Is(err, ErrUnknown) && ctx.Err() == nil:
			return location, found, Problem{SourceMissing, "no resolver knows it any more; it came from " + record.Versions[0].URI}, nil
		case err != nil:
			return location, found, gone, err
		case !sure:
			return location, found, gone, errors.New("a resolver that may know it has failed")
		}
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	found, err = w.catalog.config.Sources.list(ctx, location.URI)
	hasWeights := slices.ContainsFunc(found.objects, func(o object) bool { return o.name == weightsFile || isPickle(o.name) })
	if err == nil && !hasWeights {
		gone = Problem{SourceMissing, "its weights are no longer at " + location.URI}
	}
	return location, found, gone, err
}

// refresh makes a resolver's new files current, once a worker has loaded them. Files that did not load
// are tried again each time, since the fault may have been the worker's.
func (w *sourceWatch) refresh(ctx context.Context, record Record, uploads map[string]upload, load Loader) (Problem, error) {
	location, found, gone, err := w.source(ctx, record)
	if err != nil || gone.Kind != "" {
		return gone, err
	}
	latest := uploads[record.Name]
	delete(uploads, record.Name)
	if !w.follows(record) || found.stamp() == record.Stamp {
		return Problem{}, nil
	}
	if latest.stamp != found.stamp() {
		latest = w.catalog.finder.readUpload(ctx, record.Name, location, found)
		if latest.err != nil && apierror.From(latest.err).Kind != apierror.BadInput {
			return Problem{}, latest.err
		}
	}
	uploads[record.Name] = latest
	err = latest.err
	if err == nil && !latest.version.same(record.Versions[0]) {
		if err = load(ctx, latest.version); err == nil {
			w.catalog.follow(latest.version, latest.stamp, record.Serial)
		}
	}
	if err != nil {
		return Problem{UpdateRefused, fmt.Sprintf("the new files at %s cannot be used: %v", found.uri, err)}, nil
	}
	return Problem{}, nil
}

// WithProblem returns the names of the adapters that were last seen with a kind of problem, sorted.
func (c *Catalog) WithProblem(kind ProblemKind) (names []string) {
	c.watch.mu.RLock()
	names = slices.Sorted(maps.Keys(c.watch.findings))
	c.watch.mu.RUnlock()
	return slices.DeleteFunc(names, func(name string) bool {
		adapter, ok := c.Adapter(name)
		return !ok || adapter.Problem.Kind != kind
	})
}

// RemoveIfMissing removes an adapter if its files are gone from its source at this moment, and reports whether it did.
// Unlike after Remove, a resolver that found it may find it again.
func (c *Catalog) RemoveIfMissing(ctx context.Context, name string) (removed bool, err error) {
	record := c.record(name)
	if _, ok := record.current(); !ok || record.Canary != nil { // a canary may be what is to replace it
		return false, nil
	}
	_, _, gone, err := c.watch.source(ctx, record)
	if err != nil {
		return false, unreadable(record.Versions[0].URI, err)
	}
	c.watch.report(record.Versions[0], gone)
	if gone.Kind == "" {
		return false, nil
	}
	err = c.edit(ctx, name, func(r *Record) error {
		removed = r.Serial == record.Serial
		if removed {
			*r = Record{Name: name, Deleted: true, Versions: r.Versions, Stamp: r.Stamp}
		}
		return nil
	})
	return removed && err == nil, err
}
