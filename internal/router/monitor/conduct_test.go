package monitor

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/engine/generic"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// fleet is a group of workers on a clock that only the test moves.
type fleet struct {
	Group
	now time.Time
}

func newFleet(size int) *fleet {
	f, p := &fleet{now: time.Unix(1e9, 0)}, pool.New(pool.Config{})
	for i := range size {
		status := worker.Status{Info: worker.Info{ID: fmt.Sprint(i), BlockSize: 16}, Ranks: make([]worker.Rank, 1)}
		New(f.now, p.Add(status, generic.Dialect{}), &f.Group, Surroundings{})
	}
	return f
}

func (f *fleet) send(to int, a Attempt) *Attempt {
	a.Endpoint = openai.Chat
	f.monitors[to].Sent(f.now, &a)
	return &a
}

func (f *fleet) end(a *Attempt, verdict Verdict, status int) (worthRetrying bool) {
	a.Status, f.now = status, f.now.Add(10*time.Millisecond)
	return a.monitor.Ended(f.now, a, verdict, &Result{Reservation: &pool.Reservation{}, Usage: openai.Usage{Output: 10}})
}

// failOver has one worker fail a request, and another serve it.
func (f *fleet) failOver(from, to int, status int) {
	failed := f.send(from, Attempt{})
	f.end(failed, JudgeStatus(status), status)
	f.end(f.send(to, Attempt{Earlier: []*Attempt{failed}}), Served, 0)
}

func (f *fleet) firstIsOut() bool { return f.monitors[0].worker.Health == pool.Ejected }

func TestHalfOfTheWorkersStayInService(t *testing.T) {
	for size, want := range map[int]int{2: 1, 3: 1, 4: 2, 8: 4} {
		f := newFleet(size)
		for bad := 1; bad < size; bad++ {
			for range 10 {
				f.failOver(bad, 0, http.StatusInternalServerError)
			}
		}
		if len(f.ejected) != want {
			t.Errorf("%d of %d workers are ejected, want %d", len(f.ejected), size, want)
		}
	}
}

func TestAFullWorkerIsPassedOverButNotEjected(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		f := newFleet(2)
		long := f.send(0, Attempt{})
		for range 500 {
			f.failOver(0, 1, status)
		}
		if w := f.monitors[0].worker; f.firstIsOut() || !w.Busy {
			t.Fatalf("after %d, a worker with a request in hand has health %d and is busy: %v", status, w.Health, w.Busy)
		}
		f.end(long, Served, 0)
		if f.monitors[0].worker.Busy {
			t.Error("it is still passed over after it has finished a request")
		}
	}
}

func TestTrialsBackOffAndAWorkerWithNoTrafficReturnsWithinAMinute(t *testing.T) {
	f := newFleet(2)
	for range strikesToEject {
		f.failOver(0, 1, http.StatusInternalServerError)
	}
	trials := 0
	for range 600 {
		f.now = f.now.Add(time.Second)
		if due := f.DueForTrial(f.now); due != nil {
			due.StartTrial(f.now)
			f.failOver(0, 1, http.StatusInternalServerError)
			trials++
		}
		f.monitors[0].Tick(f.now)
	}
	if !f.firstIsOut() || trials < 35 || trials > 45 {
		t.Fatalf("in ten minutes it had %d trials, and is out: %v", trials, f.firstIsOut())
	}
	f.monitors[0].Tick(f.now.Add(time.Minute))
	if f.firstIsOut() {
		t.Error("it stays out")
	}
}

func TestAPinnedRequestCannotEjectAWorker(t *testing.T) {
	f := newFleet(2)
	for range 100 {
		f.end(f.send(1, Attempt{}), Served, 0)
		broken := f.send(0, Attempt{Streamed: true, Pinned: true})
		f.monitors[0].FirstOutput(f.now, broken)
		f.end(broken, Broken, 0)
	}
	if f.firstIsOut() {
		t.Error("it is ejected")
	}
}

func TestARefusalThatPeersShareIsAskedOnlyOnce(t *testing.T) {
	f := newFleet(2)
	refuse := func(by int, message string, earlier ...*Attempt) (*Attempt, bool) {
		f.end(f.send(by, Attempt{}), Served, 0)
		f.end(f.send(1-by, Attempt{}), Served, 0)
		a := f.send(by, Attempt{Message: []byte(message), Earlier: earlier})
		return a, f.end(a, Rejected, http.StatusBadRequest)
	}
	first, retried := refuse(0, "9000 tokens are too many")
	refuse(1, "9000 tokens are too many", first)
	_, again := refuse(0, "12345 tokens are too many")
	_, other := refuse(0, "tools need a flag")
	if !retried || again || !other {
		t.Errorf("retried: the first %v, its like %v, another %v", retried, again, other)
	}
}

func TestAStreamBehindALongUnstreamedAnswerIsNotStalled(t *testing.T) {
	for _, maxTokens := range []int{0, 50_000} {
		f := newFleet(2)
		f.end(f.send(1, Attempt{}), Served, 0)
		f.send(0, Attempt{MaxTokens: maxTokens})
		f.send(0, Attempt{Streamed: true})
		if stalled := f.monitors[0].Tick(f.now.Add(time.Minute)); len(stalled) > 0 {
			t.Errorf("behind an answer with max_tokens %d, %d attempts are stalled", maxTokens, len(stalled))
		}
	}
}

func TestAClientsSecondTryBlamesTheFirstWorkerOnlyIfItAsksForTheSame(t *testing.T) {
	for second, want := range map[*Attempt]bool{{MaxTokens: 4000}: true, {MaxTokens: 1}: false, {MaxTokens: 4000, Streamed: true}: false} {
		f := newFleet(2)
		first := f.send(0, Attempt{MaxTokens: 4000})
		f.now = f.now.Add(10 * time.Second)
		f.end(first, Abandoned, 0)
		second.Earlier = []*Attempt{f.Unanswered(f.now, 0)}
		f.end(f.send(1, *second), Served, 0)
		if f.firstIsOut() != want {
			t.Errorf("after %+v the first worker is out: %v", second, f.firstIsOut())
		}
	}
}

func TestOnlyASilenceThatNoWorkExplainsIsAStall(t *testing.T) {
	for name, c := range map[string]struct {
		attempt Attempt
		works   bool
		want    bool
	}{
		"a short stream":                     {Attempt{Streamed: true, Work: 100}, false, true},
		"a short stream on a busy worker":    {Attempt{Streamed: true, Work: 100}, true, false},
		"a long prompt":                      {Attempt{Streamed: true, Work: 350_000}, false, false},
		"a short unstreamed answer":          {Attempt{MaxTokens: 16}, false, true},
		"a long unstreamed answer":           {Attempt{MaxTokens: 8000}, false, false},
		"an unstreamed answer with no limit": {Attempt{}, false, false},
	} {
		f := newFleet(2)
		f.end(f.send(1, Attempt{}), Served, 0)
		f.send(0, c.attempt)
		var stalled bool
		for range 10 {
			if f.now = f.now.Add(time.Second); c.works {
				f.monitors[0].Working()
			}
			stalled = stalled || len(f.monitors[0].Tick(f.now)) > 0
		}
		if stalled != c.want {
			t.Errorf("%s is stalled within 10 s: %v", name, stalled)
		}
	}
}

func TestAPauseOfTheRoutersOwnIsNoStall(t *testing.T) {
	f := newFleet(2)
	f.end(f.send(1, Attempt{}), Served, 0)
	a := f.send(0, Attempt{Streamed: true, Work: 100})
	stalledAfter := func(wait time.Duration) bool {
		f.now = f.now.Add(wait)
		return len(f.monitors[0].Tick(f.now)) > 0
	}
	if a.SetPaused(f.now, true); stalledAfter(5 * time.Second) {
		t.Error("it is stalled while nobody reads")
	}
	if a.SetPaused(f.now, false); stalledAfter(time.Second) || !stalledAfter(3*time.Second) {
		t.Error("its silence does not count from the end of the pause")
	}
}

func TestAnEjectedWorkerThatIsOutAnywayKeepsNoOtherFromBeingEjected(t *testing.T) {
	for name, takeOut := range map[string]func(*fleet, *Monitor){
		"drained": func(_ *fleet, m *Monitor) { m.worker.Draining = true },
		"dead":    func(f *fleet, _ *Monitor) { f.end(f.send(1, Attempt{}), Unreachable, 0) },
	} {
		f := newFleet(3)
		for range 10 {
			f.failOver(1, 2, http.StatusInternalServerError)
		}
		takeOut(f, f.monitors[1])
		for range 10 {
			f.failOver(0, 2, http.StatusInternalServerError)
		}
		if !f.firstIsOut() {
			t.Errorf("beside a %s worker, one of the two that work cannot be ejected", name)
		}
	}
}
