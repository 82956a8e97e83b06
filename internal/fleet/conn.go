// Package fleet carries everything that agents and routers say to each other over NATS.
//
// All of it but the adapter registry is core NATS, and may be lost: the readers
// notice gaps and ask for snapshots. Subjects hold only ids of our own making,
// never a user's text. Every type here is safe for concurrent use.
package fleet

import (
	"context"
	"crypto/tls"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
)

const (
	writeTimeout  = 5 * time.Second
	reconnectWait = 250 * time.Millisecond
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

// Conn is a connection to NATS that reconnects by itself, and never makes a publisher wait.
type Conn struct {
	config Config
	log    *zap.Logger
	outbox *outbox

	open      context.Context // ends at Close
	setClosed context.CancelFunc

	client atomic.Pointer[nats.Conn] // replaced when it gives up
	// The client's own answers to these wait while it is stuck in a write.
	connected  atomic.Bool
	maxPayload atomic.Int64
	// soleRouter takes the reports of agents, if no other process can be connected.
	soleRouter atomic.Pointer[func(*fleetpb.Report)]

	mu            sync.Mutex // orders changes to the fields above too; publishers never take it
	subscriptions map[*subscription]bool
	callbacks     map[*func()]bool // from onConnect

	complaints rate.Sometimes
}

// Connect tries each server once, and then goes on in the background. It fails only for a bad configuration.
func Connect(config Config) (*Conn, error) {
	if err := CheckCluster(config.Cluster); err != nil {
		return nil, err
	}
	c := &Conn{
		config: config, log: config.Log, outbox: newOutbox(),
		subscriptions: map[*subscription]bool{}, callbacks: map[*func()]bool{}, complaints: rate.Sometimes{Interval: 30 * time.Second},
	}
	c.open, c.setClosed = context.WithCancel(context.Background())
	c.maxPayload.Store(maxMessageBytes)
	if err := c.dial(); err != nil {
		return nil, withoutURL(err)
	}
	warnOfUnknownSchemes(config.URL, c.log)
	go c.send()
	return c, nil
}

// dial makes a client, and gives it the subscriptions of the one before.
func (c *Conn) dial() error {
	client, err := nats.Connect(c.config.URL, c.options()...)
	if err != nil {
		return err
	}
	c.mu.Lock()
	c.client.Store(client)
	for s := range c.subscriptions {
		_ = s.attach(client) // the last client took the same subject
	}
	if c.open.Err() != nil {
		client.Close()
	}
	c.mu.Unlock()
	c.notifyConnected()
	return nil
}

// redial replaces a client that has closed itself. It does that, and never reconnects, at any
// error from the server that it does not know, such as a max_payload that a reload has lowered.
func (c *Conn) redial(gone *nats.Conn) {
	c.noteState()
	c.log.Warn("NATS ended the connection; making a new one", zap.Error(gone.LastError()))
	for {
		select {
		case <-c.open.Done():
			return
		case <-time.After(reconnectWait):
		}
		err := c.dial()
		if err == nil {
			return
		}
		c.complainUnreachable(err)
	}
}

func (c *Conn) options() []nats.Option {
	config := &c.config
	connected := func(*nats.Conn) {
		c.log.Info("NATS connected")
		c.notifyConnected()
	}
	options := []nats.Option{
		nats.Name(config.Name),
		nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(reconnectWait), nats.ReconnectJitter(reconnectWait, time.Second),
		nats.ReconnectBufSize(-1), // what was said during an outage is stale after it
		nats.PingInterval(3 * time.Second), nats.MaxPingsOutstanding(3),
		nats.FlusherTimeout(writeTimeout), nats.ReconnectOnFlusherError(), // a failed write can lose a subscription
		nats.NoCallbacksAfterClientClose(),
		nats.SyncQueueLen(2048), // chunks of a snapshot; the default allocates 512 KiB for each that is fetched
		nats.ConnectHandler(connected), nats.ReconnectHandler(connected), nats.ClosedHandler(c.redial),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			c.noteState()
			c.log.Warn("NATS connection lost; serving goes on", zap.Error(err))
		}),
		nats.ReconnectErrHandler(func(_ *nats.Conn, err error) { c.complainUnreachable(err) }),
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

// noteState reads and stores under one lock, so that an older reading never replaces a newer one.
func (c *Conn) noteState() {
	c.mu.Lock()
	defer c.mu.Unlock()
	client := c.client.Load()
	if client == nil {
		return // the first dial has not stored the client yet, and calls this again when it has
	}
	if limit := client.MaxPayload(); limit > 0 {
		c.maxPayload.Store(min(limit, maxMessageBytes))
	}
	c.connected.Store(client.IsConnected())
}

func (c *Conn) notifyConnected() {
	c.noteState()
	if !c.Connected() {
		return
	}
	c.mu.Lock()
	callbacks := slices.Collect(maps.Keys(c.callbacks))
	c.mu.Unlock()
	for _, callback := range callbacks {
		(*callback)()
	}
}

// onConnect calls callback at each connection from now on, until cancel is called.
func (c *Conn) onConnect(callback func()) (cancel func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.callbacks[&callback] = true
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.callbacks, &callback)
	}
}

func (c *Conn) complain(message string, err error, fields ...zap.Field) {
	c.complaints.Do(func() { c.log.Warn(message, append(fields, zap.Error(err))...) })
}

// Connected reports whether NATS is reachable.
func (c *Conn) Connected() bool { return c.connected.Load() }

// Close sends what is waiting, for a few seconds at most, and disconnects.
func (c *Conn) Close() {
	c.outbox.close()
	select {
	case <-c.outbox.drained:
		if c.Connected() {
			_ = c.client.Load().FlushTimeout(time.Second) // routers cope with a lost goodbye
		}
	case <-time.After(writeTimeout):
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.setClosed()
	c.client.Load().Close()
	c.connected.Store(false)
}
