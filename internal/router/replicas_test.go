package router

import (
	"fmt"
	"runtime"
	"sync"
	"testing"

	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A join that many requests have waited for takes a while to let go of the model's lock. The state comes just then.
func TestAWorkerMissesNoStateThatComesWhileItJoins(t *testing.T) {
	const waiters = 500
	b := newBench(t, scheduler.Config{})
	status := *b.join("first", worker.Exact)
	lock := &b.Members.get("first").model.mu
	for i := range 20 {
		status.ID = fmt.Sprint(i)
		state := peers.State{Replica: "peer", Version: uint64(i), Loads: peers.Loads{{Worker: status.ID}: {Requests: 1}}}
		var waiting, all sync.WaitGroup
		b.Replicas.locked(func() { // which holds the join up under the model's lock
			all.Go(func() { b.Members.Heartbeat(status) })
			for lock.TryRLock() {
				lock.RUnlock()
				runtime.Gosched()
			}
			waiting.Add(waiters)
			for range waiters {
				all.Go(func() {
					waiting.Done()
					b.Members.each(func(*member) {})
					b.Replicas.ReceiveState(state)
				})
			}
			waiting.Wait()
		})
		if all.Wait(); b.requests(status.ID) != 1 {
			t.Fatalf("worker %d has %d requests, and the latest state says 1", i, b.requests(status.ID))
		}
	}
}

func TestPeerLoadReachesEachRankThatAWorkerHas(t *testing.T) {
	b := newBench(t, scheduler.Config{})
	status := b.join("a", worker.Exact)
	status.Ranks = append(status.Ranks, status.Ranks[0])
	b.beat(status)
	for version, c := range []struct {
		loads peers.Loads
		want  [2]int
	}{
		{peers.Loads{{Worker: "a"}: {Requests: 1}, {Worker: "a", Rank: 1}: {Requests: 2}, {Worker: "a", Rank: 2}: {Requests: 4}}, [2]int{1, 2}},
		{peers.Loads{{Worker: "a", Rank: 1}: {Requests: 2}}, [2]int{0, 2}},
	} {
		b.Replicas.ReceiveState(peers.State{Replica: "peer", Version: uint64(version), Loads: c.loads})
		ranks := b.Members.get("a").Ranks
		if got := [2]int{ranks[0].Load().PeerRequests(), ranks[1].Load().PeerRequests()}; got != c.want {
			t.Errorf("after %v, the ranks have %v", c.loads, got)
		}
	}
}
