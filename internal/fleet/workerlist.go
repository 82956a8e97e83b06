package fleet

import (
	"context"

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
	l := &WorkerList{c.keyValues(workersBucket, "the workers that were added through kvrouter's API"), c, make(chan struct{}, 1)}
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
	return l.get(ctx, workerListKey)
}

// Put implements discovery.Store.
func (l *WorkerList) Put(ctx context.Context, value []byte, revision uint64) error {
	err := l.put(ctx, workerListKey, value, revision, discovery.ErrConflict)
	if err == nil {
		l.conn.publish(l.conn.subject("workerlist"), &emptypb.Empty{})
	}
	return err
}
