package router

import (
	"sync"

	"github.com/kvrouter/kvrouter/internal/block"
)

// storedResponsesKept is how many of the latest responses are sure to be found.
const storedResponsesKept = 1 << 17

// storedResponses knows which worker holds each response of the Responses API.
type storedResponses struct {
	mu      sync.Mutex
	holders recent[uint64, string]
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
	t.holders.put(key, workerID, storedResponsesKept)
}

// ResponseHolder returns the worker that stores a response, if it is known and still there.
func (r *Router) ResponseHolder(tenant, responseID string) (workerID, url string, ok bool) {
	t, key := &r.responses, responseKey(tenant, responseID)
	t.mu.Lock()
	workerID, _ = t.holders.get(key)
	t.mu.Unlock()
	w := r.member(workerID)
	if w == nil {
		return "", "", false
	}
	w.model.mu.RLock()
	defer w.model.mu.RUnlock()
	return workerID, w.Status.URL, true
}
