package intake

import (
	"bytes"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
)

const (
	freeHeaderBytes = 32 << 10
	bytesPerLine    = 96 // what a parsed header takes besides its text
	// bytesPerHeaderByte is what headers of many short lines take once they are parsed.
	bytesPerHeaderByte = 16
	headerBudgetBytes  = 64 << 20
)

// LimitHeaders bounds the large headers that have only partly arrived, which no handler can count or authenticate.
// A connection that goes past the bound is closed. The server must serve the listener that it returns.
func LimitHeaders(server *http.Server, listener net.Listener) net.Listener {
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if secure, ok := conn.(*tls.Conn); ok {
			conn = secure.NetConn()
		}
		c := conn.(*headerConn)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.awaitsHeaders, c.read = state == http.StateNew || state == http.StateIdle, 0
		c.share.Release()
	}
	return headerListener{listener, NewBudget(headerBudgetBytes)}
}

type headerListener struct {
	net.Listener
	budget *Budget
}

func (l headerListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &headerConn{Conn: conn, share: l.budget.NewShare("", 1)}, nil
}

type headerConn struct {
	net.Conn

	mu            sync.Mutex
	awaitsHeaders bool
	read          int
	share         Share
}

func (c *headerConn) Read(into []byte) (int, error) {
	n, err := c.Conn.Read(into)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.awaitsHeaders {
		return n, err
	}
	headers, _, _ := bytes.Cut(into[:n], []byte("\r\n\r\n")) // under TLS, no lines can be seen
	if c.read += n + bytesPerLine*bytes.Count(headers, []byte("\n")); c.read > freeHeaderBytes {
		if refusal := c.share.Take(bytesPerHeaderByte * int64(n)); refusal != nil {
			return 0, &net.OpError{Op: "read", Net: "tcp", Err: refusal} // which the server does not answer as a bad request
		}
	}
	return n, err
}

// CloseWrite lets the server send a refusal before it drops an unread body.
func (c *headerConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return nil
}
