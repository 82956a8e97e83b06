package sim

import (
	"context"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// process is one run of the engine.
type process struct {
	*Server
	started   time.Time
	ranks     []*rank
	adapters  *adapters
	responses responseStore
	connector connector
	probes    atomic.Int64

	web      *http.Server
	cancel   context.CancelFunc
	alive    context.Context
	handlers sync.RWMutex // each handler reads it, so that stop can wait for them
	routines sync.WaitGroup
}

func newProcess(s *Server) *process {
	p := &process{Server: s, started: time.Now(), adapters: newAdapters(s)}
	p.alive, p.cancel = context.WithCancel(context.Background())
	for index := range s.config.Ranks {
		p.ranks = append(p.ranks, newRank(p, index))
	}
	p.web = &http.Server{
		Handler:           p.routes(),
		BaseContext:       func(net.Listener) context.Context { return p.alive },
		ReadHeaderTimeout: time.Minute,
		IdleTimeout:       2 * time.Minute,
	}
	return p
}

// stop cuts every connection without a goodbye, and waits for the goroutines.
func (p *process) stop() {
	if p.alive.Err() != nil {
		return
	}
	for _, r := range p.ranks {
		_ = r.feed.setSockets("", "")
		if r.peers != nil {
			r.peers.stop()
		}
	}
	_ = p.web.Close()
	p.cancel()
	p.handlers.Lock()
	defer p.handlers.Unlock()
	for _, r := range p.ranks {
		r.stop()
	}
	p.routines.Wait()
}

func (p *process) applySocketFaults() error {
	for _, r := range p.ranks {
		if err := p.bind(func() error { return r.feed.setSockets(p.socketAddresses(r.index, p.Faults())) }); err != nil {
			return err
		}
	}
	return nil
}
