package scheduler

import (
	"slices"
	"testing"
	"time"
)

// line is a queue of named prompts in front of ranks that are all busy with a long prefill.
type line struct {
	*fleet
	queue    *Queue[string]
	tokens   map[string]int
	only     map[string]int // the rank that each can use
	running  []*Reservation // the latest on each rank
	sent     []string
	rescored int
}

func newLine(ranks, maxLength int) *line {
	l := &line{fleet: newFleet(Config{}, ranks), tokens: map[string]int{}, only: map[string]int{}}
	l.queue = NewQueue[string](l.Scheduler, maxLength, time.Minute)
	for rank := range ranks {
		l.running = append(l.running, l.bookOn(rank, demandOf(100000)))
	}
	return l
}

func (l *line) push(name string, tokens, priority int) (shed string) {
	l.tokens[name] = tokens
	shed, _ = l.queue.Push(l.now, name, Owner{Priority: priority}, demandOf(tokens), PrefillWork(tokens, 0))
	return shed
}

func (l *line) walk() {
	l.queue.Walk(l.now, func(name string) *Candidate {
		if l.rescored++; name == "unplaceable" {
			return nil
		}
		return &l.offers(demandOf(l.tokens[name]))[l.only[name]]
	}, func(name string) {
		l.sent = append(l.sent, name)
		l.running[l.only[name]] = l.bookOn(l.only[name], demandOf(l.tokens[name]))
	})
}

// serve ends the request on a rank, and lets the queue move.
func (l *line) serve(rank int) {
	l.Release(l.now, l.running[rank], 1)
	l.walk()
}

func (l *line) requireSent(t *testing.T, want ...string) {
	t.Helper()
	if !slices.Equal(l.sent, want) {
		t.Fatalf("sent %v, want %v", l.sent, want)
	}
}

func TestRequestsLeaveByPriorityAndThenShortestFirst(t *testing.T) {
	l := newLine(1, 10)
	l.push("long", 20000, 0)
	l.push("short", 5000, 0)
	l.push("short too", 5000, 0)
	l.push("background", 5000, -1)
	l.push("urgent", 50000, 1)
	l.walk()
	l.requireSent(t)
	for served := 1; served <= 5; served++ {
		l.serve(0)
		l.requireSent(t, []string{"urgent", "short", "short too", "long", "background"}[:served]...)
	}
}

func TestALongPromptAgesToTheFrontWellBeforeItsWaitRunsOut(t *testing.T) {
	l := newLine(1, 10)
	l.push("long", 1000000, 0)
	l.now = l.now.Add(16 * time.Second)
	l.push("short", 5000, 0)
	l.serve(0)
	l.requireSent(t, "long")
}

func TestAWaiterHoldsUpOnlyItsOwnSlot(t *testing.T) {
	l := newLine(2, 10)
	l.only["second"] = 1
	l.push("first", 5000, 1)
	l.push("second", 100, 0)
	l.serve(1)
	l.requireSent(t, "second")
	l.Release(l.now, l.running[0], 1)
	if l.queue.Admits(l.now, Owner{}, l.ranks[0]) || !l.queue.Admits(l.now, Owner{}, l.ranks[1]) {
		t.Error("a newcomer must wait for the awaited rank, and for that alone")
	}
	if got := l.Scheduler.fleet.queued(l.now, l.ranks[0]); got != 0 {
		t.Errorf("the walk left %v of held work on the rank", got)
	}
}

func TestHeldRequestsAreRescoredOnlyNowAndThen(t *testing.T) {
	l := newLine(1, 10)
	l.push("held", 5000, 0)
	for range 15 {
		l.walk()
		l.now = l.now.Add(10 * time.Millisecond)
	}
	if l.rescored != 2 {
		t.Errorf("scored %d times in 150 ms", l.rescored)
	}
}

func TestAWalkLooksOnlyAtTheFront(t *testing.T) {
	l := newLine(1, 1000)
	for i := range 500 {
		l.push(string(rune(i)), 5000, 0)
	}
	if l.walk(); l.rescored != walkLength || l.queue.Len() != 500 {
		t.Errorf("scored %d, kept %d", l.rescored, l.queue.Len())
	}
}

func TestAFullQueueShedsTheLowestPriority(t *testing.T) {
	l := newLine(1, 2)
	shed := []string{l.push("low", 5000, -1), l.push("long", 50000, 0), l.push("normal", 5000, 0), l.push("late", 100, 0)}
	if want := []string{"", "", "low", "late"}; !slices.Equal(shed, want) || l.queue.Len() != 2 {
		t.Errorf("shed %q and kept %d", shed, l.queue.Len())
	}
}

func TestRequestsThatGiveUpOrCannotBePlacedAreNeverSent(t *testing.T) {
	l := newLine(1, 10)
	l.push("old", 100, 0)
	l.now = l.now.Add(59 * time.Second)
	for _, name := range []string{"gone", "unplaceable", "patient"} {
		l.push(name, 100, 0)
	}
	l.queue.Remove("gone")
	if got := l.queue.Expire(l.now); got != nil || l.queue.LongestWait(l.now) != 59*time.Second {
		t.Fatalf("%v expired early; the longest wait is %v", got, l.queue.LongestWait(l.now))
	}
	if got := l.queue.Expire(l.now.Add(time.Second)); !slices.Equal(got, []string{"old"}) {
		t.Fatalf("%v expired", got)
	}
	l.serve(0)
	if l.requireSent(t, "patient"); l.queue.Len() != 0 {
		t.Errorf("%d still wait", l.queue.Len())
	}
}

func TestOnlyTheCostPolicyQueues(t *testing.T) {
	for _, policy := range Policies {
		f := newFleet(Config{Policy: policy}, 1)
		f.bookOn(0, demandOf(100000))
		if got := NewQueue[int](f.Scheduler, 10, time.Minute).Admits(f.now, Owner{}, f.ranks[0]); got == (policy == PolicyCost) {
			t.Errorf("%s admits to a busy rank: %v", policy, got)
		}
		if !NewQueue[int](f.Scheduler, 0, time.Minute).Admits(f.now, Owner{}, f.ranks[0]) {
			t.Errorf("%s holds a request with the queue off", policy)
		}
	}
}
