//go:build unix

package direct

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// scripted is a server whose connections the test answers by hand.
type scripted struct {
	*Transport
	t        *testing.T
	listener net.Listener
	dials    atomic.Int64
}

func newScripted(t *testing.T, idleTimeout time.Duration) *scripted {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := &scripted{t: t, listener: listener}
	s.Transport = New(&http.Transport{
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			s.dials.Add(1)
			return new(net.Dialer).DialContext(ctx, network, address)
		},
		MaxIdleConnsPerHost: 4, IdleConnTimeout: idleTimeout, MaxResponseHeaderBytes: 8 << 10,
	})
	t.Cleanup(func() { listener.Close(); s.CloseIdleConnections() })
	return s
}

// answer gives the next connection's first request these bytes, and then yields the connection.
func (s *scripted) answer(text string) <-chan net.Conn {
	answered := make(chan net.Conn, 1)
	go func() {
		conn, err := s.listener.Accept()
		if err != nil {
			return
		}
		s.t.Cleanup(func() { conn.Close() })
		if request, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			_, _ = io.Copy(io.Discard, request.Body)
			_, _ = io.WriteString(conn, text)
		}
		answered <- conn
	}()
	return answered
}

func post(ctx context.Context, transport http.RoundTripper, url, body string) (*http.Response, error) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(body))
	return transport.RoundTrip(request)
}

func (s *scripted) url() string { return "http://" + s.listener.Addr().String() }

func whole(ctx context.Context, transport http.RoundTripper, url, body string) string {
	response, err := post(ctx, transport, url, body)
	if err != nil {
		return "failed"
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	return fmt.Sprintf("%d %s %v", response.StatusCode, text, err)
}

func awaitHangUp(t *testing.T, conn net.Conn) {
	t.Helper()
	_ = conn.SetReadDeadline(time.Now().Add(time.Minute))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the server was not hung up on: %v", err)
	}
}

const (
	hello       = "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
	streamStart = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n"
)

func TestCallersShareConnectionsButNeverAnswers(t *testing.T) {
	echo := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		_, _ = w.Write(body) // chunked once it is long
	}))
	defer echo.Close()
	s := newScripted(t, time.Hour)
	var callers sync.WaitGroup
	for caller := range 4 {
		callers.Go(func() {
			for i := range 30 {
				body := strings.Repeat(fmt.Sprint(caller, i), 1+i*i*10)
				if whole(t.Context(), s, echo.URL, body) != "200 "+body+" <nil>" {
					t.Errorf("caller %d got another answer to request %d", caller, i)
				}
			}
		})
	}
	if callers.Wait(); s.dials.Load() > 4 {
		t.Errorf("4 callers took %d connections", s.dials.Load())
	}
	if large := strings.Repeat("x", maxBodyBytes+1); whole(t.Context(), s, echo.URL, large) != "200 "+large+" <nil>" {
		t.Error("a large body did not come back")
	}
}

func TestOddAnswers(t *testing.T) {
	for answer, want := range map[string]string{
		"HTTP/1.1 103 Early Hints\r\n\r\n" + hello: "200 hello <nil>",
		"HTTP/1.0 200 OK\r\n\r\nto the end":        "200 to the end <nil>",
		hello[:len(hello)-1]:                       "200 hell unexpected EOF",
		streamStart:                                "200 hello unexpected EOF",
		"":                                         "failed",
		"SSH-2.0\r\n":                              "failed",
		"HTTP/1.1 200 OK\r\nLong: " + strings.Repeat("x", 9000) + "\r\n\r\n": "failed",
		strings.Repeat("HTTP/1.1 100 Continue\r\n\r\n", 400) + hello:         "failed",
	} {
		s := newScripted(t, time.Hour)
		answered := s.answer(answer)
		go func() { (<-answered).Close() }()
		if got := whole(t.Context(), s, s.url(), "{}"); got != want {
			t.Errorf("%.60q gave %q, want %q", answer, got, want)
		}
	}
}

func TestARefusalThatCutsTheRequestShortIsStillRead(t *testing.T) {
	refuser := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) }))
	defer refuser.Close()
	if got := whole(t.Context(), newScripted(t, time.Hour), refuser.URL, strings.Repeat("x", maxBodyBytes)); got != "401  <nil>" {
		t.Errorf("got %q", got)
	}
}

func TestAConnectionThatTheServerHasSpoiltIsNotUsedAgain(t *testing.T) {
	for name, c := range map[string]struct {
		answer string
		idle   func(net.Conn)
	}{
		"closed":         {hello, func(conn net.Conn) { conn.Close() }},
		"late bytes":     {hello, func(conn net.Conn) { _, _ = io.WriteString(conn, "HTTP/1.1 408 Timeout\r\n\r\n") }},
		"extra bytes":    {answer: hello + hello},
		"says it closes": {answer: strings.Replace(hello, "OK", "OK\r\nConnection: close", 1)},
	} {
		s := newScripted(t, time.Hour)
		answered := s.answer(c.answer)
		whole(t.Context(), s, s.url(), "{}")
		if conn := <-answered; c.idle != nil {
			c.idle(conn)
			kept := s.idle[s.listener.Addr().String()][0].Conn
			raw, _ := kept.(*net.TCPConn).SyscallConn()
			_ = raw.Read(func(fd uintptr) bool { // waits until that has arrived, and leaves it there
				_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK)
				return !errors.Is(err, syscall.EAGAIN)
			})
		}
		s.answer(strings.Replace(hello, "hello", "again", 1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		if got := whole(ctx, s, s.url(), "{}"); got != "200 again <nil>" {
			t.Errorf("%s: the next request got %q", name, got)
		}
		cancel()
	}
}

func TestTheServerIsHungUpOnWhenTheCallerLeaves(t *testing.T) {
	s := newScripted(t, time.Hour)
	ctx, cancel := context.WithCancel(t.Context())
	silent, left := s.answer(""), make(chan string)
	go func() { left <- whole(ctx, s, s.url(), "{}") }()
	conn := <-silent
	if cancel(); <-left != "failed" {
		t.Error("a cancelled request was answered")
	}
	awaitHangUp(t, conn)

	streaming := s.answer(streamStart)
	response, err := post(t.Context(), s, s.url(), "{}")
	if err != nil {
		t.Fatal(err)
	}
	response.Body.Close()
	awaitHangUp(t, <-streaming)
}

func TestIdleConnectionsAreClosedInTime(t *testing.T) {
	s := newScripted(t, 10*time.Millisecond)
	for range 2 {
		answered := s.answer(hello)
		whole(t.Context(), s, s.url(), "{}")
		awaitHangUp(t, <-answered)
	}
}
