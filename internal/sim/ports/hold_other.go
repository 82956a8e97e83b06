//go:build !linux

package ports

import (
	"net"
	"net/netip"
)

// hold only checks that the port is free.
func hold(address netip.AddrPort) (release func(), err error) {
	listener, err := net.Listen("tcp", address.String())
	if err != nil {
		return nil, err
	}
	return func() {}, listener.Close()
}
