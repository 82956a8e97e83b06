package fleet

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/lora"
)

// EmbeddedConfig configures a NATS server inside the router.
type EmbeddedConfig struct {
	Listen   string // empty keeps it inside the process
	StoreDir string
	Cluster  string
	// Salvage is given what could be read of the cluster's registry, if that is found damaged. The registry then starts empty.
	Salvage func(records []lora.Record, damage string)
	Token   func() string // what agents must present; nil admits all
	TLS     *tls.Config
	Log     *zap.Logger
}

// Embedded is a running NATS server with JetStream.
type Embedded struct {
	server   *server.Server
	store    *embeddedStore
	ownToken string
	token    func() string
}

// StartEmbedded returns once the server takes connections.
func StartEmbedded(config EmbeddedConfig) (*Embedded, error) {
	e := &Embedded{ownToken: rand.Text(), token: config.Token}
	options := &server.Options{
		ServerName: "kvrouter", NoSigs: true, DontListen: config.Listen == "",
		JetStream: true, StoreDir: config.StoreDir,
		SyncAlways:                 true, // JetStream holds only what operators changed, which must survive a kill
		CustomClientAuthentication: e,
	}
	if config.Listen != "" {
		host, port, err := net.SplitHostPort(config.Listen)
		if err == nil {
			options.Port, err = strconv.Atoi(port)
		}
		if err != nil {
			return nil, fmt.Errorf("%q is not an address; write HOST:PORT", config.Listen)
		}
		options.Host, options.TLSConfig = host, config.TLS
		if options.Port == 0 {
			options.Port = server.RANDOM_PORT
		}
	}
	var err error
	if e.server, err = server.NewServer(options); err != nil {
		return nil, err
	}
	log := &serverLog{SugaredLogger: config.Log.Named("nats").Sugar(), fatal: make(chan error, 1)}
	e.server.SetLogger(log, false, false)
	e.store = &embeddedStore{server: e.server, dir: config.StoreDir, cluster: config.Cluster, salvage: config.Salvage, log: config.Log}
	err = e.store.open(func() error {
		e.server.Start()
		return e.awaitStart(log.fatal)
	})
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Embedded) awaitStart(fatal <-chan error) error {
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		ready := e.server.ReadyForConnections(50 * time.Millisecond)
		select {
		case err := <-fatal:
			return err
		default:
		}
		if ready {
			return nil
		}
	}
	return errors.New("the embedded NATS server did not start within a minute")
}

// Check implements server.Authentication. It reads the token each time, so that it can be rotated.
func (e *Embedded) Check(client server.ClientAuthentication) bool {
	given := sha256.Sum256([]byte(client.GetOpts().Token))
	matches := func(token string) bool {
		wanted := sha256.Sum256([]byte(token))
		return token != "" && subtle.ConstantTimeCompare(given[:], wanted[:]) == 1
	}
	return e.token == nil || matches(e.ownToken) || matches(e.token())
}

// Address is where agents can connect, or "" if the server does not listen.
func (e *Embedded) Address() string {
	if address := e.server.Addr(); address != nil {
		return address.String()
	}
	return ""
}

// Close stops the server.
func (e *Embedded) Close() {
	e.store.stop()
	e.server.Shutdown()
	e.server.WaitForShutdown()
}

// serverLog passes the server's warnings on, and turns its fatal errors into ours.
type serverLog struct {
	*zap.SugaredLogger
	fatal chan error
}

func (l *serverLog) Noticef(format string, args ...any) { l.SugaredLogger.Debugf(format, args...) }
func (l *serverLog) Debugf(string, ...any)              {}
func (l *serverLog) Tracef(string, ...any)              {}

func (l *serverLog) Fatalf(format string, args ...any) {
	select {
	case l.fatal <- fmt.Errorf(format, args...):
	default:
	}
}
