//go:build upgrade

package upgrade

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

const (
	clients      = 6
	streamTokens = 60
)

// load is clients behind a load balancer. They never retry, and any failure fails the test.
type load struct {
	t               *testing.T
	running         sync.WaitGroup
	stopped         atomic.Bool
	served, streams atomic.Int64 // streams counts the open ones

	// A client holds it for reading until its answer begins. So a router that is taken out has accepted all its requests.
	mu      sync.RWMutex
	changed *sync.Cond
	routers []*router
}

func startLoad(t *testing.T, routers []*router) *load {
	l := &load{t: t, routers: slices.Clone(routers)}
	l.changed = sync.NewCond(l.mu.RLocker())
	for client := range clients {
		l.running.Go(func() {
			for random := rand.New(rand.NewPCG(uint64(client), 0)); !l.stopped.Load(); l.served.Add(1) {
				if err := l.send(random); err != nil && !errors.Is(err, context.Canceled) {
					t.Error("a request failed: ", err)
					l.stopped.Store(true)
				}
			}
		})
	}
	t.Cleanup(l.stop)
	return l
}

func (l *load) send(random *rand.Rand) error {
	model, streamed, tokens := []string{"demo", adapterName}[random.IntN(2)], random.IntN(2) == 0, 4
	body := rig.Chat(model, rig.Prose(random.IntN(8), 100), "Yes.", rig.Prose(random.Int(), 10))
	if streamed {
		body, tokens = body.With("stream", true).With("stream_options", rig.Body{"include_usage": true}), streamTokens
	}
	r, response, err := l.open(random, body.With("max_tokens", tokens))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if streamed {
		l.streams.Add(1)
		defer l.streams.Add(-1)
	}
	answer, err := io.ReadAll(response.Body)
	ended := !streamed || bytes.HasSuffix(answer, []byte("data: [DONE]\n\n"))
	if err != nil || response.StatusCode != http.StatusOK || !ended || !bytes.Contains(answer, fmt.Appendf(nil, `"completion_tokens":%d`, tokens)) {
		end := answer[max(0, len(answer)-400):]
		return errors.Join(err, fmt.Errorf("a router of %v answered %d for %s, ending in %q", r.binary, response.StatusCode, model, end))
	}
	return nil
}

// open waits while there is no router, as the clients of a single one must.
func (l *load) open(random *rand.Rand, body rig.Body) (*router, *http.Response, error) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	for len(l.routers) == 0 {
		if l.stopped.Load() {
			return nil, nil, context.Canceled
		}
		l.changed.Wait()
	}
	r := l.routers[random.IntN(len(l.routers))]
	response, err := r.Open(l.t.Context(), http.MethodPost, r.URL+string(openai.Chat), body)
	return r, response, err
}

// balance sends all new requests to these routers.
func (l *load) balance(routers []*router) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.routers = slices.Clone(routers)
	l.changed.Broadcast()
}

// flow waits until some more requests have been served.
func (l *load) flow() {
	l.t.Helper()
	goal := l.served.Load() + 2*clients
	rig.Eventually(l.t, "requests are served", func() bool { return l.served.Load() >= goal || l.stopped.Load() })
	if l.stopped.Load() {
		l.t.FailNow()
	}
}

// stop lets the open requests end, and has each judged.
func (l *load) stop() {
	l.stopped.Store(true)
	l.balance(nil)
	l.running.Wait()
}
