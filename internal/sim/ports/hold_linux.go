package ports

import (
	"net"
	"net/netip"
	"syscall"
)

// hold binds a socket that never listens. It allows reuse only once it is bound, so that it cannot
// join another reservation. Go's listeners allow reuse too, and so can bind beside it.
func hold(address netip.AddrPort) (release func(), err error) {
	socket, err := syscall.Socket(family(address.Addr()), syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	release = func() { _ = syscall.Close(socket) }
	if err = syscall.Bind(socket, socketAddress(address)); err == nil {
		err = syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	}
	if err != nil {
		release()
		return nil, err
	}
	return release, nil
}

func family(ip netip.Addr) int {
	if ip.Is4() {
		return syscall.AF_INET
	}
	return syscall.AF_INET6
}

func socketAddress(address netip.AddrPort) syscall.Sockaddr {
	ip, port := address.Addr(), int(address.Port())
	if ip.Is4() {
		return &syscall.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	wide := &syscall.SockaddrInet6{Addr: ip.As16(), Port: port}
	if ip.Zone() != "" {
		if device, err := net.InterfaceByName(ip.Zone()); err == nil { // else Bind fails
			wide.ZoneId = uint32(device.Index)
		}
	}
	return wide
}
