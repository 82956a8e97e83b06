package zmq

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The bytes below are written out from RFC 23, not built by the code under test.
var (
	peerGreeting = "\xff\x00\x00\x00\x00\x00\x00\x00\x01\x7f\x03\x01NULL" + strings.Repeat("\x00", 48)
	pubHello     = peerGreeting + "\x04\x19\x05READY\x0bSocket-Type\x00\x00\x00\x03PUB"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func closeLater(t testing.TB, c io.Closer) { t.Cleanup(func() { _ = c.Close() }) }

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// scriptedPeer sends script to its first client, and hands over that socket.
func scriptedPeer(t *testing.T, script string) (endpoint string, accepted <-chan net.Conn) {
	listener := must(new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0"))
	closeLater(t, listener)
	sockets := make(chan net.Conn, 1)
	go func() {
		if socket, err := listener.Accept(); err == nil {
			context.AfterFunc(t.Context(), func() { _ = socket.Close() })
			_, _ = io.WriteString(socket, script)
			sockets <- socket
		}
	}()
	return endpointOf(listener.Addr()), sockets
}

func subscribed(t testing.TB, endpoint string) *Conn {
	t.Helper()
	c, err := Subscribe(t.Context(), endpoint)
	if err != nil {
		t.Fatal(err)
	}
	closeLater(t, c)
	return c
}

func expect(t *testing.T, c *Conn, want ...string) {
	t.Helper()
	frames, err := c.Receive()
	var got []string
	for _, frame := range frames {
		got = append(got, string(frame))
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("received %.40q, %v; want %.40q", got, err, want)
	}
	Recycle(frames)
}

func TestMessagesArriveWholeAndInOrderOnEveryTransport(t *testing.T) {
	for name, endpoint := range map[string]string{
		"ipv4": "tcp://127.0.0.1:*", "ipv6": "tcp://[::1]:0", "ipc": "ipc://" + filepath.Join(t.TempDir(), "s"),
	} {
		t.Run(name, func(t *testing.T) {
			p, err := ListenPublisher(endpoint)
			if err != nil && name == "ipv6" {
				t.Skip("no IPv6 loopback:", err)
			}
			closeLater(t, must(p, err))
			c := subscribed(t, p.Endpoint())
			eventually(t, "the subscription arrives", func() bool { return p.Subscribers() == 1 })
			sizes := []int{0, 1, 255, 256, firstAllocation, firstAllocation + 1, 3 << 20, minRecycledBytes}
			payload := strings.Repeat("0123456789a", 300_000)
			for _, size := range sizes {
				p.Publish(nil, []byte("sequence"), []byte(payload[size%11:][:size]))
			}
			for _, size := range sizes {
				expect(t, c, "", "sequence", payload[size%11:][:size])
			}
			_ = p.Close()
			if _, err := c.Receive(); !errors.Is(err, io.EOF) {
				t.Errorf("after the publisher closed: %v, want EOF", err)
			}
		})
	}
}

func TestPublisherSendsOnlySubscribedTopics(t *testing.T) {
	p := must(ListenPublisher("tcp://127.0.0.1:0"))
	closeLater(t, p)
	c := must(dial(t.Context(), p.Endpoint(), socketSub))
	closeLater(t, c)
	_ = c.Send([]byte("\x01kv"))
	eventually(t, "the subscription arrives", func() bool { return p.Subscribers() == 1 })
	p.Publish([]byte("load"), []byte("1"))
	p.Publish([]byte("kv@a"), []byte("2"))
	expect(t, c, "kv@a", "2")
	_ = c.Send([]byte("\x00kv"))
	eventually(t, "the subscription is cancelled", func() bool { return p.Subscribers() == 0 })
}

func TestRouterRepliesToThePeerThatAsked(t *testing.T) {
	r := must(ListenRouter("tcp://127.0.0.1:0", func(request [][]byte, reply func(...[]byte) error) {
		_ = reply(request...)
		_ = reply(nil, []byte("end"))
	}))
	closeLater(t, r)
	for _, name := range []string{"a", "b"} {
		c := must(DialDealer(t.Context(), r.Endpoint()))
		closeLater(t, c)
		_ = c.Send(nil, []byte(name))
		expect(t, c, "", name)
		expect(t, c, "", "end")
	}
}

func TestHeartbeatsAreAnsweredAndNeverDelivered(t *testing.T) {
	const ping = "\x04\x09\x04PING\x00\x0aid"
	endpoint, accepted := scriptedPeer(t, pubHello+ping+"\x04\x04\x03NEW"+"\x01\x01a"+ping+"\x00\x01b")
	expect(t, subscribed(t, endpoint), "a", "b")
	want := "\x04\x19\x05READY\x0bSocket-Type\x00\x00\x00\x03SUB" + "\x00\x01\x01" + strings.Repeat("\x04\x07\x04PONGid", 2)
	got := make([]byte, 64+len(want))
	if _, err := io.ReadFull(<-accepted, got); err != nil || string(got[64:]) != want {
		t.Errorf("the peer read %q, %v; want %q", got[64:], err, want)
	}
}

func TestFailedHandshakesNameTheCause(t *testing.T) {
	for cause, script := range map[string]string{
		"not a ZeroMQ socket": "HTTP/1.1 400 Bad Request\r\n\r\n",
		"older than 3.0":      peerGreeting[:10] + "\x01",
		`"CURVE" security`:    strings.Replace(peerGreeting, "NULL\x00", "CURVE", 1),
		`a "ROUTER" socket`:   peerGreeting + "\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06ROUTER",
		"no socket type":      peerGreeting + "\x04\x0c\x05READY\x01a\xff\xff\xff\xff",
		"not a READY":         peerGreeting + "\x00\x01a",
		`refused: "no"`:       peerGreeting + "\x04\x09\x05ERROR\x02no",
	} {
		endpoint, _ := scriptedPeer(t, script)
		if _, err := Subscribe(t.Context(), endpoint); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want a protocol error with %q", err, cause)
		}
	}
}

func TestBadEndpointsAreRefusedBeforeDialing(t *testing.T) {
	for _, endpoint := range []string{"", "localhost:5557", "tcp://localhost", "tcp://:5557", "tcp://*:5557", "tcp://::1:5557", "inproc://a", "ipc://"} {
		if _, _, err := dialAddress(endpoint); err == nil || !strings.Contains(err.Error(), endpoint) {
			t.Errorf("%q: got %v, want an error that names it", endpoint, err)
		}
	}
}

func TestContextEndsAHandshakeWithASilentPeer(t *testing.T) {
	endpoint, accepted := scriptedPeer(t, "")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = io.ReadFull(<-accepted, make([]byte, 64))
		cancel()
	}()
	if _, err := Subscribe(ctx, endpoint); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
}

func TestCorruptFramesAreErrors(t *testing.T) {
	for script, want := range map[string]error{
		"\x02\xff\xff\xff\xff\xff\xff\xff\xff":             ErrTooLarge,
		"\x02\x00\x00\x00\x00\x04\x00\x00\x01":             ErrTooLarge,
		"\x06\x00\x00\x00\x00\x00\x01\x00\x01":             ErrTooLarge,
		strings.Repeat("\x01\x00", MaxFrames) + "\x00\x00": ErrTooLarge,
		"\x80\x00": ErrProtocol,
		"\x04\x00": ErrProtocol,
	} {
		endpoint, _ := scriptedPeer(t, pubHello+script)
		if _, err := subscribed(t, endpoint).Receive(); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", script, err, want)
		}
	}
}

func TestDeadlineIsHarmlessOnlyBetweenMessages(t *testing.T) {
	endpoint, accepted := scriptedPeer(t, pubHello)
	c := subscribed(t, endpoint)
	_ = c.SetDeadline(time.Now())
	if _, err := c.Receive(); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("idle: got %v, want a timeout", err)
	}
	_ = c.SetDeadline(time.Time{})
	_, _ = io.WriteString(<-accepted, "\x00\x02ok\x00\x05ha")
	expect(t, c, "ok")
	_ = c.SetDeadline(time.Now())
	for range 2 {
		if _, err := c.Receive(); !errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("inside a message: got %v, want it cut short", err)
		}
	}
}

// tape is a socket that plays fixed bytes and records what is written.
type tape struct {
	net.Conn
	in  io.Reader
	out bytes.Buffer
}

func (s *tape) Read(b []byte) (int, error)  { return s.in.Read(b) }
func (s *tape) Write(b []byte) (int, error) { return s.out.Write(b) }

// FuzzReceive checks that no input panics or passes the bounds, and that what
// is received survives being sent again.
func FuzzReceive(f *testing.F) {
	const limit = 300
	long := "\x03" + string(binary.BigEndian.AppendUint64(nil, 256)) + strings.Repeat("x", 256)
	for _, seed := range []string{"\x01\x00\x01\x01s\x00\x02hi", "\x04\x07\x04PING\x00\x00", long + "\x00\x00", long + long + "\x00\x00"} {
		f.Add([]byte(pubHello + seed))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		c := newConn(&tape{in: bytes.NewReader(stream)}, limit)
		if c.handshake(socketSub) != nil {
			return
		}
		for frames, err := c.Receive(); err == nil; frames, err = c.Receive() {
			if len(frames) > MaxFrames || len(bytes.Join(frames, nil)) > limit {
				t.Fatalf("a message passed the bounds: %q", frames)
			}
			loop := &tape{}
			loop.in = &loop.out
			echo := newConn(loop, limit)
			_ = echo.Send(frames...)
			if again, err := echo.Receive(); err != nil || !reflect.DeepEqual(again, frames) {
				t.Fatalf("%q came back as %q, %v", frames, again, err)
			}
		}
	})
}
