package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/discovery"
	"github.com/kvrouter/kvrouter/internal/lora"
)

// embeddedStore keeps the embedded server's JetStream usable. It sets a damaged registry aside before NATS
// opens it, and reopens the store after a failed write, which NATS would otherwise remember until a restart.
type embeddedStore struct {
	server  *server.Server
	dir     string
	stream  string // the registry's
	salvage func(records []lora.Record, damage string)

	mu      sync.Mutex
	failed  bool
	stopped bool
}

// open has start bring JetStream up on files that have been checked.
func (s *embeddedStore) open(start func() error) error {
	folder := filepath.Join(s.dir, server.JetStreamStoreDir, server.DEFAULT_GLOBAL_ACCOUNT, "streams", s.stream)
	files := readStreamFiles(folder)
	if len(files.damage) > 0 {
		s.salvage(files.records, strings.Join(files.damage, "; "))
		if err := s.setAside(folder, "damaged"); err != nil {
			return fmt.Errorf("setting the damaged adapter registry aside: %w", err)
		}
	}
	// NATS would fall back to an older list of added workers. Without one, discovery writes its copy back.
	if workers := strings.TrimSuffix(folder, "-adapters") + "-workers"; len(readStreamFiles(workers).damage) > 0 {
		if err := s.setAside(workers, "damaged-workers"); err != nil {
			return fmt.Errorf("setting the damaged list of added workers aside: %w", err)
		}
	}
	if err := start(); err != nil {
		return err
	}
	// A file that was cut between two messages looks whole, but the stream's index knows of more.
	if last := s.lastSequence(); len(files.damage) == 0 && last > files.lastSequence {
		s.salvage(files.records, fmt.Sprintf("its last %d changes are missing", last-files.lastSequence))
	}
	return nil
}

// setAside moves a stream's folder out of NATS's sight, in place of the last one of that name.
func (s *embeddedStore) setAside(folder, name string) error {
	aside := filepath.Join(s.dir, name)
	return errors.Join(os.RemoveAll(aside), os.Rename(folder, aside))
}

func (s *embeddedStore) lastSequence() uint64 {
	info, err := s.server.Jsz(&server.JSzOptions{Accounts: true, Streams: true})
	if err != nil {
		return 0
	}
	for _, account := range info.AccountDetails {
		for _, stream := range account.Streams {
			if stream.Name == s.stream {
				return stream.State.LastSeq
			}
		}
	}
	return 0
}

// use runs a call to the store, and has the store reopened before the next one if it fails.
func (s *embeddedStore) use(call func() error) error {
	if err := s.reopenIfFailed(); err != nil {
		return err
	}
	err := call()
	conflict := errors.Is(err, lora.ErrConflict) || errors.Is(err, discovery.ErrConflict)
	if err != nil && !conflict && !errors.Is(err, errNewerRecord) && !errors.Is(err, context.Canceled) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.failed = true
	}
	return err
}

func (s *embeddedStore) reopenIfFailed() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped || (!s.failed && s.server.JetStreamEnabled()) { // on a full disk, NATS turns JetStream off
		return nil
	}
	if err := s.server.ShutdownJetStream(); err != nil {
		return err
	}
	err := s.open(func() error { return s.server.EnableJetStream(&server.JetStreamConfig{StoreDir: s.dir}) })
	s.failed = err != nil
	return err
}

func (s *embeddedStore) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
}

type reopeningRegistry struct {
	registry *Registry
	store    *embeddedStore
}

func (r reopeningRegistry) Get(ctx context.Context, name string) (record lora.Record, revision uint64, err error) {
	err = r.store.use(func() error {
		record, revision, err = r.registry.Get(ctx, name)
		return err
	})
	return record, revision, err
}

func (r reopeningRegistry) Put(ctx context.Context, record lora.Record, revision uint64) error {
	return r.store.use(func() error { return r.registry.Put(ctx, record, revision) })
}

// Watch also ends for the store's being reopened, so its error is no reason to do that again.
func (r reopeningRegistry) Watch(ctx context.Context, loaded func([]lora.Record), changed func(lora.Record)) error {
	err := r.store.use(func() error {
		_, err := r.registry.open(ctx)
		return err
	})
	if err != nil {
		return err
	}
	return r.registry.Watch(ctx, loaded, changed)
}
