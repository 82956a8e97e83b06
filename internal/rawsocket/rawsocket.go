// Package rawsocket makes the reads and writes of a TCP connection cheaper.
//
// Go tells its scheduler of each system call, in case the call blocks, and on a
// mostly idle process that wakes the runtime's monitor thread. A relay pays for this at
// every token. A socket's calls never block, so on Linux they use RawSyscall, which skips that.
// The monitor, which preempts long goroutines, still wakes for the next timer.
//
// A connection behaves as a net.TCPConn does, and is as safe for concurrent use.
package rawsocket

import (
	"context"
	"errors"
	"net"
	"syscall"
)

// Listener returns a listener whose connections use RawSyscall.
func Listener(plain net.Listener) net.Listener { return listener{plain} }

type listener struct{ net.Listener }

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return wrap(conn), nil
}

// Dialer is a net.Dialer whose connections use RawSyscall.
type Dialer struct{ net.Dialer }

// DialContext is net.Dialer's.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := d.Dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return wrap(conn), nil
}

// IsQuiet reports, without waiting, whether a TCP connection is open and has nothing to be read.
func IsQuiet(conn net.Conn) bool {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := socket.SyscallConn()
	quiet := false
	return err == nil && raw.Control(func(fd uintptr) { quiet = errors.Is(peek(fd), syscall.EAGAIN) }) == nil && quiet
}
