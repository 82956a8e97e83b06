//go:build !linux || !(amd64 || arm64)

package rawsocket

import (
	"net"
	"syscall"
)

func wrap(conn net.Conn) net.Conn { return conn }

func peek(fd uintptr) error {
	_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
	return err
}
