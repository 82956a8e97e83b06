package state

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// Registry is a lora.Store that also keeps every record in a checksummed copy. A lora.Table gets the copy's records
// before the store's, and so writes back whatever the store has lost. What neither has is reported as a loss.
type Registry struct {
	// Store must be set before the first call of a lora.Store method.
	lora.Store

	copy        *recordCopy
	wasComplete bool
	lossPath    string
	log         *zap.Logger

	recoveries atomic.Int64
	failing    atomic.Bool
	loaded     atomic.Bool // the store has been read once

	mu          sync.Mutex
	kept        []lora.Record // the copy's and the salvaged ones, until the store has been read
	unreadable  []string      // the copy's damaged files, until then
	loss        string
	lossUnsaved bool
}

// OpenRegistry reads the copy of a cluster's registry in dir.
func OpenRegistry(dir, cluster string, log *zap.Logger) *Registry {
	r := &Registry{lossPath: filepath.Join(dir, "registry", cluster+".loss"), log: log}
	r.copy, r.kept, r.unreadable = openCopy(filepath.Join(dir, "registry", cluster))
	r.wasComplete = r.copy.marked
	if loss, err := os.ReadFile(r.lossPath); err == nil {
		r.loss = strings.TrimSpace(string(loss))
	}
	return r
}

// Salvage takes the records that could still be read from a damaged store, which is about to be set aside.
func (r *Registry) Salvage(records []lora.Record, damage string) {
	r.recoveries.Add(1)
	r.log.Warn("the adapter registry is damaged, and is being rebuilt", zap.String("damage", damage), zap.Int("readable_records", len(records)))
	if r.loaded.Load() {
		return // the table holds every record
	}
	r.mu.Lock()
	r.kept = append(r.kept, records...)
	trusted := r.wasComplete && len(r.unreadable) == 0
	r.mu.Unlock()
	if !trusted {
		r.reportLoss(damage + ", and there was no whole copy")
	}
	r.copy.take(records...)
	r.save()
}

// Put implements lora.Store.
func (r *Registry) Put(ctx context.Context, record lora.Record, revision uint64) error {
	if err := r.Store.Put(ctx, record, revision); err != nil {
		return err
	}
	r.copy.take(record)
	_ = r.copy.save(fileOf(record.Name)) // Run tries again, and reports it
	return nil
}

// Purge implements lora.Store.
func (r *Registry) Purge(ctx context.Context, name string, revision uint64) error {
	taken := r.copy.serialOf(name)
	if err := r.Store.Purge(ctx, name, revision); err != nil {
		return err
	}
	r.copy.remove(name, taken)
	return nil
}

// Watch implements lora.Store.
func (r *Registry) Watch(ctx context.Context, loaded func([]lora.Record), changed func(lora.Record)) error {
	r.mu.Lock()
	kept := r.kept
	r.mu.Unlock()
	for _, record := range kept {
		changed(record)
	}
	return r.Store.Watch(ctx, func(stored []lora.Record) {
		r.copy.take(stored...)
		if !r.loaded.Swap(true) {
			r.compare(stored)
		}
		loaded(stored)
	}, func(record lora.Record) {
		r.copy.take(record)
		changed(record)
	})
}

// compare sets the copy against the store as it was first read.
func (r *Registry) compare(stored []lora.Record) {
	r.mu.Lock()
	kept, unreadable := r.kept, r.unreadable
	r.kept, r.unreadable = nil, nil
	r.mu.Unlock()

	serials, found := map[string]uint64{}, map[string]bool{}
	for _, record := range stored {
		serials[record.Name], found[fileOf(record.Name)] = record.Serial, true
	}
	missing := map[string]bool{}
	for _, record := range kept {
		found[fileOf(record.Name)] = true
		if record.Serial > serials[record.Name] {
			missing[record.Name] = true
		}
	}
	var lost []string
	for _, file := range unreadable {
		if !found[file] {
			lost = append(lost, nameIn(file))
		}
	}
	if len(lost) > 0 {
		r.reportLoss(fmt.Sprintf("the store lacks %d records whose copies are damaged, among them %q", len(lost), lost[:min(len(lost), 20)]))
	}
	for _, file := range slices.DeleteFunc(unreadable, func(file string) bool { return found[file] }) {
		_ = os.Rename(filepath.Join(r.copy.dir, file), filepath.Join(r.copy.dir, file+".damaged")) // or the next start reports it again
	}
	if len(missing) == 0 {
		return
	}
	r.log.Warn("writing back to the adapter registry what it had lost", zap.Int("records", len(missing)))
	if r.recoveries.CompareAndSwap(0, 1) && !r.wasComplete {
		r.reportLoss("the store has lost records, and there was no whole copy")
	}
}

func (r *Registry) reportLoss(cause string) {
	r.mu.Lock()
	r.loss, r.lossUnsaved = cause, true
	r.mu.Unlock()
	r.log.Error(r.Loss())
}

// Loss says what the registry may have lost, and what to do. It is empty if nothing was, or the operator has dealt with it.
func (r *Registry) Loss() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.loss == "" {
		return ""
	}
	return fmt.Sprintf("the adapter registry may have lost changes, removals too: %s. "+
		"Run kvrouter lora restore, or check kvrouter lora list and delete %s in --state-dir", r.loss, filepath.Join("registry", filepath.Base(r.lossPath)))
}

// ForgetLoss ends the report of a loss.
func (r *Registry) ForgetLoss() {
	r.mu.Lock()
	r.loss, r.lossUnsaved = "", false
	r.mu.Unlock()
	_ = os.Remove(r.lossPath) // or the next start reports it again
}

// Recoveries counts the times that the store was found damaged or lacking.
func (r *Registry) Recoveries() int64 { return r.recoveries.Load() }

// Run keeps the copy and the report of a loss on disk until ctx ends.
func (r *Registry) Run(ctx context.Context) { every(ctx, time.Second/2, r.save) }

func (r *Registry) save() {
	loaded := r.loaded.Load()
	err := errors.Join(r.syncLoss(), r.copy.saveAll())
	if err == nil && loaded {
		err = r.copy.markComplete()
	}
	if wasFailing := r.failing.Swap(err != nil); err != nil && !wasFailing {
		r.log.Warn("cannot write the copy of the adapter registry", zap.Error(err))
	}
}

// syncLoss writes a new report, and ends one whose file the operator has deleted.
func (r *Registry) syncLoss() error {
	r.mu.Lock()
	loss, unsaved := r.loss, r.lossUnsaved
	r.mu.Unlock()
	if unsaved {
		if err := writeWhole(r.lossPath, []byte(loss+"\n")); err != nil {
			return err
		}
	} else if loss == "" {
		return nil
	}
	_, err := os.Stat(r.lossPath)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.loss == loss {
		r.lossUnsaved = false
		if errors.Is(err, fs.ErrNotExist) {
			r.loss = ""
		}
	}
	return nil
}
