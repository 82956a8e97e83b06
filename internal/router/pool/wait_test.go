package pool

import (
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/scheduler"
)

func TestTheWaitCountsFromArrivalThroughQueueAndHold(t *testing.T) {
	for _, queuedFirst := range []time.Duration{0, 5 * time.Second, 9500 * time.Millisecond} {
		r := newAgentRig(Config{QueueLength: 10, QueueWait: 10 * time.Second})
		for _, w := range r.workers {
			w.Ranks[0].Load().SetPeers(scheduler.Load{Prefill: 1e6})
		}
		request := turnOf(100, 0)
		request.Tenant = "busy"
		b := &Reservation{request: request, settled: func(*Reservation) {}, arrival: r.now.Add(-queuedFirst), entry: r.admission.entryOf(r.now, request)}
		best := r.scoreOrHold(r.now, b)
		if overdue := queuedFirst > 9*time.Second; overdue != (best != nil) {
			t.Fatalf("after %v in the queue, it is held: %v", queuedFirst, best == nil)
		}
		if best != nil {
			r.enter(r.now, b, best)
		}
		if r.wait(10*time.Second - queuedFirst + TickInterval); b.Chosen() == nil && b.Err == nil {
			t.Errorf("after %v in the queue, it waits longer than the limit", queuedFirst)
		}
	}
}

func TestOutputThatIsSettledCountsForFairShare(t *testing.T) {
	for _, heavy := range []string{"x", "y"} {
		r := newRig(queued, 1)
		waiting := map[string][]*Reservation{}
		for i := range 8 {
			request := ask(i, 10_000, 0, 0)
			request.Tenant = []string{"x", "y"}[i%2]
			waiting[request.Tenant] = append(waiting[request.Tenant], r.submit(request))
		}
		last := ""
		for range 8 {
			for tenant, list := range waiting {
				if len(list) == 0 || list[0].Chosen() == nil {
					continue
				}
				if tenant == heavy {
					list[0].Settle(100_000)
				}
				r.Release(r.now, list[0], true, 0)
				waiting[tenant], last = list[1:], tenant
				break
			}
		}
		if last != heavy {
			t.Errorf("%s streamed the most, and %s was served last", heavy, last)
		}
	}
}
