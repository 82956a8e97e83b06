// Package fleet carries everything that agents and routers say to each other over NATS.
//
// All of it but the adapter registry is core NATS, and may be lost: the readers
// notice gaps and ask for snapshots. Subjects hold only ids of our own making,
// never a user's text. Every type here is safe for concurrent use.
package fleet

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/zeebo/xxh3"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/openai"
)

const (
	maxOutboxBytes = 32 << 20
	writeTimeout   = 5 * time.Second
	// Smaller messages than NATS allows keep one big update from delaying everyone's heartbeats.
	maxMessageBytes = 256 << 10
	// Room in a message for all but its keys.
	envelopeBytes = 512
)

// Config says how to reach NATS.
type Config struct {
	URL      string    // one or several, with commas
	Embedded *Embedded // used instead of URL
	Cluster  string    // keeps fleets on one NATS apart
	Name     string    // of the connection, for NATS's monitoring

	Token           func() string // may be nil
	CredentialsFile string
	TLS             *tls.Config // nil leaves it to the URL and the server

	Log *zap.Logger
}

// Conn is a connection to NATS that mends itself, and never makes a publisher wait.
type Conn struct {
	nats    *nats.Conn
	cluster string
	log     *zap.Logger

	// The client's own answers to these wait while it is stuck in a write.
	connected  atomic.Bool
	maxPayload atomic.Int64

	mu          sync.Mutex
	outbox      []*nats.Msg
	outboxBytes int
	wake        chan struct{}
	closed      bool
	drained     chan struct{}
	greetings   map[*func()]bool

	complaints rate.Sometimes
}

var clusterPattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,128}$`)

// CheckCluster refuses a name that could not be part of a subject.
func CheckCluster(name string) error {
	if !clusterPattern.MatchString(name) {
		return fmt.Errorf("%q is not a cluster name; use 1 to 128 letters, digits, - and _", name)
	}
	return nil
}

// Connect returns at once, and keeps trying in the background. It fails only for a bad configuration.
func Connect(config Config) (*Conn, error) {
	if err := CheckCluster(config.Cluster); err != nil {
		return nil, err
	}
	c := &Conn{
		cluster: config.Cluster, log: config.Log, greetings: map[*func()]bool{},
		wake: make(chan struct{}, 1), drained: make(chan struct{}), complaints: rate.Sometimes{Interval: 30 * time.Second},
	}
	c.maxPayload.Store(maxMessageBytes)
	var err error
	if c.nats, err = nats.Connect(config.URL, c.options(config)...); err != nil {
		return nil, err
	}
	c.noteState(c.nats)
	go c.send()
	return c, nil
}

func (c *Conn) options(config Config) []nats.Option {
	options := []nats.Option{
		nats.Name(config.Name),
		nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(250 * time.Millisecond), nats.ReconnectJitter(250*time.Millisecond, time.Second),
		nats.ReconnectBufSize(-1), // what was said during an outage is stale after it
		nats.PingInterval(3 * time.Second), nats.MaxPingsOutstanding(3), nats.FlusherTimeout(writeTimeout),
		nats.NoCallbacksAfterClientClose(),
		nats.ConnectHandler(c.greet), nats.ReconnectHandler(c.greet),
		nats.DisconnectErrHandler(func(conn *nats.Conn, err error) {
			c.noteState(conn)
			c.log.Warn("NATS connection lost; serving goes on", zap.Error(err))
		}),
		nats.ReconnectErrHandler(func(_ *nats.Conn, err error) { c.complain("NATS cannot be reached; still trying", err) }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { c.complain("NATS reports an error", err) }),
	}
	if config.Embedded != nil {
		return append(options, nats.InProcessServer(config.Embedded.server), nats.Token(config.Embedded.ownToken))
	}
	if config.Token != nil {
		options = append(options, nats.TokenHandler(config.Token))
	}
	if config.CredentialsFile != "" {
		options = append(options, nats.UserCredentials(config.CredentialsFile))
	}
	if config.TLS != nil {
		options = append(options, nats.Secure(config.TLS))
	}
	return options
}

func (c *Conn) noteState(conn *nats.Conn) {
	if limit := conn.MaxPayload(); limit > 0 {
		c.maxPayload.Store(min(limit, maxMessageBytes))
	}
	c.connected.Store(conn.IsConnected())
}

func (c *Conn) greet(conn *nats.Conn) {
	c.noteState(conn)
	c.log.Info("NATS connected")
	c.mu.Lock()
	var greetings []func()
	for greeting := range c.greetings {
		greetings = append(greetings, *greeting)
	}
	c.mu.Unlock()
	for _, greeting := range greetings {
		greeting()
	}
}

// onConnect calls greeting at each connection from now on, until cancel is called.
func (c *Conn) onConnect(greeting func()) (cancel func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.greetings[&greeting] = true
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.greetings, &greeting)
	}
}

func (c *Conn) complain(message string, err error) {
	c.complaints.Do(func() { c.log.Warn(message, zap.Error(err)) })
}

// Connected reports whether NATS is reachable.
func (c *Conn) Connected() bool { return c.connected.Load() }

// Registry returns the cluster's adapter registry.
func (c *Conn) Registry() *Registry { return OpenRegistry(c.nats, c.cluster, c.log) }

// Close sends what is waiting, for a few seconds at most, and disconnects.
func (c *Conn) Close() {
	c.mu.Lock()
	if !c.closed {
		c.closed = true
		close(c.wake)
	}
	c.mu.Unlock()
	select {
	case <-c.drained:
		if c.Connected() {
			_ = c.nats.FlushTimeout(time.Second) // a goodbye is a courtesy
		}
	case <-time.After(writeTimeout):
	}
	c.nats.Close()
	c.connected.Store(false)
}

func (c *Conn) subject(parts ...string) string {
	subject := "kvrouter." + c.cluster + ".v1"
	for _, part := range parts {
		subject += "." + part
	}
	return subject
}

// idSubject stands a hash in for an id, which may hold dots, spaces and wildcards.
func (c *Conn) idSubject(kind, id string) string {
	return c.subject(kind, strconv.FormatUint(xxh3.HashString(id), 36))
}

// maxKeys is how many keys fit in one message, if each change counts as 4 more.
func (c *Conn) maxKeys() int {
	return max((int(c.maxPayload.Load())-envelopeBytes)/8, 2*index.AnchorStride)
}

// publish queues a message, or drops it if NATS is away or too slow.
func (c *Conn) publish(subject string, message proto.Message) {
	if !c.Connected() {
		return
	}
	data, err := proto.Marshal(message)
	if err != nil {
		c.complain("a message cannot be encoded", err)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.outboxBytes > maxOutboxBytes {
		return
	}
	c.outbox, c.outboxBytes = append(c.outbox, &nats.Msg{Subject: subject, Data: data}), c.outboxBytes+len(data)+envelopeBytes
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *Conn) send() {
	defer close(c.drained)
	for open := true; open; {
		_, open = <-c.wake
		c.mu.Lock()
		messages := c.outbox
		c.outbox, c.outboxBytes = nil, 0
		c.mu.Unlock()
		for _, message := range messages {
			if err := c.nats.Publish(message.Subject, message.Data); errors.Is(err, nats.ErrMaxPayload) {
				c.complain("a message is too large for NATS; raise its max_payload",
					fmt.Errorf("%d bytes, against a limit of %d", len(message.Data), c.nats.MaxPayload()))
			}
		}
	}
}

func (c *Conn) request(ctx context.Context, subject string, request, reply proto.Message) error {
	if !c.Connected() {
		return errNotConnected
	}
	data, err := proto.Marshal(request)
	if err != nil {
		return err
	}
	answer, err := c.nats.RequestWithContext(ctx, subject, data)
	if err != nil {
		return err
	}
	return proto.Unmarshal(answer.Data, reply)
}

var errNotConnected = errors.New("NATS is not connected")

// subscribe hands each message to handle, in order. A panic costs that message only.
func subscribe[M any, P interface {
	*M
	proto.Message
}](c *Conn, subject string, handle func(message P, replyTo string)) (*nats.Subscription, error) {
	return c.nats.Subscribe(subject, func(raw *nats.Msg) {
		defer c.survive()
		message := P(new(M))
		if err := proto.Unmarshal(raw.Data, message); err != nil {
			c.complain("a message on NATS cannot be read", err)
			return
		}
		handle(message, raw.Reply)
	})
}

func (c *Conn) survive() {
	if fault := recover(); fault != nil {
		c.log.Error("panic while handling a NATS message", zap.Any("panic", fault), zap.Stack("stack"))
	}
}

// A lane runs slow handlers off a subscription's goroutine, a bounded number at a time.
type lane chan struct{}

func (l lane) start(c *Conn, work func()) (started bool) {
	select {
	case l <- struct{}{}:
	default:
		return false
	}
	go func() {
		defer func() { <-l }()
		defer c.survive()
		work()
	}()
	return true
}

func encodeRefusal(err error) *fleetpb.Refusal {
	if err == nil {
		return nil
	}
	refusal := openai.AsError(err)
	return &fleetpb.Refusal{Status: uint32(refusal.Status), Code: refusal.Code, Message: validText(refusal.Message)}
}

func decodeRefusal(refusal *fleetpb.Refusal) error {
	if refusal == nil {
		return nil
	}
	status := int(refusal.Status)
	if status < http.StatusBadRequest || status > 599 {
		status = http.StatusBadGateway
	}
	return &openai.Error{Status: status, Code: refusal.Code, Message: refusal.Message}
}

var errBusy = openai.Refuse(http.StatusServiceUnavailable, "busy", "too many calls are open; try again")
