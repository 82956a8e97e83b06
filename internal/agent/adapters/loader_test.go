package adapters

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/lora"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// These tests run on synctest's clock, so their sleeps take no time. The
// end-to-end tests cover the same paths through real sockets.

const (
	model    = "acme/base"
	grace    = time.Minute
	loadTime = 100 * time.Millisecond
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// fakeEngine is an engine's table of adapters.
type fakeEngine struct {
	failLoads, hangLoads, hangUnloads atomic.Bool
	loadCalls                         atomic.Int32

	mu        sync.Mutex
	paths     map[string]string
	mostHeld  int
	restarted bool
}

func (f *fakeEngine) LoadAdapter(ctx context.Context, _ *engine.Client, adapter worker.Adapter) error {
	f.loadCalls.Add(1)
	if f.hangLoads.Load() {
		<-ctx.Done()
	}
	if !sleep(ctx, loadTime) {
		return ctx.Err()
	}
	if f.failLoads.Load() {
		return errors.New("rank 128 is too high")
	}
	if _, err := os.Stat(filepath.Join(adapter.Path, loratest.Weights)); err != nil {
		return err
	}
	f.change(func() { f.paths[adapter.EngineName] = adapter.Path })
	return nil
}

func (f *fakeEngine) UnloadAdapter(ctx context.Context, _ *engine.Client, adapter worker.Adapter) error {
	if f.hangUnloads.Load() {
		<-ctx.Done()
		return ctx.Err()
	}
	f.change(func() { delete(f.paths, adapter.EngineName) })
	sleep(ctx, loadTime)
	return nil
}

func (f *fakeEngine) change(edit func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit()
	f.mostHeld = max(f.mostHeld, len(f.paths))
}

func (f *fakeEngine) list() (names []string) {
	f.change(func() { names = append([]string{}, slices.Sorted(maps.Keys(f.paths))...) })
	return names
}

// rig is a Loader with an agent that syncs, and a router that pins, once a second.
type rig struct {
	*Loader
	t       *testing.T
	engine  *fakeEngine
	pinned  atomic.Pointer[[]string]
	cutOff  atomic.Bool
	noticed atomic.Pointer[[]worker.Adapter]
	stop    func()
}

var sources = must(lora.NewSources(lora.SourceConfig{}))

func storeIn(dir string) *lora.FileStore { return lora.NewFileStore(dir, sources, 0) }

func start(t *testing.T, config Config, fake *fakeEngine) *rig {
	if fake == nil {
		fake = &fakeEngine{paths: map[string]string{}}
	}
	r := &rig{t: t, engine: fake}
	r.pin()
	if config.Store == nil {
		config.Store = storeIn(t.TempDir())
	}
	config.Grace = grace
	config.Notify = func() { r.noticed.Store(new(r.Adapters())) }
	r.Loader = New(config)
	ctx, cancel := context.WithCancel(t.Context())
	var loops sync.WaitGroup
	loops.Go(func() { r.Run(ctx) })
	loops.Go(func() {
		for ctx.Err() == nil {
			var restarted bool
			fake.change(func() { restarted, fake.restarted = fake.restarted, false })
			listed := fake.list()
			sleep(ctx, time.Second/2) // a listing is old by the time it arrives
			r.Sync(fake, nil, worker.Info{ID: "w", Model: model}, listed, restarted)
			if !r.cutOff.Load() {
				r.Pin("router", *r.pinned.Load())
			}
			sleep(ctx, time.Second/2)
		}
	})
	r.stop = func() { cancel(); loops.Wait() }
	t.Cleanup(r.stop)
	return r
}

func version(t *testing.T, name, weights string) lora.Version {
	return must(sources.Inspect(t.Context(), name, loratest.Write(t, t.TempDir(), loratest.Files(model, weights)), ""))
}

func engineNames(versions []lora.Version) []string {
	var names []string
	for _, v := range versions {
		names = append(names, v.EngineName())
	}
	slices.Sort(names)
	return names
}

func (r *rig) pin(versions ...lora.Version) { r.pinned.Store(new(engineNames(versions))) }

func (r *rig) load(v lora.Version) worker.Adapter {
	r.t.Helper()
	adapter, err := r.Load(r.t.Context(), v)
	if err != nil || adapter.State != worker.AdapterReady || adapter.Digest != v.Digest || !slices.Contains(r.engine.list(), adapter.EngineName) {
		r.t.Errorf("loading %s gave %+v, %v; the engine has %q", v.Name, adapter, err, r.engine.list())
	}
	return adapter
}

func (r *rig) refuse(v lora.Version, status int, cause string) {
	r.t.Helper()
	_, err := r.Load(r.t.Context(), v)
	if err == nil || apierror.From(err).Kind.HTTPStatus() != status || !strings.Contains(err.Error(), cause) {
		r.t.Fatalf("got %#v, want status %d and %q", err, status, cause)
	}
	if !slices.ContainsFunc(r.Adapters(), func(a worker.Adapter) bool { return a.State == worker.AdapterFailed && a.Error == err.Error() }) {
		r.t.Errorf("the failure is not reported: %+v", r.Adapters())
	}
}

func readyNames(adapters []worker.Adapter) []string {
	var names []string
	for _, adapter := range adapters {
		if adapter.State == worker.AdapterReady {
			names = append(names, adapter.EngineName)
		}
	}
	return names
}

// want checks that the engine holds these versions alone, and that routers were told so.
func (r *rig) want(versions ...lora.Version) {
	r.t.Helper()
	synctest.Wait()
	want, held, told := engineNames(versions), r.engine.list(), readyNames(*r.noticed.Load())
	if !slices.Equal(held, want) || !slices.Equal(told, want) {
		r.t.Fatalf("the engine holds %q and routers were told of %q, want %q", held, told, want)
	}
}

func TestRequestsFinishOnTheirVersionWhileANewOneLoads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := start(t, Config{}, nil)
		one, two := version(t, "a", "one"), version(t, "a", "two")
		r.pin(one, two)
		if old, current := r.load(one), r.load(two); old.EngineName == current.EngineName || old.Path == current.Path {
			t.Errorf("the versions are not kept apart: %+v and %+v", old, current)
		}
		time.Sleep(3 * grace)
		r.want(one, two)
		r.pin(two)
		time.Sleep(grace - time.Second)
		r.want(one, two)
		time.Sleep(10 * time.Second)
		r.want(two)
	})
}

func TestWaitersShareOneLoadAndACancelHarmsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, Config{}, nil), version(t, "a", "w")
		first, cancel := context.WithTimeout(t.Context(), loadTime/2)
		defer cancel()
		if _, err := r.Load(first, a); !errors.Is(err, context.DeadlineExceeded) || r.Adapters()[0].State != worker.AdapterLoading {
			t.Errorf("the first waiter got %v, and left %+v", err, r.Adapters())
		}
		var waiters sync.WaitGroup
		for range 50 {
			waiters.Go(func() { r.load(a) })
		}
		waiters.Wait()
		if calls := r.engine.loadCalls.Load(); calls != 1 {
			t.Errorf("%d loads", calls)
		}
	})
}

func TestALoadWinsAtEveryStepOfAnUnload(t *testing.T) {
	for _, step := range []phase{retiring, unloading} {
		synctest.Test(t, func(t *testing.T) {
			r, a := start(t, Config{}, nil), version(t, "a", "w")
			r.load(a)
			for reached := false; !reached; {
				time.Sleep(loadTime / 2)
				r.mu.Lock()
				reached = r.entries[a.EngineName()].phase == step
				r.mu.Unlock()
			}
			if offered := r.Adapters(); len(offered) != 0 {
				t.Errorf("an adapter on its way out is offered: %+v", offered)
			}
			r.load(a)
			time.Sleep(grace / 2)
			r.want(a)
		})
	}
}

func TestEachFailedStepIsReportedAndARetrySucceeds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "store")
		r, a := start(t, Config{Store: storeIn(dir)}, nil), version(t, "a", "w")
		source := strings.TrimPrefix(a.URI, "file://")

		must(0, os.WriteFile(dir, nil, 0o644))
		r.refuse(a, http.StatusInsufficientStorage, "cannot write")
		must(0, os.Remove(dir))

		must(0, os.RemoveAll(source))
		r.refuse(a, http.StatusConflict, "missing")
		loratest.Write(t, source, loratest.Files(model, "x"))
		r.refuse(a, http.StatusConflict, "has changed")
		loratest.Write(t, source, loratest.Files(model, "w"))

		r.engine.failLoads.Store(true)
		r.refuse(a, http.StatusBadGateway, "rank 128 is too high")
		r.engine.failLoads.Store(false)

		r.engine.hangLoads.Store(true)
		r.refuse(a, http.StatusGatewayTimeout, "not loaded within")
		r.engine.hangLoads.Store(false)
		r.load(a)
		r.want(a)
	})
}

func TestAnAdapterForAnotherModelIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		other := must(sources.Inspect(t.Context(), "a", loratest.Write(t, t.TempDir(), loratest.Files("acme/other", "w")), ""))
		r := start(t, Config{}, nil)
		r.refuse(other, http.StatusBadRequest, `trained on "acme/other"`)
		time.Sleep(2 * grace)
		if left := r.Adapters(); len(left) != 0 || r.engine.loadCalls.Load() != 0 {
			t.Errorf("%d loads, and %+v is still reported", r.engine.loadCalls.Load(), left)
		}
		start(t, Config{SkipBaseCheck: true}, nil).load(other)
	})
}

func TestAdaptersComeBackAfterAnEngineRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a, b := start(t, Config{}, nil), version(t, "a", "a"), version(t, "b", "b")
		r.load(a)
		r.load(b)
		r.engine.failLoads.Store(true) // it is not quite up yet
		r.engine.change(func() { clear(r.engine.paths); r.engine.restarted = true })
		time.Sleep(3 * time.Second)
		r.want()
		r.engine.failLoads.Store(false)
		time.Sleep(2 * retryAfter)
		r.want(a, b)
	})
}

func TestStateFollowsWhatTheEngineLists(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, used, idle := start(t, Config{}, nil), version(t, "a", "a"), version(t, "b", "b")
		r.pin(used)
		r.load(used)
		r.load(idle)
		time.Sleep(5 * time.Second)
		if calls := r.engine.loadCalls.Load(); calls != 2 {
			t.Errorf("%d loads: a listing older than the load was believed", calls)
		}
		r.engine.change(func() { clear(r.engine.paths) })
		time.Sleep(5 * time.Second)
		r.want(used)

		// A router that meets the loss before the agent does gets it repaired at once.
		r.engine.change(func() { clear(r.engine.paths) })
		r.load(used)
	})
}

func TestALoadAsksTheEngineHoweverFreshTheLastOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, Config{}, nil), version(t, "a", "w")
		for range 3 {
			r.load(a)
			r.engine.change(func() { clear(r.engine.paths) })
		}
	})
}

func TestANewAgentAdoptsOursAndLeavesTheEnginesOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		old, kept, fileless := start(t, Config{Store: storeIn(dir)}, nil), version(t, "a", "a"), version(t, "b", "b")
		path := old.load(kept).Path
		must(0, os.RemoveAll(old.load(fileless).Path))
		old.stop()
		old.engine.change(func() { old.engine.paths["own"] = "/own" })

		r := start(t, Config{Store: storeIn(dir)}, old.engine)
		r.pin(kept)
		time.Sleep(2 * time.Second)
		want := []worker.Adapter{{EngineName: kept.EngineName(), Digest: kept.Digest, Path: path, State: worker.AdapterReady}}
		if got := r.Adapters(); !slices.Equal(got, want) || len(r.engine.list()) != 3 {
			t.Errorf("adopted %+v of %q", got, r.engine.list())
		}
		time.Sleep(2 * grace)
		if held := r.engine.list(); !slices.Equal(held, []string{kept.EngineName(), "own"}) {
			t.Errorf("the engine holds %q", held)
		}
	})
}

func TestDeletedFilesOfALoadedAdapterComeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, a := start(t, Config{}, nil), version(t, "a", "w")
		path := r.load(a).Path
		must(0, os.RemoveAll(path))
		time.Sleep(2 * auditEvery)
		r.want(a)
		if _, err := os.Stat(filepath.Join(path, loratest.Weights)); err != nil {
			t.Error(err)
		}
	})
}

func TestNothingIsUnloadedWhileCutOff(t *testing.T) {
	// The second outage starts too late to stop the adapter from retiring.
	for _, outageAt := range []time.Duration{0, grace} {
		synctest.Test(t, func(t *testing.T) {
			r, a := start(t, Config{}, nil), version(t, "a", "w")
			r.load(a)
			time.Sleep(outageAt)
			r.cutOff.Store(true)
			time.Sleep(5 * grace)
			r.want(a)
			r.cutOff.Store(false)
			time.Sleep(10 * time.Second)
			r.want()
		})
	}
}

func TestOnlyAnIdleAdapterGivesWay(t *testing.T) {
	size := version(t, "a", "a").Size()
	for limit, config := range map[string]Config{"count": {MaxLoaded: 2}, "bytes": {Store: lora.NewFileStore(t.TempDir(), sources, 2*size)}} {
		t.Run(limit, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r, a, b, c := start(t, config, nil), version(t, "a", "a"), version(t, "b", "b"), version(t, "c", "c")
				r.pin(a, b)
				r.load(a)
				r.load(b)
				r.refuse(c, http.StatusServiceUnavailable, "in use")
				r.want(a, b)

				// A replica that falls silent may still be serving what it last pinned.
				r.pin()
				r.Pin("other", []string{a.EngineName()})
				r.load(c)
				time.Sleep(10 * time.Second)
				r.want(a, c)
			})
		})
	}
}

func TestAHungUnloadHoldsUpNoOtherAdapterOrWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := Config{MaxLoaded: 2, Store: storeIn(t.TempDir())}
		stuck, healthy := start(t, config, nil), start(t, config, nil)
		a, b, c := version(t, "a", "a"), version(t, "b", "b"), version(t, "c", "c")
		for _, r := range []*rig{stuck, healthy} {
			r.pin(b)
			r.load(a)
			r.load(b)
		}
		stuck.engine.hangUnloads.Store(true)
		var waiting sync.WaitGroup
		waiting.Go(func() { healthy.load(c) })
		waiting.Go(func() { time.Sleep(20 * time.Second); stuck.load(b) })
		stuck.refuse(c, http.StatusServiceUnavailable, "in use")
		waiting.Wait()
		healthy.want(b, c)

		stuck.engine.hangUnloads.Store(false)
		stuck.load(c)
		stuck.want(b, c)
	})
}

func TestRoutersAreNeverToldOfAnAdapterThatIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const slots = 3
		r, random := start(t, Config{MaxLoaded: slots}, nil), rand.New(rand.NewPCG(1, 2))
		var versions []lora.Version
		for i := range 8 {
			versions = append(versions, version(t, fmt.Sprint("a", i), fmt.Sprint(i)))
		}
		var requests sync.WaitGroup
		for range 150 {
			v := versions[random.IntN(len(versions))]
			// A router acts on news that is up to two seconds old.
			told := readyNames(r.Adapters())
			requests.Go(func() { _, _ = r.Load(t.Context(), v) }) // it may find no room
			time.Sleep(time.Duration(random.Int64N(int64(2 * time.Second))))
			for _, name := range told {
				if !slices.Contains(r.engine.list(), name) {
					t.Fatalf("%s was offered, and is gone", name)
				}
			}
		}
		requests.Wait()
		time.Sleep(2 * grace)
		r.want()
		if calls := r.engine.loadCalls.Load(); r.engine.mostHeld != slots || calls < 20 {
			t.Errorf("the engine held up to %d adapters, over %d loads", r.engine.mostHeld, calls)
		}
	})
}
