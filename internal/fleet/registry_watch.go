package fleet

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// A watch looks at its connection often, and asks about its bucket now and then.
const (
	registryPollEvery  = 250 * time.Millisecond
	registryAuditEvery = 5 * time.Second
)

// Watch calls loaded with every record, then changed with each one written. It
// returns after a reconnection, and when the bucket is emptied or replaced.
func (r *Registry) Watch(ctx context.Context, loaded func([]lora.Record), changed func(lora.Record)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	client := r.client()
	watch := registryWatch{registry: r, client: client, reconnects: client.Stats().Reconnects, keys: map[string]struct{}{}}
	var err error
	if watch.bucket, err = r.open(ctx); err != nil {
		return err
	}
	if err := watch.audit(ctx); err != nil {
		return err
	}
	watcher, err := watch.bucket.WatchAll(ctx)
	if err != nil {
		return err
	}
	// Cancelling ctx stops the watcher, whose goroutine ends once its channel is drained.
	defer func() {
		go func() {
			for range watcher.Updates() { //nolint:revive // draining
			}
		}()
	}()
	return watch.follow(ctx, watcher.Updates(), loaded, changed)
}

// registryWatch is the state of one call of Watch.
type registryWatch struct {
	registry   *Registry
	client     *nats.Conn
	bucket     jetstream.KeyValue
	reconnects uint64
	created    time.Time
	audited    time.Time
	keys       map[string]struct{}
}

func (w *registryWatch) follow(ctx context.Context, updates <-chan jetstream.KeyValueEntry, loaded func([]lora.Record), changed func(lora.Record)) error {
	poll := time.Tick(registryPollEvery)
	initial := map[string]lora.Record{}
	deliver := func(record lora.Record) { initial[record.Name] = record }
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-poll:
			if err := w.audit(ctx); err != nil {
				return err
			}
		case entry, open := <-updates:
			if !open {
				return errors.New("NATS ended the watch")
			}
			if entry == nil { // marks the end of what was stored
				loaded(slices.Collect(maps.Values(initial)))
				deliver = changed
				continue
			}
			w.keys[entry.Key()] = struct{}{}
			if record, err := decodeRecord(entry.Key(), entry.Value()); err == nil {
				deliver(record)
			} else if entry.Operation() == jetstream.KeyValuePut {
				w.registry.log.Error("skipping an unreadable record in the adapter registry", zap.String("key", entry.Key()), zap.Error(err))
			}
		}
	}
}

// audit fails if the watch may have missed something.
func (w *registryWatch) audit(ctx context.Context) error {
	if !w.client.IsConnected() || w.client.Stats().Reconnects != w.reconnects {
		return errors.New("the connection to NATS was lost")
	}
	if time.Since(w.audited) < registryAuditEvery {
		return nil
	}
	w.audited = time.Now()
	ctx, cancel := context.WithTimeout(ctx, registryTimeout)
	defer cancel()
	status, err := w.bucket.Status(ctx)
	if err != nil {
		return err
	}
	created := w.created
	if detailed, ok := status.(*jetstream.KeyValueBucketStatus); ok {
		created = detailed.StreamInfo().Created
	}
	if status.Values() < uint64(len(w.keys)) || (!w.created.IsZero() && !created.Equal(w.created)) {
		return errors.New("its bucket was emptied, or records were purged")
	}
	w.created = created
	if err := w.registry.replicate(ctx, status.Config()); err != nil {
		w.registry.log.Debug("the adapter registry has fewer replicas than it wants", zap.Error(err))
	}
	return nil
}
