package fleet

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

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

func TestAServerThatCannotBeReachedIsNamedWithoutItsPassword(t *testing.T) {
	t.Parallel()
	r := &registryRig{t: t}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	r.check(err)
	address := listener.Addr().String()
	r.check(listener.Close())
	for scheme, schemeWarnings := range map[string]int{"": 0, "nats://": 0, "TLS://": 0, "http://": 1} {
		core, logs := observer.New(zap.WarnLevel)
		conn, err := Connect(Config{URL: scheme + "me:secret@" + address, Cluster: "c", Log: zap.New(core)})
		r.check(err)
		r.await("it has complained", func() bool { return logs.FilterMessageSnippet("cannot be reached").Len() > 0 })
		conn.Close()
		said := ""
		for _, entry := range logs.All() {
			said += fmt.Sprintln(entry.Message, entry.ContextMap())
		}
		if !strings.Contains(said, address) || !strings.Contains(said, "refused") || strings.Contains(said, "secret") ||
			strings.Count(said, "nats://, tls://") != schemeWarnings {
			t.Errorf("with %q, it said:\n%s", scheme, said)
		}
	}
}

func TestAMalformedURLIsRefusedWithoutItsPassword(t *testing.T) {
	for _, password := range []string{"top secret", "secret/a", "secret,a", "secret%zz"} {
		_, err := Connect(Config{URL: "nats://me:" + password + "@127.0.0.1:bad", Cluster: "c", Log: zap.NewNop()})
		if err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("got %v", err)
		}
	}
}
