// Package sim is a simulated inference worker. It serves the HTTP routes and
// KV events of vLLM, SGLang, TensorRT-LLM or a plain OpenAI server from a model
// of their scheduler and prefix cache, and it can be made to fail.
//
// It must not import the router's engine dialects or hash with package block:
// it is what they are tested against. It does share the router's tokenizer.
//
// A Server is safe for concurrent use.
package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/ports"
)

// Server is a simulated worker. Its addresses, faults and record of requests
// outlive a restart; all else belongs to its current process.
type Server struct {
	config  Config
	prompts promptEncoder
	words   vocabulary
	seed    uint64
	host    string
	// releases give up the ports that the worker picked, which stay its own while it is down.
	releases []func()

	lifecycle sync.Mutex // held while a process starts or stops, or its sockets change
	process   atomic.Pointer[process]
	faults    atomic.Pointer[faultState]
	hold      atomic.Pointer[hold]
	record    record
}

// ErrListen says that Config.Listen cannot be used.
var ErrListen = errors.New("cannot listen")

// Start starts a worker. It is ready when Start returns.
func Start(config Config) (*Server, error) {
	s := &Server{config: config.withDefaults(), seed: rand.Uint64()}
	if err := s.config.check(); err != nil {
		return nil, fmt.Errorf("simulated worker: %w", err)
	}
	encoder, err := loadEncoder(&s.config)
	if err != nil {
		return nil, fmt.Errorf("simulated worker: %w", err)
	}
	s.words = newVocabulary(encoder)
	s.prompts = promptEncoder{encoder, s.config.Engine, s.Faults, s.words.openings[0].tokens[0]}
	s.faults.Store(&faultState{config.Faults, make(chan struct{})})
	if err = s.pickPorts(); err == nil {
		err = s.launch()
	}
	if err != nil {
		s.releasePorts()
		return nil, fmt.Errorf("simulated worker: %w", err)
	}
	return s, nil
}

// pickPorts settles the ports that the config leaves open.
func (s *Server) pickPorts() error {
	address, err := net.ResolveTCPAddr("tcp", s.config.Listen)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrListen, err)
	}
	host, _, _ := net.SplitHostPort(address.String())
	pick := func(port *int, count int) error {
		if *port != 0 {
			return nil
		}
		first, release, err := ports.Reserve(host, count)
		if err == nil {
			*port, s.releases = first, append(s.releases, release)
		}
		return err
	}
	err = pick(&address.Port, 1)
	if s.config.PeerTier {
		err = cmp.Or(err, pick(&s.config.PeerPort, s.config.Ranks))
	}
	if s.config.Listen = address.String(); err != nil || !s.config.usesZMQ() {
		return err
	}
	return cmp.Or(pick(&s.config.EventsPort, s.config.Ranks), pick(&s.config.ReplayPort, s.config.Ranks))
}

func (s *Server) releasePorts() {
	for _, release := range s.releases {
		release()
	}
}

// launch starts a process.
func (s *Server) launch() error {
	var listener net.Listener
	err := s.bind(func() (err error) {
		listener, err = new(net.ListenConfig).Listen(context.Background(), "tcp", s.config.Listen)
		return err
	})
	if err != nil {
		return fmt.Errorf("%w: %w", ErrListen, err)
	}
	if s.process.Load() == nil { // an empty host has only now become an address
		s.config.Listen = listener.Addr().String()
		s.host, _, _ = net.SplitHostPort(s.config.Listen)
	}
	p := newProcess(s)
	err = p.applySocketFaults()
	if err == nil && s.config.PeerTier {
		err = p.startPeerTiers()
	}
	if err != nil {
		p.stop()
		return errors.Join(err, listener.Close())
	}
	s.process.Store(p)
	p.routines.Go(func() { _ = p.web.Serve(listener) })
	return nil
}

// bind is patient after the first start, when a port that was just given up may be lent to some
// outgoing connection, or be open in a child process that is about to start, for a moment.
func (s *Server) bind(try func() error) error {
	err := try()
	for attempts := 100; err != nil && attempts > 0 && s.process.Load() != nil; attempts-- {
		time.Sleep(20 * time.Millisecond)
		err = try()
	}
	return err
}

// socketAddresses returns a rank's endpoints, each empty if it has no such socket.
func (s *Server) socketAddresses(rank int, faults Faults) (events, replay string) {
	if !s.config.usesZMQ() || faults.EventsOff {
		return "", ""
	}
	events = "tcp://" + net.JoinHostPort(s.host, strconv.Itoa(s.config.EventsPort+rank))
	if !faults.NoReplay {
		replay = "tcp://" + net.JoinHostPort(s.host, strconv.Itoa(s.config.ReplayPort+rank))
	}
	return events, replay
}

// URL returns the base URL of the HTTP routes.
func (s *Server) URL() string { return "http://" + s.config.Listen }

// Model returns the name of the base model.
func (s *Server) Model() string { return s.config.Model }

// Spec returns the value of --worker that describes this worker in full.
func (s *Server) Spec() string {
	spec := s.URL()
	events, replay := s.socketAddresses(0, s.Faults())
	for _, part := range [][2]string{{"name", s.config.Name}, {"engine", s.config.Engine}, {"role", string(s.config.Role)}, {"events", events}, {"replay", replay}} {
		if part[1] != "" {
			spec += "," + part[0] + "=" + part[1]
		}
	}
	if s.config.PeerTier {
		spec += ",peer=" + s.peerAddress(0)
	}
	return spec
}

// Kill ends the worker as a crash would: open streams break off, and its ports
// refuse connections until Restart.
func (s *Server) Kill() {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	s.process.Load().stop()
}

// Restart kills the worker if it runs, and starts it on the same addresses with
// an empty cache, event sequences from 0 and only the adapters of its Config.
func (s *Server) Restart() error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	s.process.Load().stop()
	return s.launch()
}

// Shutdown stops accepting connections, lets open requests finish until ctx
// ends, and then closes the worker. It returns ctx's error if it cut any short.
func (s *Server) Shutdown(ctx context.Context) error {
	return errors.Join(s.process.Load().web.Shutdown(ctx), s.Close())
}

// Close kills the worker for good, and gives up its ports. It is safe to call more than once.
func (s *Server) Close() error {
	s.Kill()
	s.releasePorts()
	return nil
}
