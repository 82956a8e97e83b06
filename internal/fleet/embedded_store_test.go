package fleet

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
)

func TestTheStoreIsReopenedAfterAFailureButNotAfterATimeout(t *testing.T) {
	embedded, err := StartEmbedded(EmbeddedConfig{StoreDir: t.TempDir(), Cluster: "c", Log: zap.NewNop()})
	if err != nil {
		t.Fatal(err)
	}
	defer embedded.Close()
	for _, step := range []struct {
		failure    error
		reopenings int
	}{{fmt.Errorf("reading: %w", context.DeadlineExceeded), 0}, {nats.ErrTimeout, 0}, {errors.New("input/output error"), 1}} {
		if err := embedded.store.use(func() error { return step.failure }); !errors.Is(err, step.failure) {
			t.Fatalf("got %v", err)
		}
		if reopenings, err := embedded.store.reopenIfFailed(); err != nil || reopenings != step.reopenings {
			t.Errorf("after %q: %d reopenings, %v", step.failure, reopenings, err)
		}
	}
}
