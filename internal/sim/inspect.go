package sim

import (
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim/core"
)

const (
	maxRecordedRequests = 1024
	maxRecordedBytes    = 8 << 20
)

// Request is a POST as the worker received it. It must not be changed.
type Request struct {
	Path   string
	Header http.Header
	Body   []byte
}

// record is what a worker has been asked, across restarts.
type record struct {
	received, open, aborted   atomic.Int64
	transfers, wrongTransfers atomic.Int64

	mu     sync.Mutex
	recent []Request
	bytes  int
}

func (r *record) add(request Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(r.recent) >= maxRecordedRequests || len(r.recent) > 0 && r.bytes+len(request.Body) > maxRecordedBytes {
		r.bytes -= len(r.recent[0].Body)
		r.recent[0], r.recent = Request{}, r.recent[1:]
	}
	r.recent = append(r.recent, request)
	r.bytes += len(request.Body)
}

// Requests returns the latest POSTs, oldest first, but for polls for events.
// At most 1,024 are kept, and fewer if they are large.
func (s *Server) Requests() []Request {
	s.record.mu.Lock()
	defer s.record.mu.Unlock()
	return slices.Clone(s.record.recent)
}

// Stats counts a worker's inference requests, across restarts, and sums the
// state of its ranks since the last one.
type Stats struct {
	Received int // refused ones included
	Open     int // being answered or held
	Aborted  int // the client left, or the worker was killed, before the end

	// Of split requests: the KV that it has received, and the part of that which was of another prompt or scope.
	Transfers, WrongTransfers int
	// The KV that it holds for decode legs now, and that it has held in vain until a lease ran out.
	HeldTransfers, ExpiredTransfers int
	core.Stats
}

// Stats returns the worker's counts.
func (s *Server) Stats() Stats {
	stats := Stats{Received: int(s.record.received.Load()), Open: s.Open(), Aborted: int(s.record.aborted.Load())}
	stats.Transfers, stats.WrongTransfers = int(s.record.transfers.Load()), int(s.record.wrongTransfers.Load())
	stats.HeldTransfers, stats.ExpiredTransfers = s.process.Load().connector.counts()
	for _, r := range s.process.Load().ranks {
		part := r.stats()
		stats.Waiting += part.Waiting
		stats.Running += part.Running
		stats.TotalBlocks += part.TotalBlocks
		stats.UsedBlocks += part.UsedBlocks
		stats.CachedBlocks += part.CachedBlocks
		stats.PromptTokens += part.PromptTokens
		stats.CachedTokens += part.CachedTokens
		stats.GeneratedTokens += part.GeneratedTokens
		stats.Finished += part.Finished
		stats.AdapterLoads += part.AdapterLoads
	}
	return stats
}

// Open returns how many inference requests are being answered or held.
func (s *Server) Open() int { return int(s.record.open.Load()) }

// Scope selects a part of the cache. The zero value is rank 0's base model
// with no salt.
type Scope struct {
	Adapter string // the name that the engine knows
	Salt    string
	Rank    int
}

// Cached returns the cached_tokens that a prompt would get now. It changes nothing.
func (s *Server) Cached(tokens []uint32, scope Scope) (cached int) {
	p := s.process.Load()
	prompt := core.Prompt{Tokens: tokens}
	if scope.Adapter != "" {
		adapter, loaded := p.adapters.find(scope.Adapter)
		if !loaded {
			return 0
		}
		prompt.Scope = adapter.scope
	}
	prompt.Scope.Salt = scope.Salt
	r := p.ranks[scope.Rank]
	r.do(func(time.Duration) { cached = r.engine.Cached(prompt) })
	return cached
}

// Adapters returns the engine's names for the adapters that it serves, sorted.
func (s *Server) Adapters() []string {
	var names []string
	for _, adapter := range s.process.Load().adapters.list() {
		names = append(names, adapter.name)
	}
	return names
}

// Loads returns how often each adapter was loaded over HTTP since the last
// restart. Stats counts loads into a slot on the device.
func (s *Server) Loads() map[string]int {
	adapters := s.process.Load().adapters
	adapters.mu.Lock()
	defer adapters.mu.Unlock()
	return maps.Clone(adapters.loads)
}

// Subscribers returns how many ZMQ subscriptions every rank has. Events that
// are published before a subscription arrives reach it only by replay.
func (s *Server) Subscribers() int {
	var counts []int
	for _, r := range s.process.Load().ranks {
		counts = append(counts, r.feed.subscribers())
	}
	return slices.Min(counts)
}
