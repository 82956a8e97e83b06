package sim

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
)

const (
	transferPath = "/kv_transfer"
	// kvLease is how long KV is held for a decode leg, and roomTimeout how long one of SGLang's legs waits for the other.
	kvLease, roomTimeout = 30 * time.Second, 300 * time.Second
)

// A connector hands prompts from one simulated worker to another. In place of the KV, it sends a digest of what was computed.
// The zero value is ready.
type connector struct {
	mu      sync.Mutex
	rooms   map[string]*room
	expired int // leases
}

// A room is where two legs meet.
type room struct {
	joined, ready chan struct{} // closed once the decode leg has come, and once kv is set
	join          func()
	kv            *heldKV
}

type heldKV struct {
	Digest string
	Cached int
}

type transferOrder struct {
	ID   string
	Wait bool // for a prefill leg that has yet to end
}

func digestOf(ch *choice) string {
	scope := ch.request.Scope
	return fmt.Sprintf("%x", sha256.Sum256(marshal([]any{scope.Adapter, scope.Salt, ch.promptTokens()})))
}

func (c *connector) enter(id string) *room {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.rooms == nil {
		c.rooms = map[string]*room{}
	}
	if c.rooms[id] == nil {
		r := &room{joined: make(chan struct{}), ready: make(chan struct{})}
		r.join, c.rooms[id] = sync.OnceFunc(func() { close(r.joined) }), r
		time.AfterFunc(roomTimeout, func() { c.take(id) })
	}
	return c.rooms[id]
}

// take empties a room, and returns the KV that it held, or nil.
func (c *connector) take(id string) (kv *heldKV) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r := c.rooms[id]; r != nil {
		kv = r.kv
	}
	delete(c.rooms, id)
	return kv
}

func (c *connector) hold(id string, kv heldKV) {
	r := c.enter(id)
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.kv == nil {
		r.kv = &kv
		close(r.ready)
		time.AfterFunc(kvLease, func() { c.expire(id) })
	}
}

func (c *connector) expire(id string) {
	if c.take(id) != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.expired++
	}
}

func (c *connector) counts() (held, expired int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, r := range c.rooms {
		if r.kv != nil {
			held++
		}
	}
	return held, c.expired
}

func (c *connector) awaitDecodeLeg(ctx context.Context, id string) error {
	return awaitOtherLeg(ctx, c.enter(id).joined)
}

// awaitOtherLeg does not notice if that leg has been cancelled, which is the worst that SGLang does.
func awaitOtherLeg(ctx context.Context, signal <-chan struct{}) error {
	select {
	case <-signal:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(roomTimeout):
		return errTransfer
	}
}

// serveTransfer is the prefill worker's end of fetchKV.
func serveTransfer(p *process, w *reply, r *request) error {
	var order transferOrder
	if json.UnmarshalRead(http.MaxBytesReader(w, r.Body, 1<<10), &order) != nil || p.Faults().FailTransfers {
		return errTransfer
	}
	if order.Wait {
		meeting := p.connector.enter(order.ID)
		meeting.join()
		if err := awaitOtherLeg(r.Context(), meeting.ready); err != nil {
			return err
		}
	}
	kv := p.connector.take(order.ID)
	if kv == nil {
		return errTransfer
	}
	return w.json(kv)
}

var peerClient = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

// fetchKV reads a prompt's KV from a prefill worker, which then frees it.
func fetchKV(ctx context.Context, peer string, order transferOrder) (kv heldKV, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+peer+transferPath, bytes.NewReader(marshal(order)))
	if err != nil {
		return kv, err
	}
	response, err := peerClient.Do(request)
	if err != nil {
		return kv, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return kv, errTransfer
	}
	return kv, json.UnmarshalRead(response.Body, &kv)
}
