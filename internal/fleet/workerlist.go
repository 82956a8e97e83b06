package fleet

import (
	"context"
	"errors"

	"github.com/nats-io/nats.go/jetstream"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/kvrouter/kvrouter/internal/discovery"
)

const workerListKey = "added"

// WorkerList keeps the workers that were added through the API in a JetStream bucket, which the first write makes.
// It implements discovery.Store.
type WorkerList struct {
	keyValues
	conn    *Conn
	changed chan struct{}
}

// WorkerList returns the cluster's list, and listens for changes until the connection closes.
func (c *Conn) WorkerList() (*WorkerList, error) {
	bucket := keyValues{c.client.Load, "kvrouter-" + c.config.Cluster + "-workers", "the workers that were added through kvrouter's API"}
	l := &WorkerList{bucket, c, make(chan struct{}, 1)}
	_, err := subscribe(c, c.subject("workerlist"), func(*emptypb.Empty, string) {
		select {
		case l.changed <- struct{}{}:
		default:
		}
	})
	return l, err
}

// Changed implements discovery.Store.
func (l *WorkerList) Changed() <-chan struct{} { return l.changed }

// Get implements discovery.Store.
func (l *WorkerList) Get(ctx context.Context) ([]byte, uint64, error) {
	var entry jetstream.KeyValueEntry
	bucket, err := l.find(ctx)
	if err == nil {
		entry, err = bucket.Get(ctx, workerListKey)
	}
	switch {
	case errors.Is(err, jetstream.ErrBucketNotFound) || errors.Is(err, jetstream.ErrKeyNotFound):
		return nil, 0, nil
	case err != nil:
		return nil, 0, err
	}
	return entry.Value(), entry.Revision(), nil
}

// Put implements discovery.Store.
func (l *WorkerList) Put(ctx context.Context, value []byte, revision uint64) error {
	put := func() error { return l.put(ctx, workerListKey, value, revision, discovery.ErrConflict) }
	var err error
	if embedded := l.conn.config.Embedded; embedded != nil {
		err = embedded.store.use(put)
	} else {
		err = put()
	}
	if err == nil {
		l.conn.publish(l.conn.subject("workerlist"), &emptypb.Empty{})
	}
	return err
}
