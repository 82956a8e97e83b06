//go:build unix

package direct

import (
	"errors"
	"net"
	"syscall"
)

const canTellIfQuiet = true

// isQuiet reports, without waiting, that the server has neither closed an idle connection nor sent anything on it.
func isQuiet(conn net.Conn) (quiet bool) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		_, err := syscall.Read(int(fd), make([]byte, 1))
		quiet = errors.Is(err, syscall.EAGAIN)
	}) == nil && quiet
}
