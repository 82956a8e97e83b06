package lora

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// ErrStoreFull is in the chain of an error that releasing another copy could cure.
var ErrStoreFull = errors.New("the adapter store is full of adapters in use")

const (
	defaultStoreBytes = 32 << 30
	// A staging folder this old belongs to a process that died.
	abandonedAfter = time.Hour
)

// FileStore keeps verified copies of adapters, each in a folder named by its
// digest. A folder appears by rename, so it is whole or absent. Copies that no
// lease holds are dropped, least recently used first, to stay under a size cap.
// It is safe for concurrent use.
type FileStore struct {
	dir      string
	sources  *Sources
	maxBytes int64

	mu     sync.Mutex
	copies map[string]*storedCopy // by digest; nil until the folder has been read
}

type storedCopy struct {
	version Version
	counted bool // its size counts against the cap: it is on disk, or on its way
	leases  int
	used    time.Time
	turn    chan struct{} // full while someone verifies or fetches it
}

// NewFileStore returns a store in dir, which is made on first use. A maxBytes of 0 means 32 GiB.
func NewFileStore(dir string, sources *Sources, maxBytes int64) *FileStore {
	// The engine opens the path from a working directory of its own.
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	return &FileStore{dir: dir, sources: sources, maxBytes: cmp.Or(maxBytes, defaultStoreBytes)}
}

// Lease keeps a copy on disk until it is released.
type Lease struct {
	Path string // the copy's folder
	// Release ends the lease. It may be called more than once.
	Release func()

	files []File
	stamp string
}

// Intact reports whether the files look as they did when verified. It reads none of them.
func (l *Lease) Intact() bool { return l.stamp == stampFiles(l.Path, l.files) }

func stampFiles(dir string, files []File) string {
	var stamp []byte
	for _, file := range files {
		if info, err := os.Stat(filepath.Join(dir, file.Name)); err == nil {
			stamp = fmt.Appendln(stamp, info.Size(), info.ModTime().UnixNano())
		}
	}
	return string(stamp)
}

// Acquire returns a lease on a verified copy of v, and fetches it if it is missing
// or damaged. Callers that ask for the same files take turns, so they share one download.
func (s *FileStore) Acquire(ctx context.Context, v Version) (*Lease, error) {
	if err := v.Check(); err != nil {
		return nil, err
	}
	if err := s.sources.admit(v); err != nil {
		return nil, err
	}
	if v.Size() > s.maxBytes {
		return nil, invalid("adapter %q is %d bytes, and the worker's whole adapter store is %d", v.Name, v.Size(), s.maxBytes)
	}
	held := s.hold(v)
	lease := &Lease{Path: filepath.Join(s.dir, v.Digest), Release: sync.OnceFunc(func() { s.release(held) }), files: v.Files}
	if err := s.ensure(ctx, held, v, lease.Path); err != nil {
		lease.Release()
		return nil, err
	}
	lease.stamp = stampFiles(lease.Path, v.Files)
	return lease, nil
}

// Find returns a stored version with the files that an engine name stands for.
// Names with equal files share a copy, so its Name may be another adapter's.
func (s *FileStore) Find(engineName string) (Version, bool) {
	if !IsEngineName(engineName) {
		return Version{}, false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.scan()
	for digest, held := range s.copies {
		if held.counted && strings.HasSuffix(engineName, digest[:engineDigits]) {
			return held.version, true
		}
	}
	return Version{}, false
}

func (s *FileStore) hold(v Version) *storedCopy {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.scan()
	held := s.copies[v.Digest]
	if held == nil {
		held = &storedCopy{version: v, turn: make(chan struct{}, 1)}
		s.copies[v.Digest] = held
	}
	held.leases++
	return held
}

func (s *FileStore) release(held *storedCopy) {
	s.mu.Lock()
	defer s.mu.Unlock()
	held.leases--
	held.used = time.Now()
	if held.leases == 0 && !held.counted {
		delete(s.copies, held.version.Digest)
	}
}

// scan learns what earlier runs left. It leaves alone whatever it did not write.
func (s *FileStore) scan() {
	if s.copies != nil {
		return
	}
	s.copies = map[string]*storedCopy{}
	entries, _ := os.ReadDir(s.dir) // a folder that cannot be used fails the first fetch, with the cause
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			continue
		}
		dir := filepath.Join(s.dir, entry.Name())
		if strings.HasPrefix(entry.Name(), stagingPrefix) && time.Since(info.ModTime()) > abandonedAfter {
			_ = os.RemoveAll(dir) // the next start tries again
		}
		if v, ok := readManifest(dir); ok && v.Digest == entry.Name() {
			s.copies[v.Digest] = &storedCopy{version: v, counted: true, used: info.ModTime(), turn: make(chan struct{}, 1)}
		}
	}
}

func (s *FileStore) ensure(ctx context.Context, held *storedCopy, v Version, dir string) error {
	select {
	case held.turn <- struct{}{}:
		defer func() { <-held.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if verified(ctx, dir, v) {
		s.count(held, true)
		_ = os.Chtimes(dir, time.Time{}, time.Now()) // only orders eviction after a restart
		return nil
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := s.makeRoom(held); err != nil {
		return err
	}
	err := s.fetch(ctx, v, dir)
	if err != nil {
		_, statErr := os.Stat(dir)
		s.count(held, statErr == nil)
	}
	return err
}

func (s *FileStore) count(held *storedCopy, counted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	held.counted = counted
}

// makeRoom counts a copy against the cap. It drops others only if that makes enough room.
func (s *FileStore) makeRoom(wanted *storedCopy) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var idle []*storedCopy
	inUse, idleBytes := wanted.version.Size(), int64(0)
	for _, held := range s.copies {
		switch {
		case held == wanted || !held.counted:
		case held.leases > 0:
			inUse += held.version.Size()
		default:
			idle = append(idle, held)
			idleBytes += held.version.Size()
		}
	}
	if inUse > s.maxBytes {
		return fmt.Errorf("%w: it takes %d bytes, and they need %d", ErrStoreFull, s.maxBytes, inUse)
	}
	slices.SortFunc(idle, func(a, b *storedCopy) int { return a.used.Compare(b.used) })
	for ; inUse+idleBytes > s.maxBytes; idle = idle[1:] {
		if err := os.RemoveAll(filepath.Join(s.dir, idle[0].version.Digest)); err != nil {
			return unwritable(err)
		}
		delete(s.copies, idle[0].version.Digest)
		idleBytes -= idle[0].version.Size()
	}
	wanted.counted = true
	return nil
}
