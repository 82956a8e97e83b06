package zmq

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"
)

const (
	maxPeers       = 1024
	maxTopics      = 256
	maxRequestSize = 64 << 10
	// highWaterMark is how many messages may wait for one subscriber.
	highWaterMark = 100_000
	replyTimeout  = 30 * time.Second
)

// acceptor owns a listening socket and a goroutine for each of its peers.
type acceptor struct {
	listener net.Listener
	stop     context.CancelFunc
	running  sync.WaitGroup
}

func listen(endpoint string, kind socketType, serve func(*Conn)) (*acceptor, error) {
	network, address, err := listenAddress(endpoint)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	config := net.ListenConfig{KeepAliveConfig: keepAlive}
	listener, err := config.Listen(ctx, network, address)
	if err != nil {
		stop()
		return nil, fmt.Errorf("zmq: bind %s: %w", endpoint, err)
	}
	a := &acceptor{listener: listener, stop: stop}
	a.running.Go(func() { a.accept(ctx, kind, serve) })
	return a, nil
}

func (a *acceptor) accept(ctx context.Context, kind socketType, serve func(*Conn)) {
	peers := make(chan struct{}, maxPeers)
	for {
		peers <- struct{}{}
		socket, err := a.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors, most likely
			<-peers
			time.Sleep(10 * time.Millisecond)
			continue
		}
		a.running.Go(func() {
			defer func() { <-peers }()
			servePeer(ctx, socket, kind, serve)
		})
	}
}

func servePeer(ctx context.Context, socket net.Conn, kind socketType, serve func(*Conn)) {
	hangUp := func() { _ = socket.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	c := newConn(socket, maxRequestSize)
	_ = c.SetDeadline(time.Now().Add(handshakeTimeout))
	if c.handshake(kind) == nil && c.SetDeadline(time.Time{}) == nil {
		serve(c)
	}
}

// Endpoint returns the bound address, with the port that the system chose.
func (a *acceptor) Endpoint() string { return endpointOf(a.listener.Addr()) }

// Close unbinds the socket, drops its peers and waits for their goroutines.
func (a *acceptor) Close() error {
	err := a.listener.Close()
	a.stop()
	a.running.Wait()
	return err
}

// Router is a bound ROUTER socket.
type Router struct{ *acceptor }

// ListenRouter binds a ROUTER socket. It calls handle for each message, one at
// a time for a peer and concurrently across peers. The frames carry no routing
// id; instead, reply sends a message back to the same peer.
func ListenRouter(endpoint string, handle func(request [][]byte, reply func(frames ...[]byte) error)) (*Router, error) {
	a, err := listen(endpoint, socketRouter, func(c *Conn) {
		reply := func(frames ...[]byte) error {
			_ = c.socket.SetWriteDeadline(time.Now().Add(replyTimeout))
			defer func() { _ = c.socket.SetWriteDeadline(time.Time{}) }()
			return c.Send(frames...)
		}
		for {
			request, err := c.Receive()
			if err != nil {
				return
			}
			handle(request, reply)
		}
	})
	if err != nil {
		return nil, err
	}
	return &Router{a}, nil
}

// Publisher is a bound PUB socket. It is safe for concurrent use.
type Publisher struct {
	*acceptor

	mu          sync.Mutex
	subscribers map[*subscriber]struct{}
}

// subscriber's topics and queue are guarded by the Publisher's mutex.
type subscriber struct {
	topics [][]byte
	queue  [][][]byte
	wake   chan struct{}
}

// ListenPublisher binds a PUB socket. The host may be *, and the port * or 0.
func ListenPublisher(endpoint string) (*Publisher, error) {
	p := &Publisher{subscribers: map[*subscriber]struct{}{}}
	a, err := listen(endpoint, socketPub, p.serve)
	if err != nil {
		return nil, err
	}
	p.acceptor = a
	return p, nil
}

// Publish queues a message for every peer that has subscribed to a prefix of
// its topic. It never blocks: as in libzmq, a peer that is too far behind
// loses the message. The frames must not change afterwards.
func (p *Publisher) Publish(topic []byte, frames ...[]byte) {
	message := append([][]byte{topic}, frames...)
	matches := func(prefix []byte) bool { return bytes.HasPrefix(topic, prefix) }
	p.mu.Lock()
	defer p.mu.Unlock()
	for s := range p.subscribers {
		if len(s.queue) >= highWaterMark || !slices.ContainsFunc(s.topics, matches) {
			continue
		}
		s.queue = append(s.queue, message)
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

// Subscribers counts the peers whose subscription has arrived. Until it has,
// a peer misses what is published.
func (p *Publisher) Subscribers() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	count := 0
	for s := range p.subscribers {
		if len(s.topics) > 0 {
			count++
		}
	}
	return count
}

func (p *Publisher) serve(c *Conn) {
	s := &subscriber{wake: make(chan struct{}, 1)}
	p.mu.Lock()
	p.subscribers[s] = struct{}{}
	p.mu.Unlock()

	var sending sync.WaitGroup
	sending.Go(func() { p.drain(s, c) })
	for {
		frames, err := c.Receive()
		if err != nil {
			break
		}
		p.changeSubscription(s, frames[0])
	}

	p.mu.Lock()
	delete(p.subscribers, s)
	p.mu.Unlock()
	close(s.wake)
	_ = c.Close()
	sending.Wait()
}

func (p *Publisher) changeSubscription(s *subscriber, frame []byte) {
	if len(frame) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	mark, topic := frame[0], frame[1:]
	at := slices.IndexFunc(s.topics, func(t []byte) bool { return bytes.Equal(t, topic) })
	switch {
	case mark == subscribeMark && at < 0 && len(s.topics) < maxTopics:
		s.topics = append(s.topics, topic)
	case mark == cancelMark && at >= 0:
		s.topics = slices.Delete(s.topics, at, at+1)
	}
}

func (p *Publisher) drain(s *subscriber, c *Conn) {
	for range s.wake {
		p.mu.Lock()
		queue := s.queue
		s.queue = nil
		p.mu.Unlock()
		for _, message := range queue {
			if c.Send(message...) != nil {
				_ = c.Close()
				return
			}
		}
	}
}
