// Package app puts the parts together into a running router or agent.
//
// It holds the options, the wiring and the order of start and stop, and no logic
// of routing. The methods of a started Router or Agent are safe for concurrent use.
package app

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/fleet"
	"github.com/kvrouter/kvrouter/internal/intake"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/rawsocket"
)

// NewLogger returns the logger that the options ask for, on standard error.
func (o *CommonOptions) NewLogger() (*zap.Logger, error) {
	config := zap.NewProductionConfig()
	config.Encoding, config.DisableCaller, config.DisableStacktrace = o.LogFormat, true, true
	config.EncoderConfig.EncodeTime = zapcore.ISO8601TimeEncoder
	config.EncoderConfig.EncodeDuration = zapcore.StringDurationEncoder
	if err := config.Level.UnmarshalText([]byte(o.LogLevel)); err != nil {
		return nil, err
	}
	return config.Build()
}

// process is what a router and an agent both have.
type process struct {
	options *CommonOptions
	log     *zap.Logger

	stateDir  string
	engines   *engineTransports
	natsToken *access.Secret
	conn      *fleet.Conn
	sources   *lora.Sources
	files     *lora.FileStore

	failed    chan error
	undo      []func() // run in reverse by close
	closeOnce sync.Once
}

func flagError(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("--%s: %w", flag, err)
}

func (p *process) open(options *CommonOptions, log *zap.Logger) (err error) {
	p.options, p.log, p.failed = options, log, make(chan error, 1)
	options.warnOfConfig(log)
	if err := fleet.CheckCluster(options.Cluster); err != nil {
		return flagError("cluster", err)
	}
	if p.natsToken, err = access.LoadSecret(options.NATSTokenFile, log); err != nil {
		return flagError("nats-token-file", err)
	}
	if p.engines, err = newEngineTransports(options, log); err != nil {
		return err
	}
	p.onClose(p.engines.close)
	if err := p.openStateDir(); err != nil {
		return flagError("state-dir", err)
	}
	p.sources, err = lora.NewSources(lora.SourceConfig{
		AllowPickle: options.LoraAllowPickle, InstanceMetadata: options.LoraInstanceMetadata,
		MaxBytes: int64(options.LoraMaxBytes), Roots: options.LoraRoot,
	})
	if err != nil {
		return err
	}
	dir := options.LoraDir
	if dir == "" {
		dir = filepath.Join(p.stateDir, "adapters")
	}
	if dir, err = filepath.Abs(dir); err != nil { // the engine has another working directory
		return flagError("lora-dir", err)
	}
	p.files = lora.NewFileStore(dir, p.sources, int64(options.LoraStoreBytes))
	return nil
}

func (p *process) openStateDir() (err error) {
	p.stateDir = p.options.StateDir
	if p.stateDir != "" {
		return os.MkdirAll(p.stateDir, 0o755)
	}
	if p.stateDir, err = os.MkdirTemp("", "kvrouter-"); err != nil {
		return fmt.Errorf("none is given, and a temporary folder cannot be made: %w", err)
	}
	p.onClose(func() { _ = os.RemoveAll(p.stateDir) }) // the system clears what is left

	return os.Chmod(p.stateDir, 0o711) // an engine under another user reads adapters from it
}

func (p *process) connect(name string, embedded *fleet.Embedded) error {
	o := p.options
	config := fleet.Config{URL: o.NATS, Embedded: embedded, Cluster: o.Cluster, Name: name, CredentialsFile: o.NATSCreds, Log: p.log}
	if p.natsToken != nil {
		config.Token = p.natsToken.Value
	}
	var err error
	if config.TLS, err = access.ClientTLS(o.NATSCA); err != nil {
		return flagError("nats-ca", err)
	}
	p.conn, err = fleet.Connect(config)
	if unread, isFile := errors.AsType[*os.PathError](err); isFile {
		return flagError("nats-creds", unread)
	} else if err != nil {
		return flagError("nats", err)
	}
	p.onClose(p.conn.Close)
	return nil
}

// run keeps a task going until the process closes, and then waits for it.
func (p *process) run(task func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { task(ctx) })
	p.onClose(func() {
		cancel()
		running.Wait()
	})
}

func (p *process) listen(flag, address string) (net.Listener, error) {
	if address == "" { // which to net.Listen means every interface
		return nil, fmt.Errorf("--%s is empty; give a free HOST:PORT", flag)
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--%s %s: %w; give a free HOST:PORT", flag, address, err)
	}
	p.onClose(func() { _ = listener.Close() }) // its server has usually closed it
	return listener, nil
}

func (p *process) serveHTTP(listener net.Listener, handler http.Handler, config *tls.Config) *http.Server {
	// No read or write timeout: either would cut a long healthy stream. Handlers set their own.
	server := &http.Server{
		Handler: handler, TLSConfig: config.Clone(), ErrorLog: zap.NewStdLog(p.log.Named("http")),
		ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 10 * time.Minute, MaxHeaderBytes: 256 << 10,
	}
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	listener = intake.LimitHeaders(server, rawsocket.Listener(listener))
	p.serve(func() error {
		if config != nil {
			return server.ServeTLS(listener, "", "")
		}
		return server.Serve(listener)
	}, func() { _ = server.Close() })
	return server
}

func (p *process) serve(serve func() error, stop func()) {
	p.run(func(context.Context) {
		if err := serve(); err != nil && !errors.Is(err, http.ErrServerClosed) {
			p.fail(err)
		}
	})
	p.onClose(stop)
}

func (p *process) fail(err error) {
	select {
	case p.failed <- err:
	default:
	}
}

// Failed yields the error of a part that has stopped by itself.
func (p *process) Failed() <-chan error { return p.failed }

func (p *process) onClose(undo func()) { p.undo = append(p.undo, undo) }

// Close stops every part at once, in the reverse order of their start.
func (p *process) Close() {
	p.closeOnce.Do(func() {
		for _, undo := range slices.Backward(p.undo) {
			undo()
		}
	})
}
