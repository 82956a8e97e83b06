// Package direct is an HTTP/1.1 transport that does all its work on the caller's goroutine.
//
// http.Transport hands each request to two other goroutines, and sends it in three or more
// writes. This one sends it in one, and leaves TLS and large bodies to an http.Transport.
// A Transport is safe for concurrent use; a response's body belongs to one goroutine.
package direct

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"
)

// maxBodyBytes bounds the copy that a single write takes.
const maxBodyBytes = 1 << 20

// Transport implements http.RoundTripper.
type Transport struct {
	general *http.Transport

	mu      sync.Mutex
	idle    map[string][]*connection // by address, oldest first
	sweeper *time.Timer              // nil while nothing is idle
}

// New returns a Transport with general's DialContext, MaxIdleConnsPerHost,
// IdleConnTimeout and MaxResponseHeaderBytes, all of which must be set.
func New(general *http.Transport) *Transport {
	return &Transport{general: general, idle: map[string][]*connection{}}
}

type connection struct {
	net.Conn
	address   string
	source    io.LimitedReader // limited while headers are read
	reader    *bufio.Reader
	idleSince time.Time
}

// RoundTrip implements http.RoundTripper. It never sends a request twice.
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if !canTellIfQuiet || request.URL.Scheme != "http" || request.ContentLength <= 0 || request.ContentLength > maxBodyBytes {
		return t.general.RoundTrip(request)
	}
	c, err := t.connect(request.Context(), net.JoinHostPort(request.URL.Hostname(), cmp.Or(request.URL.Port(), "80")))
	if err != nil {
		request.Body.Close()
		return nil, err
	}
	b := &body{transport: t, connection: c, unwatch: context.AfterFunc(request.Context(), func() { c.Close() })}
	response, wroteAll, err := c.exchange(request, t.general.MaxResponseHeaderBytes)
	if err != nil {
		b.Close()
		return nil, cmp.Or(context.Cause(request.Context()), err)
	}
	b.source, b.reusable, response.Body = response.Body, wroteAll && !response.Close, b
	return response, nil
}

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c *connection) exchange(request *http.Request, headerBytes int64) (response *http.Response, wroteAll bool, err error) {
	whole := buffers.Get().(*bytes.Buffer)
	if err := request.Write(whole); err != nil {
		return nil, false, err
	}
	// A server may refuse a request and hang up before it has all of it, so a failed write may yet have an answer.
	_, writeErr := c.Write(whole.Bytes())
	whole.Reset()
	buffers.Put(whole)

	c.source.N = headerBytes
	for response == nil || response.StatusCode < http.StatusOK {
		if response, err = http.ReadResponse(c.reader, request); err != nil { //nolint:bodyclose // an interim response has none
			return nil, false, cmp.Or(writeErr, err)
		}
	}
	c.source.N = math.MaxInt64
	return response, writeErr == nil, nil
}

// body gives its connection back once it has been read to its end.
type body struct {
	transport  *Transport
	connection *connection // nil once it is given back or closed
	source     io.Reader
	reusable   bool
	unwatch    func() bool
	err        error
}

func (b *body) Read(p []byte) (n int, err error) {
	if b.connection == nil {
		return 0, cmp.Or(b.err, http.ErrBodyReadAfterClose)
	}
	if n, b.err = b.source.Read(p); errors.Is(b.err, io.EOF) && b.reusable && b.connection.reader.Buffered() == 0 && b.unwatch() {
		b.transport.keep(b.connection)
		b.connection = nil
	}
	return n, b.err
}

// Close does not wait for the rest, since hanging up is how an engine is told to stop.
func (b *body) Close() error {
	if c := b.connection; c != nil {
		b.unwatch()
		b.connection = nil
		c.Close()
	}
	return nil
}

func (t *Transport) connect(ctx context.Context, address string) (*connection, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	for c := t.takeNewest(address); c != nil; c = t.takeNewest(address) {
		if time.Since(c.idleSince) < t.general.IdleConnTimeout && isQuiet(c.Conn) {
			return c, nil
		}
		c.Close()
	}
	conn, err := t.general.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &connection{Conn: conn, address: address, source: io.LimitedReader{R: conn}}
	c.reader = bufio.NewReader(&c.source)
	return c, nil
}

func (t *Transport) takeNewest(address string) *connection {
	t.mu.Lock()
	defer t.mu.Unlock()
	idle := t.idle[address]
	if len(idle) == 0 {
		return nil
	}
	t.idle[address] = idle[:len(idle)-1]
	return idle[len(idle)-1]
}

func (t *Transport) keep(c *connection) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.idle[c.address]) >= t.general.MaxIdleConnsPerHost {
		c.Close()
		return
	}
	c.idleSince, t.idle[c.address] = time.Now(), append(t.idle[c.address], c)
	if t.sweeper == nil {
		t.sweeper = time.AfterFunc(t.general.IdleConnTimeout, func() { t.closeIdleFor(t.general.IdleConnTimeout) })
	}
}

// CloseIdleConnections closes its own, and the general transport's.
func (t *Transport) CloseIdleConnections() {
	t.closeIdleFor(0)
	t.general.CloseIdleConnections()
}

func (t *Transport) closeIdleFor(age time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for address, idle := range t.idle {
		for len(idle) > 0 && time.Since(idle[0].idleSince) >= age {
			idle[0].Close()
			idle = idle[1:]
		}
		if t.idle[address] = slices.Clone(idle); len(idle) == 0 {
			delete(t.idle, address)
		}
	}
	switch {
	case t.sweeper == nil:
	case len(t.idle) > 0:
		t.sweeper.Reset(t.general.IdleConnTimeout)
	default:
		t.sweeper.Stop()
		t.sweeper = nil
	}
}
