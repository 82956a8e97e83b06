package e2e

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

var splitStream = longStream(splitBody(openai.Chat, 1))

// start sends a request in the background.
func (f *splitFleet) start(ctx context.Context, body rig.Body) <-chan rig.Reply {
	replies := make(chan rig.Reply, 1)
	go func() {
		reply, _ := f.Try(ctx, http.MethodPost, f.URL+string(openai.Chat), body) // one that failed has no status
		replies <- reply
	}()
	return replies
}

// only drains every worker but the named ones, until the result is called.
func (f *splitFleet) only(names string) (undo func()) {
	each := func(verb string) {
		for name := range f.workers {
			if !strings.Contains(names, name) {
				f.Call(http.MethodPost, "/v1/router/workers/"+name+verb, nil, nil)
			}
		}
	}
	each("/drain")
	return func() { each("/undrain") }
}

func (f *splitFleet) awaitOpenOn(name string) {
	f.t.Helper()
	rig.Eventually(f.t, name+" has the request", func() bool { return f.workers[name].Open() == 1 })
}

func (f *splitFleet) wantWhole(reply rig.Reply) {
	f.t.Helper()
	if got := readStream(f.t, reply.Body); reply.Status != http.StatusOK || got.sent != 30 || !got.ended || got.failure != "" || got.roles != 1 {
		f.t.Errorf("the client got %+v, in %v", got, reply)
	}
}

func TestASplitSurvivesEitherWorkerDyingAtEachStage(t *testing.T) {
	stages := map[string]struct {
		held        string
		afterTokens int
		victim      string
	}{
		"prefill dies before its prompt":     {"p1", 0, "p1"},
		"prefill dies before its reply":      {"p1", 1, "p1"},
		"prefill dies before the transfer":   {"d1", 0, "p1"},
		"decode dies during the prefill":     {"p1", 0, "d1"},
		"decode dies before the transfer":    {"d1", 0, "d1"},
		"decode dies with the KV":            {"d1", 10, "d1"},
		"prefill dies while the other talks": {"d1", 10, "p1"},
	}
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		for name, stage := range stages {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				f := startSplitFleet(t, sim.Config{Engine: engine}, "p1 p2 d1 d2")
				undo, release := f.only("p1 d1"), f.workers[stage.held].Hold(stage.afterTokens)
				replies := f.start(t.Context(), splitStream)
				f.awaitOpenOn(stage.held)
				rig.Eventually(t, "the stage is reached", func() bool {
					return stage.afterTokens == 0 || int(f.workers[stage.held].Stats().GeneratedTokens) >= stage.afterTokens
				})
				undo()
				f.workers[stage.victim].Kill()
				release()
				f.wantWhole(<-replies)
				f.awaitQuiet()
				if engine == sim.VLLM {
					rig.Eventually(t, "no KV is held", func() bool { return f.workers["p2"].Stats().HeldTransfers == 0 })
				}
			})
		}
	})
}

func TestAClientThatLeavesEndsBothLegs(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p d")
		for i, stage := range []struct {
			held        string
			afterTokens int
		}{{"p", 0}, {"p", 1}, {"d", 0}, {"d", 3}} {
			// A prompt that its client gave up on would be kept from the same worker.
			for _, body := range []rig.Body{longStream(splitBody(openai.Chat, i)), splitBody(openai.Chat, 10+i)} {
				release := f.workers[stage.held].Hold(stage.afterTokens)
				ctx, leave := context.WithCancel(t.Context())
				replies := f.start(ctx, body)
				f.awaitOpenOn(stage.held)
				leave()
				<-replies
				f.awaitQuiet()
				release()
			}
		}
		if engine == sim.VLLM {
			f.awaitFreed()
		}
		if problems := append(f.State("p").Problems, f.State("d").Problems...); len(problems) > 0 {
			t.Errorf("the workers have %v", problems)
		}
	})
}

// awaitFreed fails long before a lease would run out.
func (f *splitFleet) awaitFreed() {
	f.t.Helper()
	rig.Eventually(f.t, "the prefill worker holds no KV", func() bool { return f.workers["p"].Stats().HeldTransfers == 0 })
	if expired := f.workers["p"].Stats().ExpiredTransfers; expired > 0 {
		f.t.Errorf("%d leases ran out", expired)
	}
}

func TestKVThatNoDecodeLegReadsIsFreedAtOnce(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{}, "p d1 d2")
	// vLLM's Messages API frees nothing when it refuses a request.
	if reply := f.Post(openai.Messages, splitBody(openai.Messages, 1).With("max_tokens", 1<<20)); reply.Status != http.StatusBadRequest {
		t.Errorf("the answer is %v", reply)
	}
	f.awaitFreed()

	undo, release := f.only("p d1"), f.workers["p"].Hold(0)
	replies := f.start(t.Context(), splitStream)
	f.awaitOpenOn("p")
	undo()
	f.workers["d1"].Kill()
	release()
	f.wantWhole(<-replies)
	f.awaitFreed()
}

func TestADecodeWorkerServesAloneIfItCan(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p d")
		for _, fail := range []func(){
			func() { setFaults(t, f.workers["p"], sim.Faults{Status: http.StatusBadRequest}) },
			func() { setFaults(t, f.workers["p"], sim.Faults{Status: http.StatusInternalServerError}) },
			func() { setFaults(t, f.workers["p"], sim.Faults{FailTransfers: true}) },
			func() { setFaults(t, f.workers["p"], sim.Faults{Status: http.StatusTooManyRequests}) },
			f.workers["p"].Kill,
			func() { rig.Eventually(t, "p is down", func() bool { return !f.State("p").Healthy }) },
		} {
			fail()
			if reply := f.Post(openai.Chat, splitStream); engine != sim.SGLang {
				f.wantWhole(reply)
			} else if reply.Status == http.StatusOK && readStream(t, reply.Body).failure == "" {
				t.Errorf("a decode worker that cannot prefill answered %v", reply)
			}
			f.awaitQuiet()
		}
	})
}

func TestAPrefillWorkerThatHangsIsLeft(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p1 p2 d")
		undo := f.only("p1 d")
		f.Served(openai.Chat, splitStream)
		setFaults(t, f.workers["p1"], sim.Faults{Hang: true})
		replies := f.start(t.Context(), splitStream)
		rig.Eventually(t, "p1 has the request", func() bool { return f.workers["p1"].Stats().Received == 2 })
		undo()
		f.wantWhole(<-replies)
		f.awaitQuiet()
	})
}

func TestAPrefillWorkerThatFailsIsEjectedAndReturns(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{}, "p d1 d2")
	setFaults(t, f.workers["p"], sim.Faults{Status: http.StatusInternalServerError})
	seed := 0
	serveUntil := func(what string, healthy bool) {
		rig.Eventually(t, what, func() bool {
			seed++
			f.Served(openai.Chat, splitBody(openai.Chat, seed))
			return f.State("p").Healthy == healthy
		})
	}
	serveUntil("p is ejected", false)
	setFaults(t, f.workers["p"], sim.Faults{})
	serveUntil("p returns", true)
	if f.transfers() < 3 || f.State("d1").Ejections+f.State("d2").Ejections > 0 {
		t.Errorf("its trials made %d transfers, and the workers are %+v", f.transfers(), f.Core.Workers())
	}
}

func TestFailingTransfersAreNamedAndEjectNobody(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f, seed := startSplitFleet(t, sim.Config{Engine: engine}, "p d1 d2"), 0
		serveUntil := func(raised bool, check func(rig.Reply)) {
			rig.Eventually(t, "the problem comes or goes", func() bool {
				seed++
				check(f.Post(openai.Chat, longStream(splitBody(openai.Chat, seed))))
				return worker.HasProblem(f.State("d1").Problems, worker.CannotSplit) == raised
			})
		}
		setFaults(t, f.workers["d1"], sim.Faults{FailTransfers: true})
		undo := f.only("p d1")
		serveUntil(true, func(reply rig.Reply) {
			if engine != sim.SGLang {
				f.wantWhole(reply)
			}
		})
		undo()
		f.wantWhole(f.Post(openai.Chat, splitStream))
		setFaults(t, f.workers["d1"], sim.Faults{})
		f.only("p d1")
		serveUntil(false, f.wantWhole)
		for _, state := range f.Core.Workers() {
			if state.Ejections > 0 || len(state.Problems) > 0 {
				t.Errorf("%s was ejected %d times, and has %v", state.ID, state.Ejections, state.Problems)
			}
		}
	})
}

func TestAStreamThatIsResumedIsSplitAgain(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p a b")
		for endpoint, body := range resumable {
			want := readStream(t, f.Served(endpoint, longStream(body)).Body)
			before := f.transfers()
			got, id := interrupt(t, f.Router, f.workers["a"], endpoint, longStream(body), func() {
				f.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
			})
			if tries := outcomes(f.Router, id); got != want || tries != "[a moved false][b served true]" || f.transfers() != before+2 {
				t.Errorf("after %s and %d transfers the client got\n%+v, and an unbroken stream gives\n%+v", tries, f.transfers()-before, got, want)
			}
			f.Call(http.MethodPost, "/v1/router/workers/a/undrain", nil, nil)
		}
	})
}

// SGLang's prefill worker idles until the decode worker has room, which must not look like a stall.
func TestAPrefillLegWaitsForABusyDecodeWorker(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.SGLang}, "p1 p2 d")
	f.Served(openai.Chat, splitStream)
	release := f.workers["d"].Hold(0)
	bodies := []rig.Body{splitBody(openai.Chat, 2), splitBody(openai.Chat, 3)}
	first, second := f.start(t.Context(), bodies[0].With("max_tokens", nil)), f.start(t.Context(), bodies[1].With("max_tokens", nil))
	rig.Eventually(t, "both requests wait", func() bool { return f.workers["d"].Open() == 2 })
	time.Sleep(3 * time.Second) // twice what a stall takes
	release()
	for _, reply := range []rig.Reply{<-first, <-second} {
		if tries := outcomes(f.Router, reply.Header.Get("X-Request-Id")); tries != "[d served false]" {
			t.Errorf("the attempts are %s", tries)
		}
	}
}
