package state

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/router/peers"
)

// Drains keeps a router's orders to drain in a file.
type Drains struct {
	path     string
	replicas *router.Replicas
	log      *zap.Logger

	mu      sync.Mutex // held over the write, so that an older list never replaces a newer one
	saved   map[string]peers.Drain
	failing bool
}

type storedDrain struct {
	Draining bool      `json:"draining"`
	Move     bool      `json:"move,omitempty"`
	At       time.Time `json:"at"`
}

// RestoreDrains gives replicas the orders that an earlier run kept in dir.
func RestoreDrains(dir string, replicas *router.Replicas, log *zap.Logger) *Drains {
	d := &Drains{path: filepath.Join(dir, "drains.json"), replicas: replicas, log: log, saved: map[string]peers.Drain{}}
	var stored map[string]storedDrain
	if err := readSealed(d.path, &stored); err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Error("the list of drained workers cannot be read; drain them again, unless another replica knows them",
			zap.String("file", d.path), zap.Error(err))
	}
	for id, drain := range stored {
		d.saved[id] = peers.Drain(drain)
	}
	replicas.KeepDrains(d.saved, d.save)
	return d
}

// save writes the orders if they have changed.
func (d *Drains) save() {
	d.mu.Lock()
	defer d.mu.Unlock()
	drains := d.replicas.Drains()
	if maps.Equal(drains, d.saved) {
		return
	}
	stored := make(map[string]storedDrain, len(drains))
	for id, drain := range drains {
		stored[id] = storedDrain(drain)
	}
	err := writeSealed(d.path, stored)
	if err == nil {
		d.saved = drains
	} else if !d.failing {
		d.log.Warn("cannot write the list of drained workers, so a restart may undo a drain", zap.Error(err))
	}
	d.failing = err != nil
}

// Run saves the orders that come from other replicas, and those whose first write failed, until ctx ends.
func (d *Drains) Run(ctx context.Context) { every(ctx, time.Second, d.save) }

// every calls step at intervals, and once more when ctx ends.
func every(ctx context.Context, interval time.Duration, step func()) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-ticks:
			step()
		case <-ctx.Done():
			step()
			return
		}
	}
}
