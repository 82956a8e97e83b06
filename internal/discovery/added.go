package discovery

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const (
	storedFormat   = 1
	maxStoredBytes = 512 << 10 // half of what NATS allows a message by default
	storeInterval  = time.Second
	storeTimeout   = 10 * time.Second
	conflictPause  = 5 * time.Millisecond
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

// Copy keeps the store's value on this replica's disk.
type Copy interface {
	// Load fails with fs.ErrNotExist if there is none.
	Load() ([]byte, error)
	Save(value []byte) error
}

// storedList is the store's value.
type storedList struct {
	Format int `json:"format"`
	// Serial orders the lists, also across a store that has lost its latest writes. Older writers leave it out.
	Serial  uint64   `json:"serial,string,omitempty"`
	Workers []string `json:"workers"` // specs, as they were given
}

// with returns the list that follows l.
func (l storedList) with(texts []string) storedList {
	return storedList{storedFormat, max(l.Serial+1, uint64(time.Now().UnixNano())), append([]string{}, texts...)}
}

func (l storedList) isOlderThan(other storedList) bool {
	return l.Serial != 0 && l.Serial < other.Serial
}

func (l storedList) encode() []byte {
	data, _ := json.Marshal(l) // strings and numbers cannot fail
	return data
}

func decodeStored(data []byte) (stored storedList, _ error) {
	err := json.Unmarshal(data, &stored) // fills Format even if other fields have changed type
	switch {
	case stored.Format > storedFormat:
		return storedList{}, errNewerFormat
	case err != nil:
		return storedList{}, err
	case stored.Format != storedFormat || stored.Workers == nil:
		return storedList{}, errors.New("it is not a list of workers")
	}
	return stored, nil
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
	copy   Copy // may be nil
	report report
	log    *zap.Logger
	loss   atomic.Pointer[error] // why the copy cannot be read, while the store has no list either

	turn       chan struct{} // held from a read of the store to the write that follows; it guards the rest
	known      storedList    // zero until there is one
	unreadable error         // the copy's, until then
	saved      bool          // this run has written known to the copy
	failing    bool          // the last write of the copy failed
}

func newAddedWorkers(config Config, report report) *addedWorkers {
	a := &addedWorkers{store: config.Store, copy: config.Copy, report: report, log: config.Log, turn: make(chan struct{}, 1)}
	if a.copy == nil {
		return a
	}
	data, err := a.copy.Load()
	if err == nil {
		a.known, err = decodeStored(data)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		a.unreadable = err
		a.log.Warn("the copy of the added workers cannot be read, so only NATS can tell of them", zap.Error(err))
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
		texts, err := edit(slices.Clone(a.known.Workers))
		next := a.known
		switch {
		case err != nil:
			return err
		case !slices.Equal(texts, next.Workers):
			next = next.with(texts)
		case !lost:
			return nil
		}
		value := next.encode()
		if len(value) > maxStoredBytes {
			return apierror.New(apierror.StorageFull, "too_many_workers", "the added workers' specs would pass %d KiB; use --discover", maxStoredBytes>>10)
		}
		switch err := a.store.Put(ctx, value, revision); {
		case errors.Is(err, ErrConflict): // also when the read came from a server that lags
			time.Sleep(conflictPause)
			continue
		case err != nil:
			return unavailable(err)
		case lost:
			a.log.Warn("NATS had lost the list of added workers, and has it back from this replica", zap.Int("workers", len(texts)))
		}
		a.adopt(next)
		return nil
	}
}

func unavailable(err error) error {
	return apierror.New(apierror.Unavailable, "store_unavailable", "the list of added workers, which is kept in NATS, cannot be had: %v", err)
}

// read brings known up to date, and reports it. lost says that the store has no list or an older one, and this replica has one.
func (a *addedWorkers) read(ctx context.Context) (revision uint64, lost bool, err error) {
	value, revision, err := a.store.Get(ctx)
	stored, unreadable := decodeStored(value)
	if errors.Is(unreadable, errNewerFormat) {
		err = unreadable
	}
	if err == nil && unreadable == nil && !stored.isOlderThan(a.known) {
		a.adopt(stored)
		return revision, false, nil
	}
	if cause := a.unreadable; err == nil && cause != nil && a.loss.CompareAndSwap(nil, &cause) {
		a.log.Error("the list of added workers is lost, since NATS has none and the copy cannot be read; add them again", zap.Error(cause))
	}
	if !errors.Is(err, context.Canceled) {
		a.report(parseStored(a.known.Workers), err)
	}
	return revision, a.known.Workers != nil, err
}

func (a *addedWorkers) adopt(list storedList) {
	a.saved = a.saved && list.Serial == a.known.Serial && slices.Equal(list.Workers, a.known.Workers)
	a.known, a.unreadable = list, nil
	a.loss.Store(nil)
	a.report(parseStored(list.Workers), nil)
	if a.copy == nil || a.saved {
		return
	}
	err := a.copy.Save(list.encode())
	if err != nil && !a.failing {
		a.log.Warn("cannot write the copy of the added workers", zap.Error(err))
	}
	a.saved, a.failing = err == nil, err != nil
}
