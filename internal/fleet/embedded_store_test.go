package fleet

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
)

func TestTheStoreIsReopenedAfterAFailureButNotAfterASlowRead(t *testing.T) {
	embedded, err := StartEmbedded(EmbeddedConfig{StoreDir: t.TempDir(), Cluster: "c", Log: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	defer embedded.Close()
	k, late := keyValues{embedded: embedded.store}, fmt.Errorf("waiting: %w", context.DeadlineExceeded)
	write := func(call func() error) error { return k.use(call, lora.ErrConflict) }
	for i, step := range []struct {
		through func(call func() error) error
		failure error
		reopens bool
	}{{k.read, late, false}, {k.read, errors.New("input/output error"), true}, {write, late, true}, {write, lora.ErrConflict, false}} {
		if err := step.through(func() error { return step.failure }); !errors.Is(err, step.failure) {
			t.Fatalf("step %d returned %v", i, err)
		}
		reopens := embedded.store.failed.Load()
		if err := embedded.store.reopenIfFailed(); err != nil || reopens != step.reopens || embedded.store.failed.Load() {
			t.Errorf("after step %d: reopens is %v, %v", i, reopens, err)
		}
	}
}

// embeddedBucket returns an embedded server, and a bucket on it that has "value" under "key".
func embeddedBucket(t *testing.T) (*Embedded, *keyValues) {
	embedded, err := StartEmbedded(EmbeddedConfig{StoreDir: t.TempDir(), Cluster: "c", Log: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(embedded.Close)
	conn, err := Connect(Config{Embedded: embedded, Cluster: "c", Log: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	k := conn.keyValues(workersBucket, "")
	if err := k.put(t.Context(), "key", []byte("value"), 0, lora.ErrConflict); err != nil {
		t.Fatal(err)
	}
	return embedded, &k
}

func wantValue(t *testing.T, k *keyValues) {
	t.Helper()
	if value, _, err := k.get(t.Context(), "key"); string(value) != "value" {
		t.Errorf("read %q, %v", value, err)
	}
}

func failStore(k *keyValues) { _ = k.use(func() error { return errors.New("input/output error") }) }

func TestReopeningTheStoreLeavesNothingBehind(t *testing.T) {
	embedded, k := embeddedBucket(t)
	held := func() (subscriptions int, bytes uint64) {
		info, err := embedded.server.Jsz(nil)
		if err != nil {
			t.Fatal(err)
		}
		return embedded.server.SystemAccount().Interest("$JS.API.INFO"), info.Store
	}
	subscriptions, bytes := held()
	for range 3 {
		failStore(k)
		wantValue(t, k)
	}
	if nowSubscriptions, nowBytes := held(); subscriptions == 0 || nowSubscriptions != subscriptions || nowBytes != bytes {
		t.Errorf("%d handlers of each request and %d bytes, from %d and %d", nowSubscriptions, nowBytes, subscriptions, bytes)
	}
}

func TestNoReadSeesTheStoreHalfOpen(t *testing.T) {
	_, k := embeddedBucket(t)
	var callers sync.WaitGroup
	for range 4 {
		callers.Go(func() {
			for i := 0; i < 40 && !t.Failed(); i++ {
				if wantValue(t, k); i%8 == 0 {
					failStore(k)
				}
			}
		})
	}
	callers.Wait()
}

func TestTheStoreComesBackAfterNATSTurnsItOff(t *testing.T) {
	embedded, k := embeddedBucket(t)
	if err := embedded.server.ShutdownJetStream(); err != nil {
		t.Fatal(err)
	}
	wantValue(t, k)
}
