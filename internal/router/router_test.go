package router

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/monitor"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// countingFleet counts what a router says, and has no one to say it to.
type countingFleet struct{ calls atomic.Int64 }

func (f *countingFleet) Connected() bool { return true }
func (f *countingFleet) Snapshot(context.Context, string, int) (index.Snapshot, error) {
	return index.Snapshot{}, io.EOF
}

func (f *countingFleet) LoadAdapter(context.Context, string, lora.Version) (worker.Adapter, error) {
	f.calls.Add(1)
	return worker.Adapter{}, io.EOF
}
func (f *countingFleet) Distrust(string, int)                            { f.calls.Add(1) }
func (f *countingFleet) Pin(string, []string)                            { f.calls.Add(1) }
func (f *countingFleet) Hint(string, worker.ScopeHint)                   { f.calls.Add(1) }
func (f *countingFleet) ShareState(peers.State)                          { f.calls.Add(1) }
func (f *countingFleet) SharePrediction(index.RankID, []block.Key, bool) { f.calls.Add(1) }
func (f *countingFleet) ShareSides([]SideNote)                           { f.calls.Add(1) }
func (f *countingFleet) ShareStoredResponse(uint64, StoredResponse)      { f.calls.Add(1) }

// bench is a router on a clock that only the test moves, so nothing in it changes by itself.
type bench struct {
	*Router
	t        *testing.T
	fleet    *countingFleet
	url      string
	elapsed  atomic.Int64
	statuses map[string]*worker.Status
}

func newBench(t *testing.T, policy scheduler.Config) *bench {
	engine := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(engine.Close)
	b := &bench{t: t, fleet: &countingFleet{}, url: engine.URL, statuses: map[string]*worker.Status{}}
	records := lora.NewTable(lora.TableConfig{})
	b.Router = New(Config{
		Replica: NewReplica(), Fleet: b.fleet,
		Records: records, Catalog: lora.NewCatalog(records), Aliases: lora.NewAliases(records), Finder: lora.NewFinder(records, nil, nil, zap.NewNop()),
		HTTP: engine.Client(), Log: zap.NewNop(), ProbeInterval: 1000 * time.Hour,
		Pool: pool.Config{Scheduler: policy, QueueLength: 16, QueueWait: time.Minute},
		Now:  func() time.Time { return time.Unix(1e9, b.elapsed.Load()) },
	})
	close(b.readiness.ready)
	t.Cleanup(b.shutDown)
	return b
}

func (b *bench) join(id string, mode worker.Mode) *worker.Status {
	status := &worker.Status{
		Info:  worker.Info{ID: id, URL: b.url, Engine: "vllm", Model: "m", BlockSize: 16, HidesSalt: true},
		Agent: "agent of " + id, Ranks: []worker.Rank{{Epoch: 1, Mode: mode}},
		Adapters: []worker.Adapter{{EngineName: "adapter", State: worker.AdapterReady}},
	}
	b.statuses[id] = status
	b.beat(status)
	for b.Members.get(id).model.tokenizer.Loading() {
		runtime.Gosched()
	}
	return status
}

func (b *bench) beat(status *worker.Status) {
	copied := *status
	copied.Ranks = slices.Clone(status.Ranks)
	b.Members.Heartbeat(copied)
	b.awaitInboxes()
}

func (b *bench) store(id string, tokens []uint32) {
	status := b.statuses[id]
	rank := &status.Ranks[0]
	rank.Sequence++
	b.Members.Update(status.Agent, index.Update{
		RankID: index.RankID{Worker: id}, Epoch: rank.Epoch, Sequence: rank.Sequence,
		Changes: []index.Change{{Keys: block.NewScope("m", "", "").AppendKeys(nil, tokens, 16)}},
	})
	b.awaitInboxes()
}

func (b *bench) awaitInboxes() {
	for _, w := range b.Workers() {
		for inbox, reading := &b.Members.get(w.ID).inbox, true; reading; runtime.Gosched() {
			inbox.mu.Lock()
			reading = inbox.reading
			inbox.mu.Unlock()
		}
	}
}

// pass lets time go by, with the agents beating.
func (b *bench) pass(duration, step time.Duration) {
	for ; duration > 0; duration -= step {
		b.elapsed.Add(int64(step))
		for _, status := range b.statuses {
			b.beat(status)
		}
		b.tick(b.now())
		b.sweep(b.now())
	}
}

func (b *bench) route(request Request) *Reservation {
	b.t.Helper()
	plan, err := b.Plan(b.t.Context(), request)
	if err != nil {
		b.t.Fatal(err)
	}
	v, err := b.Book(b.t.Context(), plan, Leg{Queue: true})
	if err != nil {
		b.t.Fatal(err)
	}
	return v
}

func (b *bench) query(ctx context.Context, request Request) (Decision, error) {
	request.QueryOnly = true
	plan, err := b.Plan(ctx, request)
	if err != nil {
		return Decision{}, err
	}
	return b.Query(plan)
}

func (b *bench) cached(tokens []uint32) int {
	b.t.Helper()
	decision, err := b.query(b.t.Context(), Request{TokenIDs: tokens})
	if err != nil {
		b.t.Fatal(err)
	}
	return decision.AvailableTokens
}

func (b *bench) requests(id string) int {
	state, _ := b.Worker(id)
	return state.OwnRequests + state.PeerRequests
}

func promptOf(seed, length int) []uint32 {
	tokens := make([]uint32, length)
	for i := range tokens {
		tokens[i] = uint32(seed)
	}
	return tokens
}

// dump prints every value that can be reached from v, exported or not. It stops only at
// the types of other modules, such as locks and loggers, and at the clock.
func dump(out *strings.Builder, v reflect.Value, seen map[uintptr]bool) {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		if v.IsNil() || (v.Kind() == reflect.Pointer && seen[v.Pointer()]) {
			return
		}
		if v.Kind() == reflect.Pointer {
			seen[v.Pointer()] = true
		}
		dump(out, v.Elem(), seen)
	case reflect.Struct:
		if path := v.Type().PkgPath(); path == "" || path == "sync/atomic" || strings.Contains(path, "kvrouter") || v.Type() == reflect.TypeFor[time.Time]() {
			for i := range v.NumField() {
				fmt.Fprintf(out, "\n%s:", v.Type().Field(i).Name)
				dump(out, v.Field(i), seen)
			}
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			dump(out, v.Index(i), seen)
		}
	case reflect.Map:
		keys := map[string]reflect.Value{}
		for _, key := range v.MapKeys() {
			keys[fmt.Sprint(key)] = key
		}
		for _, name := range slices.Sorted(maps.Keys(keys)) {
			out.WriteString(name)
			dump(out, v.MapIndex(keys[name]), seen)
		}
	case reflect.Chan:
		fmt.Fprint(out, v.Len(), " ")
	default:
		fmt.Fprint(out, v, " ")
	}
}

func (b *bench) state() string {
	var out strings.Builder
	dump(&out, reflect.ValueOf(b.Router), map[uintptr]bool{})
	return out.String()
}

func TestAThousandQueriesChangeNothing(t *testing.T) {
	for _, policy := range scheduler.Policies {
		t.Run(string(policy), func(t *testing.T) {
			b := newBench(t, scheduler.Config{Policy: policy, OverlapWeight: 1, Temperature: 0.5})
			b.join("a", worker.Exact)
			b.join("b", worker.Partial)
			b.join("c", worker.Predicted)
			b.store("a", promptOf(1, 320))
			b.route(Request{TokenIDs: promptOf(2, 320), Pin: "c"}).Finish(monitor.Served, openai.Usage{})
			b.route(Request{TokenIDs: promptOf(3, 320), Model: "adapter"})
			before := b.state()

			var askers sync.WaitGroup
			for asker := range 4 {
				askers.Go(func() {
					for i := range 250 {
						request := Request{TokenIDs: promptOf(i%7, 1+i*3), Candidates: 32, Model: []string{"m", "adapter", "unknown"}[i%3]}
						if asker%2 == 1 {
							request.Salt, request.Workers = "salt", []string{"a", "b"}
						}
						if _, err := b.query(t.Context(), request); (err != nil) != (request.Model == "unknown") {
							t.Errorf("a query for %q gives the error %v", request.Model, err)
						}
					}
				})
			}
			askers.Wait()
			if after := b.state(); after != before {
				t.Errorf("the state changed:\n%s", firstDifference(before, after))
			}
			// The same dump does see a route, even one that has ended and left no load.
			b.route(Request{TokenIDs: promptOf(9, 1)}).Finish(monitor.Abandoned, openai.Usage{})
			if b.state() == before {
				t.Error("the dump does not see the scheduler's state")
			}
		})
	}
}

func firstDifference(a, b string) string {
	at := 0
	for at < min(len(a), len(b)) && a[at] == b[at] {
		at++
	}
	return a[max(at-200, 0):min(at+50, len(a))] + "\n--- became ---\n" + b[max(at-200, 0):min(at+50, len(b))]
}

func TestALongStreamIsCountedThroughoutAndReleasedOnce(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("a", worker.Exact)
	long, other := b.route(Request{TokenIDs: promptOf(1, 100)}), b.route(Request{TokenIDs: promptOf(2, 100)})
	long.FirstToken()
	for range 20 {
		if b.pass(time.Minute, 3*time.Second); b.requests("a") != 2 {
			t.Fatalf("%d requests are counted, want 2", b.requests("a"))
		}
	}
	long.Finish(monitor.Served, openai.Usage{})
	long.Finish(monitor.Served, openai.Usage{})
	long.FirstToken()
	if b.requests("a") != 1 || b.OpenReservations() != 1 {
		t.Fatalf("%d requests and %d reservations are left, want 1", b.requests("a"), b.OpenReservations())
	}
	if other.Finish(monitor.Served, openai.Usage{}); b.requests("a") != 0 || b.OpenReservations() != 0 {
		t.Fatal("load is left")
	}
}

func TestOnlyAPromptThatRanStaysPredicted(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("a", worker.Predicted)
	b.route(Request{TokenIDs: promptOf(1, 100)}).Finish(monitor.Served, openai.Usage{})
	rejected := b.route(Request{TokenIDs: slices.Concat(promptOf(1, 48), promptOf(2, 52))})
	if got := b.cached(rejected.Tokens); got != 96 {
		t.Fatalf("a prompt in flight has %d tokens cached, want 96", got)
	}
	if rejected.Finish(monitor.Rejected, openai.Usage{}); b.cached(rejected.Tokens) != 48 || b.cached(promptOf(1, 100)) != 96 {
		t.Fatal("a rejected request must take back its own prediction, and no other")
	}
	if b.pass(pool.PredictionLife+time.Second, 3*time.Second); b.cached(promptOf(1, 100)) != 0 {
		t.Fatal("a prediction outlived its age")
	}
}

func TestAnExactWorkerIsCreditedOnlyByItsEvents(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("a", worker.Exact)
	b.route(Request{TokenIDs: promptOf(1, 100)}).Finish(monitor.Served, openai.Usage{})
	if b.cached(promptOf(1, 100)) != 96 {
		t.Fatal("a response that outran its events is not found by the next turn")
	}
	if b.pass(time.Second, time.Second); b.cached(promptOf(1, 100)) != 0 {
		t.Fatal("a prompt that no event confirmed is still credited")
	}
}

func TestPeerLoadIsAbsoluteAndExpires(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("a", worker.Exact)
	say := func(version uint64, requests int) {
		b.Replicas.ReceiveState(peers.State{Replica: "peer", Version: version, Loads: map[index.RankID]scheduler.Load{
			{Worker: "a"}: {Requests: requests, Sequences: requests},
		}})
	}
	say(1, 50)
	say(4, 20) // those between were lost
	say(3, 49) // or come late
	if b.requests("a") != 20 {
		t.Fatalf("%d requests are counted, want the latest state's 20", b.requests("a"))
	}
	if b.pass(peers.Life+time.Second, time.Second); b.requests("a") != 0 || len(b.Peers()) != 0 {
		t.Fatal("a dead replica's load did not expire")
	}
}

func TestTrafficBehindTheRoutersBackCountsAsLoad(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("busy", worker.Exact).Ranks[0].Requests = 40
	b.join("idle", worker.Exact)
	b.pass(time.Second, time.Second)
	for seed := range 20 {
		v := b.route(Request{TokenIDs: promptOf(seed, 500)})
		if v.Finish(monitor.Served, openai.Usage{}); v.Worker != "idle" {
			t.Fatalf("request %d went to the worker that reports 40 requests", seed)
		}
	}
}

func TestOneAgentSpeaksForAWorker(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	first := *b.join("a", worker.Exact)
	b.store("a", promptOf(1, 100))

	twin := first
	twin.Agent, twin.InRouter, twin.Ranks = "another replica's", true, []worker.Rank{{Epoch: 7, Mode: worker.Exact}}
	b.beat(&twin)
	b.Members.Goodbye("a", twin.Agent)
	if b.cached(promptOf(1, 100)) != 96 {
		t.Fatal("a twin's status or goodbye displaced the live agent")
	}

	restarted := &worker.Status{Info: first.Info, Agent: "restarted", Ranks: []worker.Rank{{Epoch: 8, Mode: worker.Exact}}}
	b.statuses["a"] = restarted
	b.beat(restarted)
	b.store("a", promptOf(2, 100))
	b.beat(&first) // late
	b.Members.Goodbye("a", first.Agent)
	if b.cached(promptOf(1, 100)) != 0 || b.cached(promptOf(2, 100)) != 96 {
		t.Fatal("a restarted sidecar must take over at once, and fence off its old self")
	}

	b.Members.Update("nobody", index.Update{RankID: index.RankID{Worker: "ghost"}, Epoch: 1, Sequence: 1})
	if b.Members.Goodbye("a", "restarted"); len(b.Workers()) != 0 {
		t.Fatalf("workers are left: %v", b.Workers())
	}
}

func TestASilentAgentLowersTheModeAndOnlyFailedProbesRemoveTheWorker(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	b.join("a", worker.Exact)
	delete(b.statuses, "a")
	b.pass(time.Minute, time.Second)
	if state, _ := b.Worker("a"); state.Mode != worker.Predicted || !worker.HasProblem(state.Problems, worker.EventsSilent) || !state.Healthy {
		t.Fatalf("a worker with a silent agent is %+v", state)
	}
	w := b.Members.get("a")
	for range 3 {
		w.model.locked(func() { w.monitor.Probed(b.now(), monitor.Unreachable) })
	}
	if b.pass(15*time.Second, time.Second); len(b.Workers()) != 0 {
		t.Fatal("a dead worker with a silent agent stays")
	}
}

func TestEventsThatStopUnderCacheMissesAreNoticedFromResponses(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	status := b.join("a", worker.Exact)
	isSilent := func(seed, cached int, events uint64) bool {
		for i := range 8 {
			b.route(Request{Body: completionOf(t, promptOf(seed+i, 100))}).
				Finish(monitor.Served, openai.Usage{Prompt: 100, Cached: cached, HasPrompt: true, HasCached: true})
		}
		status.Events.Applied += events
		b.pass(6*time.Second, time.Second)
		state, _ := b.Worker("a")
		return state.Mode == worker.Predicted && worker.HasProblem(state.Problems, worker.EventsSilent)
	}
	if isSilent(0, 96, 0) || isSilent(10, 0, 8) {
		t.Fatal("hits need no events, and misses had theirs")
	}
	if !isSilent(20, 0, 0) || isSilent(30, 0, 8) {
		t.Fatal("silence must show, and end with the next event")
	}
}

func completionOf(t *testing.T, tokens []uint32) *openai.Request {
	body, err := openai.Parse(openai.Completions, []byte(`{"prompt":`+strings.ReplaceAll(fmt.Sprint(tokens), " ", ",")+`}`))
	if err != nil {
		t.Fatal(err)
	}
	return body
}
