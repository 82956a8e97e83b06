package sim

import (
	"context"
	"sync"
	"time"
)

// Faults are the ways in which a worker can be broken. The zero value is healthy.
type Faults struct {
	EventDelay   time.Duration // events leave this much later, in order
	DropEvents   bool          // batches are numbered but not sent; replay has them, a poll does not
	LoseEvents   bool          // the same, and the replay buffer is emptied too
	SilentEvents bool          // batches vanish without using a number, so no gap ever shows
	GarbleEvents bool          // payloads cannot be decoded, live or replayed
	EventsOff    bool          // as without the engine's flag: no sockets, and none advertised
	NoReplay     bool          // no replay socket

	ExtraToken        bool // text prompts get one more token in front than the router expects
	NoCachedTokens    bool // usage has no prompt_tokens_details
	IgnoreSalt        bool // cache_salt is taken and dropped, as by TensorRT-LLM's gpt-oss handler
	NoRender          bool // the render routes answer 404
	ReportedBlockSize int  // what metrics and server info claim; events keep the truth

	// Status, if set, answers every inference request with that HTTP error.
	Status int
	// CutAfterTokens, if set, drops the connection once a response has produced
	// that many tokens. A stream ends with half an event.
	CutAfterTokens int

	ErrorEvent bool // streams get 200, an error event and the end marker; other requests get 500
	Hang       bool // requests are accepted, and wait until the fault is lifted
	Asleep     bool // the same, and vLLM's metrics say so
	OnlyPings  bool // streams get only comments; other requests hang
	HangPeers  bool // a linked peer that asks for blocks gets no answer

	FailTransfers bool // the KV of a split request neither leaves nor arrives
	NoConnector   bool // vLLM has a role, but was started without its connector

	FailHealthEvery int           // every n-th probe gets 503; 1 fails them all
	HealthDelay     time.Duration // before any answer to a probe

	FailLoads, FailUnloads bool // of adapters, with an internal error
	HangLoads, HangUnloads bool // until the fault is lifted or the caller leaves
}

type faultState struct {
	Faults
	replaced chan struct{}
}

// Faults returns the faults in force.
func (s *Server) Faults() Faults { return s.faults.Load().Faults }

// SetFaults replaces the faults in force. It fails only if a socket that was
// switched off cannot be bound again.
func (s *Server) SetFaults(faults Faults) error {
	s.lifecycle.Lock()
	defer s.lifecycle.Unlock()
	close(s.faults.Swap(&faultState{faults, make(chan struct{})}).replaced)
	if p := s.process.Load(); p.alive.Err() == nil {
		return p.applySocketFaults()
	}
	return nil
}

// hangWhile waits until a fault is lifted, and reports false if ctx ended first.
func (s *Server) hangWhile(ctx context.Context, hangs func(Faults) bool) bool {
	for state := s.faults.Load(); hangs(state.Faults); state = s.faults.Load() {
		select {
		case <-state.replaced:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

type hold struct {
	afterTokens int
	released    chan struct{}
}

// Hold makes every response pause once it has produced afterTokens tokens, or
// at its end if it has fewer, until release is called. With 0, requests wait
// before they are computed and before any header is sent. A later Hold takes
// over new pauses, so Hold(2) and then releasing Hold(1) steps by one token.
func (s *Server) Hold(afterTokens int) (release func()) {
	h := &hold{afterTokens, make(chan struct{})}
	s.hold.Store(h)
	return sync.OnceFunc(func() {
		s.hold.CompareAndSwap(h, nil)
		close(h.released)
	})
}

// WipeCache empties every rank's cache and tells nobody.
func (s *Server) WipeCache() {
	for _, r := range s.process.Load().ranks {
		r.do(func(time.Duration) { r.engine.Wipe() })
	}
}

// ClearCache empties a rank's cache and announces it at once. It reports false,
// and does nothing, while the rank is running requests.
func (s *Server) ClearCache(rank int) bool { return s.process.Load().ranks[rank].reset(true) }
