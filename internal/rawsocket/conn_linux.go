//go:build amd64 || arm64

package rawsocket

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"unsafe"
)

// The garbage collector cannot stop a goroutine that is in a RawSyscall, so each call copies no more than this.
const maxCallBytes = 256 << 10

type rawConn struct {
	*net.TCPConn
	raw     syscall.RawConn
	in, out transfer
}

// A transfer is one direction's call in progress. It is kept here because a closure would be allocated for each call.
type transfer struct {
	mu    sync.Mutex
	data  []byte
	done  int
	errno syscall.Errno
	try   func(fd uintptr) (finished bool)
}

func wrap(conn net.Conn) net.Conn {
	tcp, isTCP := conn.(*net.TCPConn)
	if !isTCP {
		return conn
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return conn
	}
	c := &rawConn{TCPConn: tcp, raw: raw}
	c.in.try, c.out.try = c.in.receive, c.out.send
	return c
}

func (c *rawConn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return c.TCPConn.Read(p)
	}
	n, err := c.run("read", &c.in, c.raw.Read, p)
	if err == nil && n == 0 {
		return 0, io.EOF
	}
	return n, err
}

func (c *rawConn) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return c.TCPConn.Write(p)
	}
	return c.run("write", &c.out, c.raw.Write, p)
}

// run has whenReady try a transfer of p until it has finished.
func (c *rawConn) run(op string, t *transfer, whenReady func(func(fd uintptr) bool) error, p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.data, t.done, t.errno = p, 0, 0
	waitErr := whenReady(t.try)
	t.data = nil
	return t.done, c.failure(op, t.errno, waitErr)
}

// failure returns the error that a net.TCPConn would, since net/http and others judge by its Op.
func (c *rawConn) failure(op string, errno syscall.Errno, waitErr error) error {
	cause := errors.Unwrap(waitErr)
	if errno != 0 {
		cause = os.NewSyscallError(op, errno)
	}
	if cause == nil {
		return waitErr
	}
	return &net.OpError{Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: cause}
}

// receive and send use the socket's own calls, which skip the checks that read and write make for files.
func (t *transfer) receive(fd uintptr) (finished bool) {
	return t.call(syscall.SYS_RECVFROM, fd, 0) != syscall.EAGAIN
}

func (t *transfer) send(fd uintptr) (finished bool) {
	for t.done < len(t.data) && t.errno == 0 {
		if t.call(syscall.SYS_SENDTO, fd, syscall.MSG_NOSIGNAL) == syscall.EAGAIN {
			return false
		}
	}
	return true
}

func (t *transfer) call(trap, fd, flags uintptr) syscall.Errno {
	for rest := t.data[t.done:min(len(t.data), t.done+maxCallBytes)]; ; {
		n, _, errno := syscall.RawSyscall6(trap, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)), flags, 0, 0)
		switch errno {
		case syscall.EINTR:
			continue
		case 0:
			t.done += int(n)
		case syscall.EAGAIN:
		default:
			t.errno = errno
		}
		return errno
	}
}

func peek(fd uintptr) error {
	var first [1]byte
	return (&transfer{data: first[:]}).call(syscall.SYS_RECVFROM, fd, syscall.MSG_PEEK)
}
