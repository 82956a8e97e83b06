package fleet

import (
	"context"
	"errors"
	"fmt"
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
		through    func(call func() error) error
		failure    error
		reopenings int
	}{{k.read, late, 0}, {k.read, errors.New("input/output error"), 1}, {write, late, 2}, {write, lora.ErrConflict, 2}} {
		if err := step.through(func() error { return step.failure }); !errors.Is(err, step.failure) {
			t.Fatalf("step %d returned %v", i, err)
		}
		if reopenings, err := embedded.store.reopenIfFailed(); err != nil || reopenings != step.reopenings {
			t.Errorf("after step %d: %d reopenings, %v", i, reopenings, err)
		}
	}
}
