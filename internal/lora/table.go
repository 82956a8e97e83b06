package lora

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

const maxNames = 100_000 // not counting removed ones

// TableConfig configures a Table. Store is required.
type TableConfig struct {
	Store Store
	// RemovedKept is how many of the latest removed names are sure to keep their record. 0 means as many as can be in use.
	RemovedKept int
	Log         *zap.Logger
}

// Table is this replica's copy of every record. It answers from memory, so it keeps
// working while its Store is down, and it writes back what the Store has lost.
type Table struct {
	config TableConfig
	synced chan struct{} // closed once the Store has been read

	mu        sync.RWMutex
	records   map[string]Record
	live      int                 // records that are in use
	unsaved   map[string]struct{} // names whose record the Store may lack
	observers []func(Record)
}

// NewTable returns an empty table. Run fills it, and must start after its Catalog and Finder are made.
func NewTable(config TableConfig) *Table {
	config.Log = cmp.Or(config.Log, zap.NewNop())
	config.RemovedKept = cmp.Or(config.RemovedKept, maxNames)
	return &Table{config: config, synced: make(chan struct{}), records: map[string]Record{}, unsaved: map[string]struct{}{}}
}

// observe has each record that is set from now on passed to observer. That runs under the table's lock, so it must not call the table.
func (t *Table) observe(observer func(Record)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.observers = append(t.observers, observer)
}

func (t *Table) record(name string) Record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.records[name]
}

func (t *Table) size() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.records)
}

// collect returns what pick takes from each record, sorted by name. It makes room for the expected number at once.
func collect[T any](t *Table, expected int, pick func(Record) (T, bool), nameOf func(T) string) []T {
	picked := make([]T, 0, expected)
	t.mu.RLock()
	for _, record := range t.records {
		if item, ok := pick(record); ok {
			picked = append(picked, item)
		}
	}
	t.mu.RUnlock()
	slices.SortFunc(picked, func(a, b T) int { return strings.Compare(nameOf(a), nameOf(b)) })
	return picked
}

func (t *Table) setLocked(record Record) {
	if t.records[record.Name].inUse() {
		t.live--
	}
	if record.inUse() {
		t.live++
	}
	t.records[record.Name] = record
	for _, observer := range t.observers {
		observer(record)
	}
}

func (t *Table) checkRoom(name string) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if !t.records[name].inUse() && t.live >= maxNames {
		return apierror.New(apierror.StorageFull, "registry_full", "the registry holds its limit of %d adapters; remove some", maxNames)
	}
	return nil
}

// editInMemory changes a record unless it has moved on from serial, and reports whether it did.
// The Store is written later, so that serving never waits for it.
func (t *Table) editInMemory(name string, serial uint64, change func(*Record)) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	record := t.records[name]
	if record.Serial != serial {
		return false
	}
	change(&record)
	record.Serial = serial + 1
	t.setLocked(record)
	t.unsaved[name] = struct{}{}
	return true
}

// edit saves an operator's change to a record, if it changes anything. change must replace what the record points to, not write to it.
func (t *Table) edit(ctx context.Context, name string, change func(*Record) error) error {
	if err := CheckName(name); err != nil {
		return err
	}
	return t.update(ctx, name, func(newest Record) (Record, error) {
		next := newest
		if err := change(&next); err != nil || reflect.DeepEqual(next, newest) {
			return newest, err
		}
		next.Name, next.Serial = name, serialAfter(newest)
		return next, nil
	})
}

// update applies change to the newest record of a name, ours or the Store's, and saves the result.
func (t *Table) update(ctx context.Context, name string, change func(newest Record) (Record, error)) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	for {
		stored, revision, err := t.config.Store.Get(ctx, name)
		if err != nil {
			return registryDown(err)
		}
		newest := t.record(name)
		if stored.Serial >= newest.Serial {
			newest = stored
		}
		next, err := change(newest)
		if err != nil {
			return err
		}
		if next.Serial != stored.Serial {
			err = t.config.Store.Put(ctx, next, revision)
		}
		if err == nil {
			t.merge(next)
			return nil
		}
		if !errors.Is(err, ErrConflict) || !sleep(ctx, 5*time.Millisecond) {
			return registryDown(err)
		}
	}
}

func registryDown(cause error) error {
	refusal := apierror.New(apierror.Unavailable, "registry_unavailable", "the adapter registry is unavailable: %v", cause)
	refusal.RetryAfter = time.Second
	return refusal
}
