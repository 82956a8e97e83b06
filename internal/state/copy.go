package state

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// completeMark is a file that exists while the copy is known to hold every record.
const completeMark = "complete"

// recordCopy is a folder with a checksummed file for each record of the registry, so that damage to one costs no other.
type recordCopy struct {
	dir string

	mu      sync.Mutex             // never held over I/O
	serials map[string]uint64      // by file: that of the newest record taken
	unsaved map[string]lora.Record // by file

	writing sync.Mutex
	marked  bool
}

// fileOf begins with the name, which can then be told even of a file that is unreadable.
func fileOf(name string) string {
	escaped, digest := url.QueryEscape(name), sha256.Sum256([]byte(name))
	return fmt.Sprintf("%.120s~%x.json", escaped, digest[:8])
}

func nameIn(file string) string {
	escaped, _, _ := strings.Cut(file, "~")
	if name, err := url.QueryUnescape(escaped); err == nil {
		return name
	}
	return escaped
}

// openCopy returns the records in dir, and the files that cannot be read.
func openCopy(dir string) (c *recordCopy, records []lora.Record, damaged []string) {
	c = &recordCopy{dir: dir, serials: map[string]uint64{}, unsaved: map[string]lora.Record{}}
	entries, _ := os.ReadDir(dir) // the first write reports a folder that cannot be used
	for _, entry := range entries {
		file := entry.Name()
		c.marked = c.marked || file == completeMark
		if filepath.Ext(file) != ".json" {
			continue
		}
		var record lora.Record
		switch err := readSealed(filepath.Join(dir, file), &record); {
		case errors.Is(err, errNewerFormat):
			c.serials[file] = math.MaxUint64 // so it is never replaced
		case err != nil || record.Check() != nil:
			damaged = append(damaged, file)
		case file == fileOf(record.Name):
			c.serials[file] = record.Serial
			records = append(records, record)
		}
	}
	return c, records, damaged
}

// take queues the records that are newer than the copy's.
func (c *recordCopy) take(records ...lora.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, record := range records {
		if file := fileOf(record.Name); record.Serial > c.serials[file] {
			c.serials[file], c.unsaved[file] = record.Serial, record
		}
	}
}

func (c *recordCopy) serialOf(name string) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.serials[fileOf(name)]
}

// remove drops a name's file, unless a later record has been taken.
func (c *recordCopy) remove(name string, serial uint64) {
	c.writing.Lock()
	defer c.writing.Unlock()
	file := fileOf(name)
	c.mu.Lock()
	unchanged := c.serials[file] == serial
	if unchanged {
		delete(c.serials, file)
		delete(c.unsaved, file)
	}
	c.mu.Unlock()
	if unchanged {
		_ = os.Remove(filepath.Join(c.dir, file)) // or the next start writes the record back, to be purged again
	}
}

func (c *recordCopy) queued() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.unsaved))
}

// save writes a queued file. If that fails, the file stays queued, and the copy is no longer complete.
func (c *recordCopy) save(file string) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.mu.Lock()
	record, queued := c.unsaved[file]
	c.mu.Unlock()
	if !queued {
		return nil
	}
	if err := writeSealed(filepath.Join(c.dir, file), record); err != nil {
		c.marked = false
		_ = os.Remove(filepath.Join(c.dir, completeMark)) // works on a full disk, and nothing else could
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unsaved[file].Serial == record.Serial {
		delete(c.unsaved, file)
	}
	return nil
}

func (c *recordCopy) saveAll() error {
	for _, file := range c.queued() {
		if err := c.save(file); err != nil {
			return err
		}
	}
	return nil
}

// markComplete is for a caller that has handed over the whole registry.
func (c *recordCopy) markComplete() error {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.marked || len(c.queued()) > 0 {
		return nil
	}
	err := writeWhole(filepath.Join(c.dir, completeMark), nil)
	c.marked = err == nil
	return err
}
