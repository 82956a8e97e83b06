package e2e

import (
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// crowd is requests that are open at the same time.
type crowd struct {
	t       *testing.T
	running sync.WaitGroup
	mu      sync.Mutex
	replies map[int]rig.Reply
}

func newCrowd(t *testing.T) *crowd { return &crowd{t: t, replies: map[int]rig.Reply{}} }

func (c *crowd) send(number int, router *rig.Router, endpoint openai.Endpoint, body any, headers ...string) {
	c.running.Go(func() {
		reply, err := router.Try(c.t.Context(), http.MethodPost, router.URL+string(endpoint), body, headers...)
		if err != nil && c.t.Context().Err() == nil {
			c.t.Error(err)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.replies[number] = reply
	})
}

func (c *crowd) answered() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.replies)
}

// served waits for every reply, and demands that each is a 200.
func (c *crowd) served() map[int]rig.Reply {
	c.t.Helper()
	c.running.Wait()
	for number, reply := range c.replies {
		if reply.Status != http.StatusOK {
			c.t.Fatalf("request %d was answered %v", number, reply)
		}
	}
	return c.replies
}

// holdAll makes every worker pause its responses after so many tokens.
func holdAll(t *testing.T, workers []*sim.Server, afterTokens int) (release func()) {
	var releases []func()
	for _, w := range workers {
		releases = append(releases, w.Hold(afterTokens))
	}
	release = sync.OnceFunc(func() {
		for _, release := range releases {
			release()
		}
	})
	t.Cleanup(release)
	return release
}

// awaitOpen waits until the workers have total requests open, and returns each one's share.
func awaitOpen(t *testing.T, workers []*sim.Server, total int) []int {
	t.Helper()
	open := make([]int, len(workers))
	rig.Eventually(t, "the workers have every request", func() bool {
		sum := 0
		for i, w := range workers {
			open[i] = w.Open()
			sum += open[i]
		}
		return sum == total
	})
	return open
}

func TestEveryDispatchIsBookedAndNoQueryIs(t *testing.T) {
	t.Parallel()
	text := rig.Prose(1, 50)
	for endpoint, body := range map[openai.Endpoint]rig.Body{
		openai.Chat:        rig.Chat("demo", text),
		openai.Completions: {"model": "demo", "prompt": text, "stream": true},
		openai.Responses:   {"model": "demo", "input": text},
		openai.Messages:    rig.Chat("demo", text),
		openai.Embeddings:  {"model": "demo", "input": text},
		openai.Rerank:      {"model": "demo", "query": text, "documents": []string{"a"}},
	} {
		// Each route has its own workers: one that is held after its peer has answered looks stalled.
		workers := rig.Workers(t, 2, sim.Config{})
		router := rig.Serve(t, workers)
		booked := func() int { return router.State("a").OwnRequests + router.State("b").OwnRequests }
		release, requests := holdAll(t, workers, 0), newCrowd(t)
		for i := range 100 {
			requests.send(i, router, endpoint, body)
		}
		open := awaitOpen(t, workers, 100)
		if endpoint.IsCompletion() {
			for range 50 {
				router.Served(endpoint, body.With("nvext", rig.Body{"annotations": []string{"query_instance_id"}}))
				router.Query(body.AsQuery())
			}
		}
		if booked() != 100 || router.State("a").OwnRequests != open[0] {
			t.Errorf("%s: %d are booked while %v are open", endpoint, booked(), open)
		}
		release()
		if requests.served(); booked() != 0 {
			t.Errorf("%s: %d are still booked", endpoint, booked())
		}
	}
}

func TestSimultaneousUnrelatedPromptsSpreadEvenly(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 4, sim.Config{})
	router := rig.Serve(t, workers)
	release, requests := holdAll(t, workers, 0), newCrowd(t)
	for i := range 64 {
		requests.send(i, router, openai.Completions, completion(rig.Tokens(i, 300)).With("stream", true))
	}
	if open := awaitOpen(t, workers, 64); slices.Min(open) < 13 || slices.Max(open) > 19 {
		t.Errorf("the shares are %v", open)
	}
	release()
	requests.served()
}

func TestSiblingsStayTogetherBeforeAnyEventArrives(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 4, sim.Config{})
	router := rig.Serve(t, workers)
	for _, w := range workers {
		setFaults(t, w, sim.Faults{EventDelay: time.Hour})
	}
	release, requests := holdAll(t, workers, 1), newCrowd(t)
	for i := range 64 {
		requests.send(i, router, openai.Completions, completion(slices.Concat(rig.Tokens(i%8, 4096), rig.Tokens(100+i, 20))).With("stream", true).With("max_tokens", 2))
	}
	open := awaitOpen(t, workers, 64)
	release()
	cold := 0
	for _, reply := range requests.served() {
		if reply.Predicted() == 0 {
			cold++
		}
	}
	// Without a prediction each group would be computed on all 4 workers, which makes 32.
	if cold > 18 || slices.Max(open) > 32 {
		t.Errorf("the 8 prefixes were computed %d times, and the shares are %v", cold, open)
	}
}

func TestOneCostWeighsCacheAgainstLoad(t *testing.T) {
	t.Parallel()
	workers := []*sim.Server{rig.Worker(t, sim.Config{Name: "a", CacheTokens: 60_000}), rig.Worker(t, sim.Config{Name: "b"})}
	router := rig.Serve(t, workers)
	hot := rig.Tokens(1, 2000)
	router.Served(openai.Completions, completion(hot), "X-Kvrouter-Worker", "a")
	long := func(tokens ...[]uint32) rig.Body {
		return completion(slices.Concat(tokens...)).With("stream", true).With("max_tokens", 2)
	}
	release, running := holdAll(t, workers[:1], 1), newCrowd(t)
	for i := range 50 {
		running.send(i, router, openai.Completions, long(rig.Tokens(100+i, 200)), "X-Kvrouter-Worker", "a")
	}
	awaitOpen(t, workers, 50)
	for i := range 10 {
		if reply := router.Served(openai.Completions, completion(rig.Tokens(200+i, 200))); reply.Worker() != "b" {
			t.Errorf("a new prompt went to the worker with 50 running")
		}
	}
	release()
	running.served()

	release, requests := holdAll(t, workers, 1), newCrowd(t)
	for i := range 40 {
		body := long(hot, rig.Tokens(300+i, 20))
		if i%10 == 9 {
			body = long(rig.Tokens(300+i, 200))
		}
		requests.send(i, router, openai.Completions, body)
		awaitOpen(t, workers, i+1)
	}
	if open := awaitOpen(t, workers, 40); slices.Min(open) < 10 {
		t.Errorf("a hot prefix left the shares at %v", open)
	}
	if release(); requests.served()[0].Worker() != "a" {
		t.Error("the first request of the hot prefix did not go to its holder")
	}
}

// closeWorkers books a prefill that never ends on each worker, so that client requests must queue.
func closeWorkers(router *rig.Router, ids ...string) (unblock func()) {
	var paths []string
	for _, id := range ids {
		var booked pb.ReserveResponse
		router.Call(http.MethodPost, "/v1/router/reservations", rig.Body{"token_ids": rig.Tokens(777, 30_000), "worker_ids": []string{id}}, &booked)
		paths = append(paths, "/v1/router/reservations/"+booked.ReservationId+"?unused=true")
	}
	return func() {
		for _, path := range paths {
			router.Call(http.MethodDelete, path, nil, nil)
		}
	}
}

func TestAHotAdapterSpreadsEvenWithShortPrompts(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 3, sim.Config{})
	router := rig.Serve(t, workers)
	addAdapter(router, "hot", adapterFolder(t, "weights"))
	release, requests := holdAll(t, workers, 1), newCrowd(t)
	for i := range 60 {
		requests.send(i, router, openai.Completions, completion(rig.Tokens(i, 100)).With("model", "hot").With("stream", true).With("max_tokens", 2))
		if open := awaitOpen(t, workers, i+1); i == 3 && slices.Max(open) != 4 {
			t.Errorf("four requests already took the adapter elsewhere: %v", open)
		}
	}
	if open := awaitOpen(t, workers, 60); slices.Min(open) < 10 {
		t.Errorf("the shares are %v", open)
	}
	release()
	requests.served()
}
