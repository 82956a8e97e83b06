package fleet

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// keyValues is a JetStream bucket.
type keyValues struct {
	client      func() *nats.Conn // the one in use now
	bucket      string
	description string
}

// open makes the bucket if it is missing.
func (k *keyValues) open(ctx context.Context) (jetstream.KeyValue, error) {
	bucket, err := k.find(ctx)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		return k.create(ctx)
	}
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

// put replaces one revision of a key, or with 0 makes the key. It returns conflict if another write came first.
func (k *keyValues) put(ctx context.Context, key string, value []byte, revision uint64, conflict error) error {
	bucket, err := k.open(ctx)
	if err != nil {
		return err
	}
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
}
