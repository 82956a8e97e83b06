// Package ports reserves TCP ports for a server that will stop and start again.
//
// A port that is merely closed may be given to the next listener or connection on the machine, and
// the old server's clients then reach a stranger. On Linux a reserved port is given only to a
// listener that asks for it by number, and refuses connections while it has none. Other systems
// cannot share a port in that way, so there a reservation only finds ports that are free now.
package ports

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
)

// Reserve picks count consecutive free ports on a host, and returns the first. They stay reserved
// until release, which any goroutine may call, and more than once.
func Reserve(host string, count int) (first int, release func(), err error) {
	for range 50 {
		if first, release, err = try(host, count); !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	if err != nil {
		return 0, nil, fmt.Errorf("finding %d free ports on %q: %w", count, host, err)
	}
	return first, release, nil
}

// try starts at a port that the system picks, and takes all or none.
func try(host string, count int) (first int, release func(), err error) {
	probe, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return 0, nil, err
	}
	start, err := netip.ParseAddrPort(probe.Addr().String())
	if err = errors.Join(err, probe.Close()); err != nil {
		return 0, nil, err
	}
	var releases []func()
	release = sync.OnceFunc(func() {
		for _, release := range releases {
			release()
		}
	})
	for i := range uint16(count) {
		port := start.Port() + i
		if port < start.Port() { // it has run past the last port
			release()
			return 0, nil, syscall.EADDRINUSE
		}
		one, err := hold(netip.AddrPortFrom(start.Addr(), port))
		if err != nil {
			release()
			return 0, nil, err
		}
		releases = append(releases, one)
	}
	return int(start.Port()), release, nil
}
