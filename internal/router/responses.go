package router

import (
	"slices"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	// StoredResponsesKept is how many of the latest responses are sure to be found.
	StoredResponsesKept = 1 << 17
	// storedKeysKept is how many of their keys are. A response without its keys is taken to be cached still.
	storedKeysKept = 1 << 21
)

// Responses knows which worker holds each stored response of the Responses API, and what that left in its cache.
type Responses struct {
	// Journal, if set before the router serves, is told of each response that it learns of. It must not block.
	Journal func(key uint64, response StoredResponse)

	replicas *Replicas

	mu       sync.Mutex
	stored   recent[uint64, StoredResponse] // without their keys
	keys     recent[uint64, []block.Key]
	keyCount int // in the newer generation of keys
}

// StoredResponse is what is known of a response that a later request can continue. It holds no text.
type StoredResponse struct {
	Worker string
	Tokens int // of its prompt and its output; 0 until it has ended
	// Preamble is a hash of the scope and of all that an engine puts before a conversation. With another, nothing is reused.
	Preamble uint64

	// keys are the leading blocks that events can vouch for: those of the conversation's first prompt.
	keys      []block.Key
	blockSize int
}

func preambleOf(body *openai.Request, scope block.Scope) uint64 {
	if body.Endpoint != openai.Responses {
		return 0
	}
	hash := uint64(scope.Seed())
	for _, name := range []string{"instructions", "tools", "chat_template_kwargs"} {
		hash = xxh3.HashSeed(body.Field(name), hash)
	}
	return hash
}

// continued returns the prompt that adds so many tokens to the response.
func (s *StoredResponse) continued(p *Plan, added int) pool.Prompt {
	prompt := pool.Prompt{Length: max(s.Tokens+added, 1)}
	if s.Preamble != p.preamble {
		return prompt
	}
	prompt.Stored = max(s.Tokens-1, 0) // the last token of an answer is never computed
	prompt.Keys = make([][]block.Key, len(p.request.BlockSizes))
	if i := slices.Index(p.request.BlockSizes, s.blockSize); i >= 0 {
		prompt.Keys[i] = s.keys
	}
	return prompt
}

// The tenant is part of the key, so one tenant cannot continue another's response.
func responseKey(tenant, responseID string) uint64 {
	return uint64(block.NewScope("responses", tenant, responseID).Seed())
}

// Note records, on every replica, that a reservation's worker stores its response. It must come before Finish.
func (t *Responses) Note(tenant, responseID string, v *Reservation) {
	v.response = responseKey(tenant, responseID)
	t.share(v.response, StoredResponse{Worker: v.Worker})
}

// noteCached adds what the response has left in the worker's cache.
func (t *Responses) noteCached(v *Reservation, tokens int) {
	keys := slices.Clone(v.result.EventKeys())
	t.mu.Lock()
	t.keyCount += len(keys)
	if t.keyCount > storedKeysKept {
		t.keys.age()
		t.keyCount = len(keys)
	}
	t.keys.put(v.response, keys, StoredResponsesKept)
	t.mu.Unlock()
	t.share(v.response, StoredResponse{Worker: v.Worker, Tokens: tokens, Preamble: v.preamble, blockSize: v.Target.Worker.BlockSize})
}

func (t *Responses) share(key uint64, response StoredResponse) {
	t.Receive(key, response)
	if !t.replicas.alone() {
		t.replicas.config.Fleet.ShareStoredResponse(key, response)
	}
}

// Receive takes what another replica, or an earlier run, noted.
func (t *Responses) Receive(key uint64, response StoredResponse) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stored.put(key, response, StoredResponsesKept)
	if t.Journal != nil {
		t.Journal(key, response)
	}
}

// Find returns what is known of a response. Its Worker is empty if nothing is.
func (t *Responses) Find(tenant, responseID string) StoredResponse {
	key := responseKey(tenant, responseID)
	t.mu.Lock()
	defer t.mu.Unlock()
	response, _ := t.stored.get(key)
	response.keys, _ = t.keys.get(key)
	return response
}
