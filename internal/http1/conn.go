package http1

import (
	"bufio"
	"cmp"
	"errors"
	"math"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/kvrouter/kvrouter/internal/rawsocket"
)

// earlyAnswerWait is how often a write that cannot go on looks for an answer.
const earlyAnswerWait = 500 * time.Millisecond

var errLongHeader = errors.New("the response's header is too long")

// A conn carries one request at a time.
type conn struct {
	socket      net.Conn
	address     string
	reader      *bufio.Reader
	readLimit   int64 // the bytes left for a response's header, and any 1xx responses before it
	writeFailed bool
}

func newConn(socket net.Conn, address string) *conn {
	c := &conn{socket: socket, address: address}
	c.reader = bufio.NewReader(c)
	return c
}

func (c *conn) close() { _ = c.socket.Close() } // it may be closed already

// exchange sends a request and reads its response's header. It reports whether another request may follow the body.
func (c *conn) exchange(request *http.Request, maxHeaderBytes int64) (response *http.Response, reusable bool, err error) {
	c.readLimit = maxHeaderBytes
	// A server may refuse a request and close before it has read all of it. Its answer still counts.
	sendErr := c.send(request)
	for response == nil || response.StatusCode < http.StatusOK {
		if response, err = http.ReadResponse(c.reader, request); err != nil {
			return nil, false, cmp.Or(sendErr, err)
		}
	}
	// The failed write has taken the connection's error, so a body that ends with the connection would look whole.
	if sendErr != nil && response.StatusCode < http.StatusMultipleChoices && response.ContentLength < 0 && response.TransferEncoding == nil {
		return nil, false, sendErr
	}
	c.readLimit = math.MaxInt64
	return response, sendErr == nil && !response.Close && !request.Close, nil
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
	if err != nil && (!c.writeFailed || c.isQuiet()) {
		c.close()
	}
	return err
}

func (c *conn) Read(p []byte) (int, error) {
	if c.readLimit <= 0 {
		return 0, errLongHeader
	}
	n, err := c.socket.Read(p)
	c.readLimit -= int64(n)
	return n, err
}

// Write gives up on a server that has refused the request and takes no more.
func (c *conn) Write(p []byte) (done int, err error) {
	for {
		_ = c.socket.SetWriteDeadline(time.Now().Add(earlyAnswerWait)) // fails only once the connection has
		n, err := c.socket.Write(p[done:])
		if done += n; !errors.Is(err, os.ErrDeadlineExceeded) || c.isRefused() {
			c.writeFailed = err != nil
			return done, err
		}
	}
}

// isRefused reports whether what the server has sent so far ends the request. After a 1xx or a 2xx it may still want the rest.
func (c *conn) isRefused() bool {
	for !c.isQuiet() {
		start, err := c.reader.Peek(len("HTTP/1.1 1"))
		if err != nil {
			return true
		}
		if class := start[len(start)-1]; class != '1' {
			return class != '2'
		}
		if _, err := http.ReadResponse(c.reader, nil); err != nil { //nolint:bodyclose // a 1xx has none
			return true
		}
	}
	return false
}

// isQuiet reports whether the connection is open and has nothing to be read.
func (c *conn) isQuiet() bool { return c.reader.Buffered() == 0 && rawsocket.IsQuiet(c.socket) }
