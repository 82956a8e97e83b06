package fleet

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
)

const (
	registryFormat   = 1
	registryReplicas = 3
	registryTimeout  = 5 * time.Second
)

// Registry keeps adapter records in a JetStream bucket, one key for each name.
// It implements lora.Store, and is safe for concurrent use.
type Registry struct {
	keyValues
	log *zap.Logger
}

var _ lora.Store = (*Registry)(nil)

// storedRecord is the value of a key.
type storedRecord struct {
	Format int `json:"format"`
	lora.Record
}

// Registry returns the cluster's adapter registry. Its bucket is made on first use, and again whenever it is missing.
func (c *Conn) Registry() *Registry {
	return &Registry{c.keyValues(adaptersBucket, "kvrouter's adapter registry"), c.log}
}

// registryKey encodes a name, since keys are NATS subjects.
func registryKey(name string) string { return base64.RawURLEncoding.EncodeToString([]byte(name)) }

// Get returns a name's record and its revision, or zero values.
func (r *Registry) Get(ctx context.Context, name string) (lora.Record, uint64, error) {
	key := registryKey(name)
	value, revision, err := r.get(ctx, key)
	if err != nil {
		return lora.Record{}, 0, err
	}
	record, err := decodeRecord(key, value)
	if errors.Is(err, errNewerRecord) {
		return lora.Record{}, 0, err
	}
	return record, revision, nil // a damaged record reads as none, so that it can be replaced
}

// Put replaces the revision that Get returned, or fails with lora.ErrConflict.
func (r *Registry) Put(ctx context.Context, record lora.Record, revision uint64) error {
	value, err := json.Marshal(storedRecord{Format: registryFormat, Record: record})
	if err != nil {
		return err
	}
	return r.put(ctx, registryKey(record.Name), value, revision, lora.ErrConflict)
}

// Purge implements lora.Store.
func (r *Registry) Purge(ctx context.Context, name string, revision uint64) error {
	if revision == 0 {
		return nil
	}
	return r.purge(ctx, registryKey(name), revision)
}

var errNewerRecord = errors.New("a newer kvrouter wrote this adapter's record; upgrade this one")

func decodeRecord(key string, value []byte) (lora.Record, error) {
	var stored storedRecord
	err := json.Unmarshal(value, &stored) // fills Format even if other fields have changed type
	switch {
	case stored.Format > registryFormat:
		return lora.Record{}, fmt.Errorf("format %d: %w", stored.Format, errNewerRecord)
	case err != nil:
		return lora.Record{}, err
	case stored.Format != registryFormat || registryKey(stored.Name) != key:
		return lora.Record{}, errors.New("it is not the record of this key")
	}
	if err := stored.Check(); err != nil {
		return lora.Record{}, err
	}
	return stored.Record, nil
}
