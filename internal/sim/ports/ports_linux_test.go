package ports

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
)

func TestAReservedPortIsItsServersAloneAndRefusesWhileThatIsDown(t *testing.T) {
	const count = 3
	first, release, err := Reserve("127.0.0.1", count)
	if err != nil {
		t.Fatal(err)
	}
	defer release()
	for port := first; port < first+count; port++ {
		address := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uint16(port))
		for range 2 {
			server, err := net.Listen("tcp", address.String())
			if err != nil {
				t.Fatal(err)
			}
			_ = server.Close()
			if _, err := net.Dial("tcp", address.String()); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("a connection to the stopped server gave %v", err)
			}
			if _, err := hold(address); !errors.Is(err, syscall.EADDRINUSE) {
				t.Errorf("a second reservation of its port gave %v", err)
			}
		}
	}
}

// Without reservations, dozens of these listeners would get one of the ports.
func TestNoListenerIsGivenAReservedPort(t *testing.T) {
	reserved := map[int]bool{}
	for range 200 {
		port, release, err := Reserve("127.0.0.1", 1)
		if err != nil {
			t.Fatal(err)
		}
		defer release()
		reserved[port] = true
	}
	for range 5000 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		if _ = listener.Close(); reserved[listener.Addr().(*net.TCPAddr).Port] {
			t.Fatalf("%v was given away", listener.Addr())
		}
	}
}
