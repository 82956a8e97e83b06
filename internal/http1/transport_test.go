package http1

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/rawsocket"
)

const (
	interim = "HTTP/1.1 102 Processing\r\n\r\n"
	whole   = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type client struct {
	*Transport
	dials atomic.Int32
}

func newClient(t *testing.T, idleTimeout time.Duration) *client {
	c := new(client)
	c.Transport = New(&http.Transport{
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			c.dials.Add(1)
			return new(rawsocket.Dialer).DialContext(ctx, network, address)
		},
		IdleConnTimeout: idleTimeout, MaxIdleConnsPerHost: 4, MaxResponseHeaderBytes: 8 << 10,
	})
	t.Cleanup(c.CloseIdleConnections)
	return c
}

func (c *client) open(ctx context.Context, url, body string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	return c.RoundTrip(request)
}

func (c *client) post(ctx context.Context, url, body string) (string, error) {
	response, err := c.open(ctx, url, body)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return string(answer), err
}

func echo(w http.ResponseWriter, request *http.Request) {
	body, _ := io.ReadAll(request.Body)
	_, _ = w.Write(body)
}

// serveRaw gives each connection to answer once its request's header has come, and closes it afterwards.
func serveRaw(t *testing.T, answer func(net.Conn)) (url string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				if _, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
					answer(conn)
				}
			}()
		}
	}()
	return "http://" + listener.Addr().String()
}

func TestEachCallerGetsItsOwnAnswerOnFewConnections(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(echo))
	defer server.Close()
	c := newClient(t, time.Minute)
	var callers sync.WaitGroup
	for _, letter := range []string{"a", "b", "c", "d"} {
		callers.Go(func() {
			for _, size := range []int{0, 1, 4096, 65_000, 65_536, 70_000, maxBodyBytes, 3} {
				body := strings.Repeat(letter, size)
				if answer, err := c.post(t.Context(), server.URL, body); err != nil || answer != body {
					t.Errorf("%d bytes of %s came back as %.20q, %v", size, letter, answer, err)
				}
			}
		})
	}
	callers.Wait()
	if c.dials.Load() > 4 {
		t.Errorf("four callers opened %d connections", c.dials.Load())
	}
}

func TestTLSAndLargeBodiesAreCarriedToo(t *testing.T) {
	plain, secure := httptest.NewServer(http.HandlerFunc(echo)), httptest.NewTLSServer(http.HandlerFunc(echo))
	defer plain.Close()
	defer secure.Close()
	c := newClient(t, time.Minute)
	c.standard.TLSClientConfig = secure.Client().Transport.(*http.Transport).TLSClientConfig
	for url, size := range map[string]int{plain.URL: maxBodyBytes + 1, secure.URL: 5} {
		if answer, err := c.post(t.Context(), url, strings.Repeat("x", size)); err != nil || len(answer) != size {
			t.Errorf("%s echoed %d of %d bytes, %v", url, len(answer), size, err)
		}
	}
}

func TestAConnectionThatCannotServeAgainIsNotReused(t *testing.T) {
	for name, test := range map[string]struct {
		response  string
		afterward func(net.Conn)
	}{
		"closed while idle":       {whole, func(conn net.Conn) { conn.Close() }},
		"spoken to while idle":    {whole, func(conn net.Conn) { _, _ = io.WriteString(conn, "HTTP/1.1 408 Request Timeout\r\n\r\n") }},
		"more than was announced": {response: whole + whole},
		"told to close":           {response: "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok"},
	} {
		t.Run(name, func(t *testing.T) {
			served := make(chan net.Conn, 2)
			url := serveRaw(t, func(conn net.Conn) {
				_, _ = io.WriteString(conn, test.response)
				served <- conn
				<-t.Context().Done()
			})
			c := newClient(t, time.Minute)
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			_, err := c.post(ctx, url, "")
			must(t, err)
			if test.afterward != nil {
				idle := c.idle.byAddress[strings.TrimPrefix(url, "http://")][0].socket
				test.afterward(<-served)
				for rawsocket.IsQuiet(idle) {
					must(t, ctx.Err())
					runtime.Gosched()
				}
			}
			if answer, err := c.post(ctx, url, ""); err != nil || answer != "ok" || c.dials.Load() != 2 {
				t.Errorf("the next request got %q, %v, after %d connections", answer, err, c.dials.Load())
			}
		})
	}
}

func TestAnIdleConnectionIsClosedInTime(t *testing.T) {
	closed := make(chan struct{})
	url := serveRaw(t, func(conn net.Conn) {
		_, _ = io.WriteString(conn, "HTTP/1.1 204 No Content\r\n\r\n")
		_, _ = io.Copy(io.Discard, conn)
		close(closed)
	})
	_, err := newClient(t, time.Millisecond).post(t.Context(), url, "")
	must(t, err)
	<-closed
}

func TestOddResponses(t *testing.T) {
	for name, test := range map[string]struct{ response, answer, failure string }{
		"interim first":  {response: strings.Repeat(interim, 20) + whole, answer: "ok"},
		"ends at close":  {response: "HTTP/1.0 200 OK\r\n\r\nok", answer: "ok"},
		"only interim":   {response: strings.Repeat(interim, 1000), failure: "too long"},
		"nothing":        {failure: "unexpected EOF"},
		"cut in a chunk": {response: "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", answer: "ok", failure: "unexpected EOF"},
		"cut short":      {response: "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok", answer: "ok", failure: "unexpected EOF"},
		"long header":    {response: "HTTP/1.1 200 OK\r\nX: " + strings.Repeat("x", 20<<10) + "\r\n\r\n", failure: "too long"},
	} {
		t.Run(name, func(t *testing.T) {
			url := serveRaw(t, func(conn net.Conn) { _, _ = io.WriteString(conn, test.response) })
			answer, err := newClient(t, time.Minute).post(t.Context(), url, "")
			if answer != test.answer || !strings.Contains(fmt.Sprint(err), cmp.Or(test.failure, "<nil>")) {
				t.Errorf("got %q, %v; want %q, %q", answer, err, test.answer, test.failure)
			}
		})
	}
}

// narrowConn has too little room for a large body, and tells when a write has had to wait.
type narrowConn struct {
	*net.TCPConn
	stalled func()
}

func (c narrowConn) Write(p []byte) (int, error) {
	n, err := c.TCPConn.Write(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		c.stalled()
	}
	return n, err
}

func TestAServerThatSpeaksBeforeItHasReadTheBody(t *testing.T) {
	const refusal = "HTTP/1.1 413 Content Too Large\r\nContent-Length: 2\r\n\r\nno"
	for name, test := range map[string]struct {
		early, late, answer string // late is sent once the whole body has come; no answer means an error
		closes              bool
	}{
		"refuses and closes":                   {early: refusal, closes: true, answer: "no"},
		"refuses":                              {early: refusal, answer: "no"},
		"refuses after an interim":             {early: interim + refusal, answer: "no"},
		"sends an interim":                     {early: interim, late: whole, answer: "ok"},
		"begins its answer":                    {early: strings.TrimSuffix(whole, "ok"), late: "ok", answer: "ok"},
		"dies in an answer that has no length": {early: "HTTP/1.1 200 OK\r\n\r\no", closes: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stalled, stall := context.WithCancel(t.Context())
			defer stall()
			url := serveRaw(t, func(conn net.Conn) {
				_, _ = io.WriteString(conn, test.early)
				if test.late != "" {
					<-stalled.Done()
					_, _ = bufio.NewReader(conn).ReadBytes('.')
					_, _ = io.WriteString(conn, test.late)
				}
				if !test.closes {
					<-t.Context().Done()
				}
			})
			c := newClient(t, time.Minute)
			c.standard.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, address)
				if err != nil {
					return nil, err
				}
				tcp := conn.(*net.TCPConn)
				return narrowConn{tcp, stall}, tcp.SetWriteBuffer(64 << 10)
			}
			ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
			defer cancel()
			if answer, err := c.post(ctx, url, strings.Repeat("x", maxBodyBytes-1)+"."); (err != nil) != (test.answer == "") || answer != test.answer {
				t.Errorf("got %q, %v", answer, err)
			}
		})
	}
}

func TestAResponseWithoutABodyOrWithTrailersLeavesItsConnectionClean(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodHead {
			w.Header().Set("Content-Length", "5")
			return
		}
		w.Header().Set("Trailer", "Sum")
		echo(w, request)
		w.Header().Set("Sum", "1")
	}))
	defer server.Close()
	c := newClient(t, time.Minute)
	for _, test := range []struct{ method, body, sum string }{{http.MethodHead, "", ""}, {http.MethodPost, "a", "1"}, {http.MethodPost, "b", "1"}} {
		request, err := http.NewRequestWithContext(t.Context(), test.method, server.URL, strings.NewReader(test.body))
		must(t, err)
		response, err := c.RoundTrip(request)
		must(t, err)
		answer, err := io.ReadAll(response.Body)
		must(t, errors.Join(err, response.Body.Close()))
		if string(answer) != test.body || response.Trailer.Get("Sum") != test.sum || c.dials.Load() != 1 {
			t.Errorf("%v: got %q and %v, after %d connections", test, answer, response.Trailer, c.dials.Load())
		}
	}
}

func TestABodyShorterThanAnnouncedFailsAtOnce(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(echo))
	defer server.Close()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL, strings.NewReader("x"))
	must(t, err)
	request.ContentLength = 2
	_, err = newClient(t, time.Minute).RoundTrip(request) //nolint:bodyclose // there is no response
	if !strings.Contains(fmt.Sprint(err), "ContentLength=2") {
		t.Errorf("got %v", err)
	}
}

func TestGivingUpReachesTheServer(t *testing.T) {
	cause := errors.New("given up")
	for _, stage := range []string{"before the header", "in the body", "by closing the body"} {
		t.Run(stage, func(t *testing.T) {
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			closed := make(chan struct{})
			url := serveRaw(t, func(conn net.Conn) {
				if stage == "before the header" {
					cancel(cause)
				} else {
					_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
				}
				_, _ = io.Copy(io.Discard, conn)
				close(closed)
			})
			response, err := newClient(t, time.Minute).open(ctx, url, "")
			switch stage {
			case "in the body":
				must(t, err)
				go cancel(cause)
				_, err = io.ReadAll(response.Body)
			case "by closing the body":
				must(t, err)
				must(t, response.Body.Close())
			}
			if stage != "by closing the body" && !errors.Is(err, cause) {
				t.Errorf("got %v, and not the context's cause", err)
			}
			<-closed
		})
	}
}
