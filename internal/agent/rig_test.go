package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/dialects"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	heartbeat = 60 * time.Millisecond
	patience  = 30 * time.Second
)

// rig is a simulated engine, its agent, and the least that a router does with what the agent says.
type rig struct {
	*testing.T
	engine *sim.Server
	config Config
	agent  *Agent
	stop   func()

	mu        sync.Mutex
	status    worker.Status
	statuses  []worker.Status
	tree      *index.Tree
	followers []*index.Follower
}

func startEngine(t *testing.T, config sim.Config) *rig {
	t.Helper()
	config.Speedup, config.OutputTokens = sim.Instant, 1
	server, err := sim.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	client := &http.Client{Transport: &http.Transport{}}
	t.Cleanup(func() {
		client.CloseIdleConnections()
		_ = server.Close()
	})
	r := &rig{T: t, engine: server, tree: index.NewTree()}
	r.config = Config{Spec: worker.Spec{URL: server.URL()}, HTTP: client, Heartbeat: heartbeat, Uplink: r}
	if config.TRT.ZMQ { // this engine does not say where it publishes
		if r.config.Spec, err = worker.ParseSpec(server.Spec()); err != nil {
			t.Fatal(err)
		}
	}
	return r
}

func (r *rig) startAgent() *rig {
	r.mu.Lock()
	r.status = worker.Status{}
	r.mu.Unlock()
	r.agent = New(r.config)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { r.agent.Run(ctx) })
	r.stop = func() { cancel(); running.Wait() }
	r.Cleanup(r.stop)
	return r
}

// start returns once the engine's events are certain to reach the agent.
func start(t *testing.T, config sim.Config) *rig {
	t.Helper()
	return startEngine(t, config).startAgent().subscribed()
}

func (r *rig) subscribed() *rig {
	r.Helper()
	r.awaitMode(worker.Exact)
	if strings.Contains(r.engine.Spec(), "events=") {
		r.await("a subscription", func() bool { return r.engine.Subscribers() > 0 })
	}
	return r
}

func (r *rig) PublishWaiting(worker.Waiting) {}

func (r *rig) MaxUpdateKeys() int { return 200 }

func (r *rig) PublishStatus(status worker.Status) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.status, r.statuses = status, append(r.statuses, status)
	for i, rank := range status.Ranks {
		if i == len(r.followers) {
			r.followers = append(r.followers, r.tree.Follow(i))
		}
		r.followers[i].Observe(rank.Epoch, rank.Sequence)
	}
}

func (r *rig) PublishUpdate(update index.Update) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if update.Rank >= len(r.status.Ranks) || r.status.Ranks[update.Rank].Epoch != update.Epoch {
		r.Error("an update came before the status of its epoch")
		return
	}
	r.followers[update.Rank].Apply(update)
}

func (r *rig) latest() worker.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.status
}

func (r *rig) await(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(3 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("waited in vain for %s; the status is %+v", what, r.latest())
		}
	}
}

// awaitMode waits for every rank to be in a mode, and for just these problems.
func (r *rig) awaitMode(mode worker.Mode, problems ...worker.ProblemKind) (status worker.Status) {
	r.Helper()
	r.await(fmt.Sprint("the mode ", mode, " with the problems ", problems), func() bool {
		status = r.latest()
		return status.Ranks != nil && !slices.ContainsFunc(status.Ranks, func(rank worker.Rank) bool { return rank.Mode != mode }) &&
			slices.EqualFunc(status.Problems, problems, func(p worker.Problem, kind worker.ProblemKind) bool {
				return p.Kind == kind && p.Cause != "" && p.Fix != ""
			})
	})
	return status
}

func (r *rig) awaitBeats(n int) {
	r.Helper()
	count := func() int { r.mu.Lock(); defer r.mu.Unlock(); return len(r.statuses) }
	until := count() + n
	r.await("heartbeats", func() bool { return count() >= until })
}

func (r *rig) setFaults(faults sim.Faults) {
	if err := r.engine.SetFaults(faults); err != nil {
		r.Fatal(err)
	}
}

// place is a scope on a rank. The zero value is rank 0's base model.
type place struct {
	adapter worker.Adapter
	salt    string
	rank    int
}

func tokens(seed, n int) []uint32 {
	ids := make([]uint32, n)
	for i := range ids {
		ids[i] = uint32(10 + (i*7+seed)%200)
	}
	ids[0], ids[1] = uint32(10+seed%200), uint32(10+seed/200)
	return ids
}

func (p place) scope(model string) block.Scope {
	return block.NewScope(model, p.adapter.EngineName, p.salt)
}

// send does what a router does with a request, and returns the cached_tokens of the answer.
func (r *rig) send(prompt []uint32, at place) int {
	r.Helper()
	status := r.latest()
	dialect := dialects.Named(status.Engine)
	target := engine.Target{Worker: status.Info, Rank: at.rank, Ranks: len(status.Ranks), Adapter: at.adapter, Salt: at.salt}
	if status.HidesSalt && at.salt != "" || status.HidesAdapter && at.adapter.EngineName != "" {
		r.agent.Hint(dialect.Hint(target, uint64(at.scope(status.Model).Seed())))
	}
	request, header, edits := r.completion(prompt), http.Header{}, openai.Edits{}
	if status.Engine == sim.TRTLLM && at.salt != "" {
		request = r.chat(prompt)
	}
	if err := dialect.Address(request, target, &edits, header); err != nil {
		r.Fatal(err)
	}
	return r.post(request.Endpoint, bytes.Join(request.Splice(&edits), nil), header)
}

// warm sends a prompt behind the router's back.
func (r *rig) warm(prompt []uint32) {
	r.post(openai.Completions, r.completion(prompt).Body, http.Header{})
}

func (r *rig) completion(prompt any) *openai.Request {
	return r.request(openai.Completions, map[string]any{"prompt": prompt})
}

// chat is TensorRT-LLM's only way to send token ids with a salt.
func (r *rig) chat(prompt []uint32) *openai.Request {
	return r.request(openai.Chat, map[string]any{"messages": []any{}, "prompt_token_ids": prompt})
}

func (r *rig) request(endpoint openai.Endpoint, fields map[string]any) *openai.Request {
	body, _ := json.Marshal(fields)
	request, err := openai.Parse(endpoint, body)
	if err != nil {
		r.Fatal(err)
	}
	return request
}

// oneShot keeps no connection that a restart could break.
var oneShot = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}

func (r *rig) post(endpoint openai.Endpoint, body []byte, header http.Header) int {
	r.Helper()
	request, _ := http.NewRequest(http.MethodPost, r.engine.URL()+string(endpoint), bytes.NewReader(body))
	request.Header = header
	response, err := oneShot.Do(request)
	if err != nil {
		r.Fatal(err)
	}
	defer response.Body.Close()
	var reply struct {
		Usage struct {
			Details struct {
				Cached int `json:"cached_tokens"`
			} `json:"prompt_tokens_details"`
		}
	}
	if answer, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusOK || json.Unmarshal(answer, &reply) != nil {
		r.Fatalf("%d %s", response.StatusCode, answer)
	}
	return reply.Usage.Details.Cached
}

func (r *rig) overlap(prompt []uint32, at place) index.Overlap {
	r.mu.Lock()
	status, follower := r.status, r.followers[at.rank]
	r.mu.Unlock()
	if follower.Behind() {
		snapshot, err := r.agent.Snapshot(at.rank)
		if err != nil || follower.Restore(snapshot) != nil {
			r.Fatal("no snapshot: ", err)
		}
	}
	overlaps := make([]index.Overlap, len(status.Ranks))
	r.tree.Lookup(at.scope(status.Model).AppendKeys(nil, prompt, status.BlockSize), overlaps)
	return overlaps[at.rank]
}

// predict returns the cached_tokens that a router would expect.
func (r *rig) predict(prompt []uint32, at place) int {
	status, overlap := r.latest(), r.overlap(prompt, at)
	held, size := slices.Max(overlap[:]), status.BlockSize
	reusable := dialects.Named(status.Engine).Reusable(int(held)*size, len(prompt), size)
	r.mu.Lock()
	defer r.mu.Unlock()
	keys := at.scope(status.Model).AppendKeys(nil, prompt[:reusable], size)
	return size * r.followers[at.rank].HitEnd(index.Tier(slices.Index(overlap[:], held)), keys)
}

func (r *rig) awaitPrediction(prompt []uint32, at place, want int) {
	r.Helper()
	r.await(fmt.Sprint("a prediction of ", want), func() bool { return r.predict(prompt, at) == want })
}

// catchUp returns once all events so far are in the index. It leaves one more prompt in the cache.
func (r *rig) catchUp(seed int) {
	r.Helper()
	marker := tokens(30_100+seed, r.latest().BlockSize+2)
	r.send(marker, place{})
	r.await("the events", func() bool { return r.predict(marker, place{}) > 0 })
}
