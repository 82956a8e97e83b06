package lora

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// A remote source that can bring no new version is listed only in one of this many refreshes, since each listing is billed or limited.
const remoteCheckEvery = 10

// Loader returns once a worker has loaded a version.
type Loader func(context.Context, Version) error

// SourceWatch compares adapters with their sources, and tells the Catalog what it finds wrong.
type SourceWatch struct {
	catalog *Catalog
	finder  *Finder
	every   time.Duration
	log     *zap.Logger
}

// NewSourceWatch returns a watch that checks at intervals. 0 means a minute, and a negative value never.
func NewSourceWatch(catalog *Catalog, finder *Finder, every time.Duration, log *zap.Logger) *SourceWatch {
	return &SourceWatch{catalog: catalog, finder: finder, every: cmp.Or(every, time.Minute), log: log}
}

// Run follows the files of the names that resolvers found, and notes the adapters whose files are gone, until ctx ends.
func (w *SourceWatch) Run(ctx context.Context, load Loader) {
	uploads := map[string]upload{}
	for round := 0; w.every > 0 && sleep(ctx, w.every); round++ {
		maps.DeleteFunc(uploads, func(name string, _ upload) bool { return !w.catalog.table.record(name).inUse() })
		for _, v := range w.catalog.List() {
			record := w.catalog.table.record(v.Name)
			_, registered := record.current()
			if !registered || !w.follows(record) && !strings.HasPrefix(v.URI, "file:") && round%remoteCheckEvery != 0 {
				continue
			}
			if !sleep(ctx, time.Second/lookupsPerSecond) {
				return
			}
			problem, err := w.refresh(ctx, record, uploads, load)
			switch {
			case ctx.Err() != nil:
			case err != nil:
				w.log.Warn("an adapter's source cannot be checked", zap.String("adapter", v.Name), zap.Error(err))
			default:
				w.report(record.Versions[0], problem)
			}
		}
	}
}

func (w *SourceWatch) follows(record Record) bool {
	return record.Stamp != "" && len(w.finder.resolvers) > 0
}

func (w *SourceWatch) report(v Version, problem Problem) {
	if before := w.catalog.problems.set(v, problem); problem.Kind != "" && problem != before {
		w.log.Warn("an adapter has a problem, and keeps its version",
			zap.String("adapter", v.Name), zap.String("problem", string(problem.Kind)), zap.String("cause", problem.Cause))
	}
}

// source lists where a record's files are now, and says so if they are gone. An error means that it could not tell.
func (w *SourceWatch) source(ctx context.Context, record Record) (location Location, found listing, gone Problem, err error) {
	location = Location{URI: record.Versions[0].URI}
	if w.follows(record) {
		var sure bool
		location, sure, err = w.finder.find(ctx, record.Name)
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
	found, err = w.finder.sources.list(ctx, location.URI)
	hasWeights := slices.ContainsFunc(found.objects, func(o object) bool { return o.name == weightsFile || isPickle(o.name) })
	if err == nil && !hasWeights {
		gone = Problem{SourceMissing, "its weights are no longer at " + location.URI}
	}
	return location, found, gone, err
}

// refresh makes a resolver's new files current, once a worker has loaded them. Files that did not load
// are tried again each time, since the fault may have been the worker's.
func (w *SourceWatch) refresh(ctx context.Context, record Record, uploads map[string]upload, load Loader) (Problem, error) {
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
		latest = w.finder.readUpload(ctx, record.Name, location, found)
		if latest.err != nil && apierror.From(latest.err).Kind != apierror.BadInput {
			return Problem{}, latest.err
		}
	}
	uploads[record.Name] = latest
	err = latest.err
	if err == nil && !latest.version.same(record.Versions[0]) {
		if err = load(ctx, latest.version); err == nil {
			w.finder.follow(latest.version, latest.stamp, record.Serial)
		}
	}
	if err != nil {
		return Problem{UpdateRefused, fmt.Sprintf("the new files at %s cannot be used: %v", found.uri, err)}, nil
	}
	return Problem{}, nil
}

// RemoveIfMissing removes an adapter if its files are gone from its source at this moment, and reports whether it did.
// Unlike after Remove, a resolver that found it may find it again.
func (w *SourceWatch) RemoveIfMissing(ctx context.Context, name string) (removed bool, err error) {
	record := w.catalog.table.record(name)
	if _, ok := record.current(); !ok || record.Canary != nil { // a canary may be what is to replace it
		return false, nil
	}
	_, _, gone, err := w.source(ctx, record)
	if err != nil {
		return false, unreadable(record.Versions[0].URI, err)
	}
	w.report(record.Versions[0], gone)
	if gone.Kind == "" {
		return false, nil
	}
	err = w.catalog.table.edit(ctx, name, func(r *Record) error {
		removed = r.Serial == record.Serial
		if removed {
			*r = Record{Name: name, Deleted: true, Versions: r.Versions, Stamp: r.Stamp}
		}
		return nil
	})
	return removed && err == nil, err
}
