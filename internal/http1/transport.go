// Package http1 sends a request and reads its response on the caller's goroutine.
//
// An http.Transport gives each connection two goroutines of its own and hands every request between the three,
// which costs a relay more than its system calls do. The wire format here is still net/http's.
//
// A Transport is safe for concurrent use. A response's body belongs to one goroutine; the request's context ends it from another.
package http1

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/kvrouter/kvrouter/internal/rawsocket"
)

const (
	// maxBodyBytes is the most that is sent before listening for an answer.
	maxBodyBytes = 1 << 20
	// earlyAnswerWait is how often a write that cannot go on looks for an answer.
	earlyAnswerWait = 500 * time.Millisecond
	// maxInterim bounds the 1xx responses before the real one.
	maxInterim = 8
)

var errLongHeader = errors.New("the response's header is too long")

// Transport is an http.RoundTripper.
type Transport struct {
	standard *http.Transport
	idle     idleConns
}

// New returns a Transport with the dialer and the limits of a standard one, which must set them all and use no proxy.
// That one still carries TLS and large bodies.
func New(standard *http.Transport) *Transport {
	return &Transport{standard: standard, idle: idleConns{timeout: standard.IdleConnTimeout, perHost: standard.MaxIdleConnsPerHost}}
}

// CloseIdleConnections is http.Transport's.
func (t *Transport) CloseIdleConnections() {
	t.idle.closeAll()
	t.standard.CloseIdleConnections()
}

// RoundTrip is http.Transport's, but never sends a request twice.
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	needsPunycode := strings.ContainsFunc(request.URL.Host, func(r rune) bool { return r > unicode.MaxASCII })
	if request.URL.Scheme != "http" || needsPunycode || request.ContentLength < 0 || request.ContentLength > maxBodyBytes {
		return t.standard.RoundTrip(request)
	}
	ctx := request.Context()
	c, err := t.connect(ctx, net.JoinHostPort(request.URL.Hostname(), cmp.Or(request.URL.Port(), "80")))
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close() // nothing was read from it
		}
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	body := &responseBody{ctx: ctx, conn: c, idle: &t.idle, stopWatching: context.AfterFunc(ctx, c.close)}
	// A server may refuse a request and close before it has read all of it. Its answer still counts.
	sendErr := c.send(request)
	response, err := c.receive(request, t.standard.MaxResponseHeaderBytes)
	if err != nil {
		return nil, body.finish(cmp.Or(sendErr, err))
	}
	body.content, body.reusable = response.Body, sendErr == nil && !response.Close && !request.Close
	response.Body = body
	return response, nil
}

func (t *Transport) connect(ctx context.Context, address string) (*conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if c := t.idle.take(address); c != nil {
		return c, nil
	}
	socket, err := t.standard.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &conn{socket: socket, address: address}
	c.reader = bufio.NewReader(c)
	return c, nil
}

type conn struct {
	socket      net.Conn
	address     string
	reader      *bufio.Reader
	readLimit   int64 // what is left of it
	writeFailed bool
}

func (c *conn) close() { _ = c.socket.Close() } // it may be closed already

func (c *conn) Read(p []byte) (int, error) {
	if c.readLimit <= 0 {
		return 0, errLongHeader
	}
	n, err := c.socket.Read(p)
	c.readLimit -= int64(n)
	return n, err
}

// Write gives up on a server that has answered and takes no more.
func (c *conn) Write(p []byte) (done int, err error) {
	for {
		_ = c.socket.SetWriteDeadline(time.Now().Add(earlyAnswerWait)) // fails only once the connection has
		n, err := c.socket.Write(p[done:])
		if done += n; !errors.Is(err, os.ErrDeadlineExceeded) || !rawsocket.IsQuiet(c.socket) {
			c.writeFailed = err != nil
			return done, err
		}
	}
}

// requestWriter hides its type from net/http, which would flush a bufio.Writer after the header, in a packet of its own.
type requestWriter struct{ *bufio.Writer }

var requestWriters = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 64<<10) }}

func (c *conn) send(request *http.Request) error {
	w := requestWriters.Get().(*bufio.Writer)
	w.Reset(c)
	err := request.Write(requestWriter{w})
	if err == nil {
		err = w.Flush()
	}
	w.Reset(nil)
	requestWriters.Put(w)
	// Unless it has answered already, the server would wait for the rest.
	if err != nil && (!c.writeFailed || rawsocket.IsQuiet(c.socket)) {
		c.close()
	}
	return err
}

func (c *conn) receive(request *http.Request, maxHeaderBytes int64) (*http.Response, error) {
	c.readLimit = maxHeaderBytes
	for range maxInterim {
		response, err := http.ReadResponse(c.reader, request)
		if err != nil || response.StatusCode >= http.StatusOK {
			c.readLimit = math.MaxInt64
			return response, err
		}
	}
	return nil, errors.New("the server sent only 1xx responses")
}

// responseBody holds a connection until the response has been read to its end, or closed.
type responseBody struct {
	ctx          context.Context
	conn         *conn
	idle         *idleConns
	stopWatching func() bool
	content      io.Reader
	reusable     bool
	err          error // set once the connection is no longer held
}

func (b *responseBody) Read(p []byte) (n int, err error) {
	if b.err != nil {
		return 0, b.err
	}
	if n, err = b.content.Read(p); err != nil {
		err = b.finish(err)
	}
	return n, err
}

// Close does not read the rest: closing the connection is what tells an engine to stop generating.
func (b *responseBody) Close() error {
	if b.err == nil {
		_ = b.finish(http.ErrBodyReadAfterClose)
	}
	return nil
}

func (b *responseBody) finish(err error) error {
	whole := errors.Is(err, io.EOF) && b.content != nil
	if b.stopWatching() && whole && b.reusable && b.conn.reader.Buffered() == 0 {
		b.idle.put(b.conn)
	} else {
		b.conn.close()
	}
	if b.err = err; !whole {
		b.err = cmp.Or(context.Cause(b.ctx), err)
	}
	return b.err
}
