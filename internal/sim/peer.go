package sim

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	maxPeerLinks  = 128
	lookUpTimeout = 8 * time.Second // after which vLLM computes what it had asked a peer for
	// A pull crosses a link of 25 GB/s.
	pullSetup, pullToken = 15 * time.Millisecond, 5200 * time.Nanosecond
)

// peerTier is one rank's end of vLLM's peer-to-peer offloading. As there, a source serves only from its host tier,
// the first request between two ranks only opens their link, and whatever does not arrive is computed.
type peerTier struct {
	process *process
	rank    *rank
	address string
	run     string // tells this process from an earlier one at the address
	server  *http.Server
	client  *http.Client
	pulled  atomic.Int64 // tokens

	mu    sync.Mutex
	links map[string]string // from a peer's address to its run
}

type peerLookUp struct {
	From, To, Run string
	Prompt        core.Prompt
	First         int // block
}

type peerAnswer struct {
	Run    string
	Blocks int
}

func (s *Server) peerAddress(rank int) string {
	return net.JoinHostPort(s.host, strconv.Itoa(s.config.PeerPort+rank))
}

func (p *process) startPeerTiers() error {
	for _, r := range p.ranks {
		t := &peerTier{process: p, rank: r, address: p.peerAddress(r.index), run: newID(""), links: map[string]string{}}
		t.client = &http.Client{Transport: &http.Transport{}, Timeout: lookUpTimeout}
		t.server = &http.Server{Handler: t, ReadHeaderTimeout: time.Minute}
		var listener net.Listener
		err := p.bind(func() (err error) {
			listener, err = new(net.ListenConfig).Listen(p.alive, "tcp", t.address)
			return err
		})
		if err != nil {
			return err
		}
		r.peers = t
		p.routines.Go(func() { _ = t.server.Serve(listener) })
	}
	return nil
}

func (t *peerTier) stop() {
	_ = t.server.Close()
	t.client.CloseIdleConnections()
}

// link opens the link to a peer, and reports whether it was open already.
func (t *peerTier) link(address, run string) (wasOpen bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	known, exists := t.links[address]
	if exists || len(t.links) < maxPeerLinks {
		t.links[address] = run
	}
	return known == run
}

// ServeHTTP answers a peer. vLLM's peers never link if one knows the other by another name than its own.
func (t *peerTier) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var lookUp peerLookUp
	err := json.UnmarshalRead(http.MaxBytesReader(w, r.Body, maxBodyBytes), &lookUp)
	if err != nil || lookUp.To != t.address || min(lookUp.First, lookUp.Prompt.Length) < 0 {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	answer := peerAnswer{Run: t.run}
	if t.link(lookUp.From, lookUp.Run) && t.process.hangWhile(r.Context(), func(f Faults) bool { return f.HangPeers }) {
		t.rank.do(func(time.Duration) { answer.Blocks = t.rank.engine.OnHost(lookUp.Prompt, lookUp.First) })
	}
	_, _ = w.Write(marshal(answer))
}

// pull copies what it can of a prompt from the source that a request names, if any.
func (t *peerTier) pull(ctx context.Context, body fields, prompt core.Prompt) {
	var params struct {
		Source struct {
			ID   string `json:"kv_request_id"`
			Host string `json:"remote_host"`
			Port int    `json:"remote_port"`
		} `json:"remote_kv_source"`
	}
	if body.read("kv_transfer_params", &params) != nil || params.Source.ID == "" {
		return
	}
	prompt.Tokens = prompt.Tokens[:prompt.Length]
	lookUp := peerLookUp{From: t.address, To: net.JoinHostPort(params.Source.Host, strconv.Itoa(params.Source.Port)), Run: t.run, Prompt: prompt}
	t.rank.do(func(time.Duration) { lookUp.First = t.rank.engine.Lacks(prompt) })
	answer, err := t.ask(ctx, &lookUp)
	if err != nil || !t.link(lookUp.To, answer.Run) || answer.Blocks == 0 {
		return
	}
	tokens := answer.Blocks * t.process.config.BlockSize
	select {
	case <-time.After(time.Duration(float64(pullSetup+time.Duration(tokens)*pullToken) / t.rank.speedup)):
		t.rank.do(func(now time.Duration) { t.rank.engine.Receive(now, prompt, lookUp.First, answer.Blocks) })
		t.pulled.Add(int64(tokens))
	case <-ctx.Done():
	}
}

func (t *peerTier) ask(ctx context.Context, lookUp *peerLookUp) (answer peerAnswer, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+lookUp.To, bytes.NewReader(marshal(lookUp)))
	if err != nil {
		return answer, err
	}
	response, err := t.client.Do(request)
	if err != nil {
		return answer, err
	}
	err = json.UnmarshalRead(response.Body, &answer)
	return answer, errors.Join(err, response.Body.Close())
}

// Pulled returns how many tokens the worker has copied from its peers since the last restart.
func (s *Server) Pulled() (tokens int) {
	for _, r := range s.process.Load().ranks {
		if r.peers != nil {
			tokens += int(r.peers.pulled.Load())
		}
	}
	return tokens
}
