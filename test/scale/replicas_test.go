package scale

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/test/rig"
)

const (
	routedWorkers, routedTail = 1000, 128
	// Each of these holds one reservation at a time.
	schedulers = 1000
	routesEach = 6
)

// cpuOf reads a process's own clock, whose id clock_getcpuclockid(3) makes in the same way.
func cpuOf(p *rig.RouterProcess) time.Duration { return read(int32(^p.PID()<<3 | 2)) }

// BenchmarkReplicas has external schedulers reserve and release over gRPC, at one rate that is spread evenly over the replicas.
func BenchmarkReplicas(b *testing.B) {
	binary, natsURL := rig.Build(b, rig.Command), runFleet(b, routedWorkers, routedTail)
	var replicas []*rig.RouterProcess
	for _, count := range []int{1, 2, 4} {
		for len(replicas) < count {
			replica := rig.RunRouter(b, binary, "--nats", natsURL, "--tokenizer", "builtin", "--ready-timeout", "2m")
			replica.AwaitLine(`"msg":"ready"`)
			replicas = append(replicas, replica)
		}
		report := func(value float64, unit string) { b.ReportMetric(value, fmt.Sprint(count, "x-", unit)) }
		idle := 1.0
		for range 3 { // a replica that has just started is still collecting the garbage of its snapshots
			_, busy := measureCPU(replicas, func() { time.Sleep(2 * time.Second) })
			idle = min(idle, busy)
		}
		microsForARoute := func(measured, routing []*rig.RouterProcess) float64 {
			seconds, busy := measureCPU(measured, func() { route(b, routing, schedulers, routesEach, time.Second) })
			return 1e6 * (busy - idle) * seconds / (schedulers * routesEach)
		}
		micros := microsForARoute(replicas, replicas)
		report(micros, "µs-each/route")
		report(1e6*(1-idle)/micros, "routes/s-derived") // with a core for each replica
		switch count {
		case 1:
			const clients, each = 32, 400
			seconds, busy := measureCPU(replicas, func() { route(b, replicas, clients, each, 0) })
			report(clients*each/seconds, "routes/s-flat-out")
			report(busy, "cores-flat-out")
		case 2:
			b.ReportMetric(microsForARoute(replicas[1:], replicas[:1]), "µs/route-heard")
		}
	}
	b.ReportMetric(0, "ns/op")
}

// measureCPU returns how long some work took, and the mean share of a core that a replica used meanwhile.
func measureCPU(replicas []*rig.RouterProcess, work func()) (seconds, cores float64) {
	var used time.Duration
	for _, replica := range replicas {
		used -= cpuOf(replica)
	}
	start := time.Now()
	work()
	seconds = time.Since(start).Seconds()
	for _, replica := range replicas {
		used += cpuOf(replica)
	}
	return seconds, used.Seconds() / seconds / float64(len(replicas))
}

// routed numbers the routes, each of which continues a conversation that some worker holds.
var routed atomic.Int64

// route has each of some clients make so many reservations in turn, and hold each for a while.
func route(b *testing.B, replicas []*rig.RouterProcess, clients, each int, hold time.Duration) {
	var connections []pb.RouterClient
	for _, replica := range replicas {
		connections = append(connections, pb.NewRouterClient(replica.Dial()))
	}
	var running sync.WaitGroup
	for i := range clients {
		running.Go(func() {
			time.Sleep(hold * time.Duration(i) / time.Duration(clients))
			for range each {
				if err := routeOnce(b, connections[i%len(connections)], hold); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	running.Wait()
}

func routeOnce(b *testing.B, client pb.RouterClient, hold time.Duration) error {
	number := int(routed.Add(1))
	held := conversationsOf(rand.New(rand.NewPCG(uint64(number), 2)).IntN(routedWorkers), routedTail)
	next := held[number%len(held)]
	next.tailBlocks += 4
	reserved, err := client.Reserve(b.Context(), &pb.ReserveRequest{TokenIds: next.tokens(nil)})
	if err == nil {
		_, err = client.PrefillDone(b.Context(), &pb.PrefillDoneRequest{ReservationId: reserved.ReservationId})
	}
	if err == nil {
		time.Sleep(hold)
		_, err = client.Release(b.Context(), &pb.ReleaseRequest{ReservationId: reserved.ReservationId})
	}
	return err
}
