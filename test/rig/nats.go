package rig

import (
	"cmp"
	"net"
	"strconv"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
)

// NATS is a NATS server with JetStream, outside any router.
type NATS struct {
	URL     string
	t       testing.TB
	options server.Options
	server  *server.Server
}

// StartNATS starts a server on a port that stays its own while it is stopped. Fields of options that are left empty get working values.
func StartNATS(t testing.TB, options server.Options) *NATS {
	t.Helper()
	options.Host = cmp.Or(options.Host, "127.0.0.1")
	options.AuthTimeout = cmp.Or(options.AuthTimeout, Patience.Seconds())
	options.Port, options.JetStream, options.NoSigs, options.NoLog = ReservePort(t, options.Host), true, true, true
	n := &NATS{URL: "nats://" + net.JoinHostPort(options.Host, strconv.Itoa(options.Port)), t: t, options: options}
	n.Restart()
	return n
}

// Restart starts the server again on the same port, with an empty store.
func (n *NATS) Restart() {
	n.t.Helper()
	n.Stop()
	options := n.options.Clone()
	options.StoreDir = n.t.TempDir()
	var err error
	if n.server, err = server.NewServer(options); err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(n.Stop)
	if n.server.Start(); !n.server.ReadyForConnections(Patience) {
		n.t.Fatal("NATS did not start")
	}
}

// Stop stops the server.
func (n *NATS) Stop() {
	if n.server != nil {
		n.server.Shutdown()
		n.server.WaitForShutdown()
	}
}
