package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	storedFormat   = 1
	maxStoredBytes = 512 << 10 // half of what NATS allows a message by default
	storeInterval  = time.Second
	storeTimeout   = 10 * time.Second
	// For this long, an older revision is taken for the answer of a server that lags, and not of a new store.
	storeLag = 5 * time.Second
)

// ErrConflict says that another replica wrote first.
var ErrConflict = errors.New("another replica changed the workers at the same time")

var errNewerFormat = errors.New("a newer kvrouter wrote the list of added workers; upgrade this one")

// Store is one value that all replicas share.
type Store interface {
	// Get returns zero values if there is none.
	Get(ctx context.Context) (value []byte, revision uint64, err error)
	// Put replaces the revision that Get returned, or fails with ErrConflict.
	Put(ctx context.Context, value []byte, revision uint64) error
	// Changed signals a Put by any replica. It may miss one.
	Changed() <-chan struct{}
}

// storedList is both the store's value and the copy on disk.
type storedList struct {
	Format  int      `json:"format"`
	Workers []string `json:"workers"` // specs, as they were given
}

func encodeStored(texts []string) []byte {
	data, _ := json.Marshal(storedList{storedFormat, append([]string{}, texts...)}) // strings cannot fail
	return data
}

func decodeStored(data []byte) ([]string, error) {
	var stored storedList
	err := json.Unmarshal(data, &stored) // fills Format even if other fields have changed type
	switch {
	case stored.Format > storedFormat:
		return nil, errNewerFormat
	case err != nil:
		return nil, err
	case stored.Format != storedFormat || stored.Workers == nil:
		return nil, errors.New("it is not a list of workers")
	}
	return stored.Workers, nil
}

// parseStored passes over a spec with a key that only a later release knows, whose replicas run that worker's agent.
func parseStored(texts []string) (list []endpoint) {
	for _, text := range texts {
		if spec, err := worker.ParseSpec(text); err == nil {
			list = append(list, endpoint{spec: spec})
		}
	}
	return list
}

// addedWorkers is the workers that were added through the API. The store decides which they are. A replica goes
// by what it last knew while the store is away, and writes that back if the store has lost it.
type addedWorkers struct {
	store  Store
	copy   string
	report report
	log    *zap.Logger

	turn     chan struct{} // held from a read of the store to the write that follows; it guards the rest
	known    []string
	revision uint64 // of known, or lower
	revised  time.Time
	unsaved  bool // the copy is behind
}

func newAddedWorkers(config Config, report report) *addedWorkers {
	a := &addedWorkers{store: config.Store, copy: config.Copy, report: report, log: config.Log, turn: make(chan struct{}, 1)}
	if a.copy == "" {
		return a
	}
	data, err := os.ReadFile(a.copy)
	if err == nil {
		a.known, err = decodeStored(data)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		a.log.Warn("the copy of the added workers cannot be read, so only NATS can tell of them", zap.String("file", a.copy), zap.Error(err))
	}
	return a
}

func (a *addedWorkers) follow(ctx context.Context) {
	for ticks := time.Tick(storeInterval); ctx.Err() == nil; {
		_ = a.change(ctx, func(texts []string) ([]string, error) { return texts, nil }) // read reports a failure, and the next round tries again
		select {
		case <-ctx.Done():
		case <-ticks:
		case <-a.store.Changed():
		}
	}
}

// change stores what edit makes of the latest list. It has reported that list before edit runs, and the new one when it returns.
func (a *addedWorkers) change(ctx context.Context, edit func([]string) ([]string, error)) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-ctx.Done():
		return unavailable(ctx.Err())
	}
	for {
		revision, lost, err := a.read(ctx)
		if err != nil {
			return unavailable(err)
		}
		texts, err := edit(slices.Clone(a.known))
		if err != nil || !lost && slices.Equal(texts, a.known) {
			return err
		}
		value := encodeStored(texts)
		if len(value) > maxStoredBytes {
			return apierror.New(apierror.StorageFull, "too_many_workers", "the added workers' specs would pass %d KiB; use --discover", maxStoredBytes>>10)
		}
		err = a.store.Put(ctx, value, revision)
		if err == nil {
			a.adopt(texts, revision+1)
			return nil
		}
		if !errors.Is(err, ErrConflict) {
			return unavailable(err)
		}
	}
}

func unavailable(err error) error {
	return apierror.New(apierror.Unavailable, "store_unavailable", "the list of added workers, which is kept in NATS, cannot be had: %v", err)
}

// read brings known up to date. lost says that the store lacks a list that this replica has.
func (a *addedWorkers) read(ctx context.Context) (revision uint64, lost bool, err error) {
	value, revision, err := a.store.Get(ctx)
	texts, unreadable := decodeStored(value)
	if errors.Is(unreadable, errNewerFormat) {
		err = unreadable
	}
	if err != nil || unreadable != nil {
		if !errors.Is(err, context.Canceled) {
			a.report(parseStored(a.known), err)
		}
		return revision, len(a.known) > 0, err
	}
	if revision >= a.revision || time.Since(a.revised) > storeLag {
		a.adopt(texts, revision)
	}
	return revision, false, nil
}

func (a *addedWorkers) adopt(texts []string, revision uint64) {
	if revision != a.revision {
		a.revision, a.revised = revision, time.Now()
	}
	changed := !slices.Equal(texts, a.known)
	a.known = texts
	a.report(parseStored(texts), nil)
	if a.copy == "" || !changed && !a.unsaved {
		return
	}
	err := renameio.WriteFile(a.copy, encodeStored(texts), 0o600, renameio.WithTempDir(filepath.Dir(a.copy)))
	if err != nil && !a.unsaved {
		a.log.Warn("cannot write the copy of the added workers", zap.String("file", a.copy), zap.Error(err))
	}
	a.unsaved = err != nil
}
