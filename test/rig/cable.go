package rig

import (
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
)

// A Cable leads to a NATS server, and can be cut while everyone else stays connected.
type Cable struct {
	URL string

	mu     sync.Mutex
	intact context.Context
	cut    context.CancelFunc
}

// Cable returns a new way to the server.
func (n *NATS) Cable(t testing.TB) *Cable {
	t.Helper()
	listener, err := net.Listen("tcp", AnyPort)
	if err != nil {
		t.Fatal(err)
	}
	c := &Cable{URL: "nats://" + listener.Addr().String()}
	c.Mend()
	t.Cleanup(func() {
		_ = listener.Close()
		c.Cut()
	})
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			go c.carry(near, strings.TrimPrefix(n.URL, "nats://"))
		}
	}()
	return c
}

func (c *Cable) carry(near net.Conn, address string) {
	defer near.Close()
	c.mu.Lock()
	intact := c.intact
	c.mu.Unlock()
	far, err := new(net.Dialer).DialContext(intact, "tcp", address)
	if err != nil {
		return
	}
	defer context.AfterFunc(intact, func() { _ = far.Close() })()
	go func() {
		defer far.Close()
		_, _ = io.Copy(far, near)
	}()
	_, _ = io.Copy(near, far)
}

// Cut breaks the connections, and each new one until Mend.
func (c *Cable) Cut() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cut()
}

// Mend undoes Cut.
func (c *Cable) Mend() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.intact, c.cut = context.WithCancel(context.Background())
}
