package fleet

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// What the buckets hold, which ends their names.
const (
	adaptersBucket = "adapters"
	workersBucket  = "workers"
)

// keyValues is a JetStream bucket.
type keyValues struct {
	client      func() *nats.Conn // the one in use now
	embedded    *embeddedStore    // nil for an outside server
	bucket      string
	description string
}

func bucketName(cluster, content string) string { return "kvrouter-" + cluster + "-" + content }

// streamName is that of the stream that holds a bucket.
func streamName(bucket string) string { return "KV_" + bucket }

func (c *Conn) keyValues(content, description string) keyValues {
	k := keyValues{client: c.client.Load, bucket: bucketName(c.config.Cluster, content), description: description}
	if c.config.Embedded != nil {
		k.embedded = c.config.Embedded.store
	}
	return k
}

// use runs a call to the store. Any error but the harmless ones means that the store has failed.
func (k *keyValues) use(call func() error, harmless ...error) error {
	if k.embedded == nil {
		return call()
	}
	return k.embedded.use(call, harmless)
}

// read is use for a call that stores no value. If it runs out of time, the process is only busy, and reopening the
// store would slow it further. A write is different: NATS does not answer one that it has failed to store.
func (k *keyValues) read(call func() error) error { return k.use(call, context.DeadlineExceeded) }

// open makes the bucket if it is missing.
func (k *keyValues) open(ctx context.Context) (bucket jetstream.KeyValue, err error) {
	err = k.read(func() error {
		if bucket, err = k.find(ctx); errors.Is(err, jetstream.ErrBucketNotFound) {
			bucket, err = k.create(ctx)
		}
		return err
	})
	return bucket, err
}

func (k *keyValues) find(ctx context.Context) (jetstream.KeyValue, error) {
	if !k.client().IsConnected() {
		return nil, errNotConnected
	}
	ctx, cancel := context.WithTimeout(ctx, registryTimeout)
	defer cancel()
	js, err := jetstream.New(k.client())
	if err != nil {
		return nil, err
	}
	bucket, err := js.KeyValue(ctx, k.bucket)
	if errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrJetStreamNotEnabled) {
		return nil, fmt.Errorf("the NATS server must run with JetStream (-js): %w", err)
	}
	return bucket, err
}

// create asks for as many replicas as the cluster can place.
func (k *keyValues) create(ctx context.Context) (jetstream.KeyValue, error) {
	ctx, cancel := context.WithTimeout(ctx, registryTimeout)
	defer cancel()
	js, err := jetstream.New(k.client())
	if err != nil {
		return nil, err
	}
	for replicas := registryReplicas; ; replicas-- {
		bucket, err := js.CreateKeyValue(ctx, jetstream.KeyValueConfig{
			Bucket: k.bucket, Description: k.description, Storage: jetstream.FileStorage, Replicas: replicas,
		})
		if errors.Is(err, jetstream.ErrBucketExists) {
			return js.KeyValue(ctx, k.bucket)
		}
		if _, refused := errors.AsType[*jetstream.APIError](err); !refused || replicas == 1 {
			return bucket, err
		}
	}
}

// replicate adds a replica to a bucket that was made while part of the cluster was away.
func (k *keyValues) replicate(ctx context.Context, config jetstream.KeyValueConfig) error {
	if config.Replicas >= registryReplicas || k.client().ConnectedClusterName() == "" {
		return nil
	}
	js, err := jetstream.New(k.client())
	if err != nil {
		return err
	}
	config.Replicas++
	_, err = js.UpdateKeyValue(ctx, config)
	return err
}

// get returns a key's value and revision, or zero values. It makes no bucket.
func (k *keyValues) get(ctx context.Context, key string) (value []byte, revision uint64, err error) {
	err = k.read(func() error {
		var entry jetstream.KeyValueEntry
		bucket, err := k.find(ctx)
		if err == nil {
			entry, err = bucket.Get(ctx, key)
		}
		if err == nil {
			value, revision = entry.Value(), entry.Revision()
		} else if errors.Is(err, jetstream.ErrBucketNotFound) || errors.Is(err, jetstream.ErrKeyNotFound) {
			return nil
		}
		return err
	})
	return value, revision, err
}

// put replaces one revision of a key, or with 0 makes the key. It returns conflict if another write came first.
func (k *keyValues) put(ctx context.Context, key string, value []byte, revision uint64, conflict error) error {
	bucket, err := k.open(ctx)
	if err != nil {
		return err
	}
	return k.use(func() (err error) {
		if revision == 0 {
			_, err = bucket.Create(ctx, key, value)
		} else {
			_, err = bucket.Update(ctx, key, value, revision)
		}
		// A replicated stream has a second code, for a rival write that is still under way.
		const wrongLastSequenceInFlight = 10164
		refusal, refused := errors.AsType[*jetstream.APIError](err)
		if errors.Is(err, jetstream.ErrKeyExists) || (refused && refusal.ErrorCode == wrongLastSequenceInFlight) {
			return conflict
		}
		return err
	}, conflict)
}

// purge drops a key, unless it has a later revision. It goes by the stream, since the bucket's own purge leaves a marker for ever.
func (k *keyValues) purge(ctx context.Context, key string, revision uint64) error {
	return k.use(func() error {
		js, err := jetstream.New(k.client())
		if err != nil {
			return err
		}
		stream, err := js.Stream(ctx, streamName(k.bucket))
		if err != nil {
			return err
		}
		return stream.Purge(ctx, jetstream.WithPurgeSubject("$KV."+k.bucket+"."+key), jetstream.WithPurgeSequence(revision+1))
	})
}
