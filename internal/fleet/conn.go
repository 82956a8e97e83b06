// Package fleet carries everything that agents and routers say to each other over NATS.
//
// All of it but the adapter registry is core NATS, and may be lost: the readers
// notice gaps and ask for snapshots. Subjects hold only ids of our own making,
// never a user's text. Every type here is safe for concurrent use.
package fleet

import (
	"crypto/tls"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
)

const writeTimeout = 5 * time.Second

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
