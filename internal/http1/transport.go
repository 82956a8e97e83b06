// Package http1 sends a request and reads its response on the caller's goroutine.
//
// An http.Transport gives each connection two goroutines of its own and hands every request between the three,
// which costs a relay more than its system calls do. The wire format here is still net/http's.
//
// A Transport is safe for concurrent use. A response's body belongs to one goroutine; the request's context ends it from another.
package http1

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"unicode"
)

// maxBodyBytes is the most that is sent before listening for an answer.
const maxBodyBytes = 1 << 20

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
	response, reusable, err := c.exchange(request, t.standard.MaxResponseHeaderBytes)
	if err != nil {
		return nil, body.finish(err)
	}
	body.content, body.reusable, response.Body = response.Body, reusable, body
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
	return newConn(socket, address), nil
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
