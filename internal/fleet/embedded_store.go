package fleet

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// embeddedStore keeps the embedded server's JetStream usable. It sets a damaged registry aside before NATS
// opens it, and reopens the store after a failed write, which NATS would otherwise remember until a restart.
type embeddedStore struct {
	server  *server.Server
	dir     string
	cluster string
	salvage func(records []lora.Record, damage string)
	log     *zap.Logger

	calls  sync.RWMutex // shared by the calls under way, so that none sees the store half open
	failed atomic.Bool

	mu      sync.Mutex // held over a reopening
	stopped bool
}

// open has start bring JetStream up on files that have been checked.
func (s *embeddedStore) open(start func() error) error {
	folder, workers := s.folder(adaptersBucket), s.folder(workersBucket)
	files := readStreamFiles(folder)
	if len(files.damage) > 0 {
		s.salvage(files.records, strings.Join(files.damage, "; "))
		if err := s.setAside(folder, "damaged"); err != nil {
			return fmt.Errorf("setting the damaged adapter registry aside: %w", err)
		}
	}
	// NATS would fall back to an older list of added workers. Without one, discovery writes its copy back.
	if damage := readStreamFiles(workers).damage; len(damage) > 0 {
		s.log.Warn("the stored list of added workers is damaged, and is set aside", zap.Strings("damage", damage))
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

func (s *embeddedStore) stream(content string) string {
	return streamName(bucketName(s.cluster, content))
}

func (s *embeddedStore) folder(content string) string {
	return filepath.Join(s.dir, server.JetStreamStoreDir, server.DEFAULT_GLOBAL_ACCOUNT, "streams", s.stream(content))
}

// setAside moves a stream's folder out of NATS's sight, in place of the last one of that name.
func (s *embeddedStore) setAside(folder, name string) error {
	aside := filepath.Join(s.dir, name)
	return errors.Join(os.RemoveAll(aside), os.Rename(folder, aside))
}

// lastSequence is the registry's.
func (s *embeddedStore) lastSequence() uint64 {
	info, err := s.server.Jsz(&server.JSzOptions{Accounts: true, Streams: true})
	if err != nil {
		return 0
	}
	for _, account := range info.AccountDetails {
		for _, stream := range account.Streams {
			if stream.Name == s.stream(adaptersBucket) {
				return stream.State.LastSeq
			}
		}
	}
	return 0
}

// use runs a call to the store, and has the store reopened before the next one if it fails with an error that is not harmless.
func (s *embeddedStore) use(call func() error, harmless []error) error {
	if err := s.reopenIfFailed(); err != nil {
		return err
	}
	s.calls.RLock()
	defer s.calls.RUnlock()
	err := call()
	is := func(target error) bool { return errors.Is(err, target) }
	if err != nil && !is(context.Canceled) && !slices.ContainsFunc(harmless, is) {
		s.failed.Store(true)
	}
	return err
}

func (s *embeddedStore) reopenIfFailed() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped || (!s.failed.Load() && s.server.JetStreamEnabled()) {
		return nil
	}
	s.calls.Lock()
	defer s.calls.Unlock()
	err := s.reopen()
	s.failed.Store(err != nil)
	return err
}

// reopen restarts only the account's streams if it can. A restart of all JetStream keeps the old request handler
// beside the new one, and replaces their queues without a lock.
func (s *embeddedStore) reopen() error {
	if s.server.JetStreamEnabled() {
		account := s.server.GlobalAccount()
		_ = account.DisableJetStream() // fails only if the last reopening left it off
		return s.open(func() error { return account.EnableJetStream(nil, nil) })
	}
	// NATS turns JetStream off when it is denied access to its files.
	err := s.open(func() error { return s.server.EnableJetStream(&server.JetStreamConfig{StoreDir: s.dir}) })
	if err != nil {
		return errors.Join(err, s.server.ShutdownJetStream()) // or it would count as on, with no handler
	}
	return nil
}

func (s *embeddedStore) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
}
