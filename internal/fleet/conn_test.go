package fleet

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
)

// The server tells no client of the lower limit, and the client gives up for good at the error that follows.
func TestAConnectionOutlivesAReloadThatLowersMaxPayload(t *testing.T) {
	t.Parallel()
	r, folder := &registryRig{t: t}, t.TempDir()
	file := filepath.Join(folder, "nats.conf")
	limitTo := func(bytes int) {
		r.check(os.WriteFile(file, fmt.Appendf(nil, "listen: \"127.0.0.1:-1\"\nmax_payload: %d\njetstream { store_dir: %q }\n", bytes, folder), 0o600))
	}
	limitTo(1 << 20)
	options, err := server.ProcessConfigFile(file)
	r.check(err)
	r.start(options)
	conn, err := Connect(Config{URL: r.server.Load().ClientURL(), Cluster: "c", Log: zap.NewNop()})
	r.check(err)
	defer conn.Close()
	r.await("it is connected", conn.Connected)
	var heard atomic.Bool
	_, err = subscribe(conn, conn.subject("test"), func(*fleetpb.Call, string) { heard.Store(true) })
	r.check(err)
	registry := conn.Registry()

	limitTo(4096)
	r.check(r.server.Load().Reload())
	r.await("it has met the limit and learnt it", func() bool {
		conn.publish(conn.subject("test"), &fleetpb.Call{Request: make([]byte, 8192)})
		return conn.maxKeys() < 4096/8
	})
	r.await("its subscription works", func() bool {
		conn.publish(conn.subject("test"), &fleetpb.Call{})
		return heard.Load()
	})
	r.await("its registry works", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, _, err := registry.Get(ctx, "a")
		return err == nil
	})
}
