package router

import (
	"sync"

	"github.com/kvrouter/kvrouter/internal/block"
)

// storedResponsesKept is how many of the latest responses are sure to be found.
const storedResponsesKept = 1 << 17

// storedResponses knows which worker holds each response of the Responses API. It
// keeps two generations, and drops the older when the newer is full.
type storedResponses struct {
	mu           sync.Mutex
	newer, older map[uint64]string
}

// The tenant is part of the key, so one tenant cannot continue another's response.
func responseKey(tenant, responseID string) uint64 {
	return uint64(block.NewScope("responses", tenant, responseID).Seed())
}

// NoteResponse records which worker stores a response, on every replica.
func (r *Router) NoteResponse(tenant, responseID, workerID string) {
	key := responseKey(tenant, responseID)
	r.PeerResponse(key, workerID)
	if r.replicas.hasPeers() {
		r.config.Fleet.ShareStoredResponse(key, workerID)
	}
}

// PeerResponse takes what another replica noted.
func (r *Router) PeerResponse(key uint64, workerID string) {
	t := &r.responses
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.newer == nil || len(t.newer) >= storedResponsesKept {
		t.newer, t.older = map[uint64]string{}, t.newer
	}
	t.newer[key] = workerID
}

// ResponseHolder returns the worker that stores a response, if it is known and still there.
func (r *Router) ResponseHolder(tenant, responseID string) (workerID, url string, ok bool) {
	t, key := &r.responses, responseKey(tenant, responseID)
	t.mu.Lock()
	if workerID, ok = t.newer[key]; !ok {
		workerID = t.older[key]
	}
	t.mu.Unlock()
	w := r.member(workerID)
	if w == nil {
		return "", "", false
	}
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return workerID, w.Status.URL, true
}
