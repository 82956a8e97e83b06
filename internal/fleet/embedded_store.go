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

	mu         sync.Mutex
	failed     bool
	stopped    bool
	reopenings int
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
	reopenings, err := s.reopenIfFailed()
	if err != nil {
		return err
	}
	err = call()
	is := func(target error) bool { return errors.Is(err, target) }
	if err != nil && !is(context.Canceled) && !slices.ContainsFunc(harmless, is) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.failed = s.failed || s.reopenings == reopenings // else it may have failed for a reopening
	}
	return err
}

func (s *embeddedStore) reopenIfFailed() (reopenings int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stopped || (!s.failed && s.server.JetStreamEnabled()) { // on a full disk, NATS turns JetStream off
		return s.reopenings, nil
	}
	if err = s.server.ShutdownJetStream(); err == nil {
		err = s.open(func() error { return s.server.EnableJetStream(&server.JetStreamConfig{StoreDir: s.dir}) })
	}
	s.failed = err != nil
	s.reopenings++
	return s.reopenings, err
}

func (s *embeddedStore) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
}
