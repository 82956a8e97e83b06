//go:build chaos

package chaos

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/test/rig"
)

const natsCount, workerCount, routerCount = 3, 8, 3

// A service is a process that comes back with the same arguments.
type service struct {
	*rig.Process
	restart func()
}

func runService(t *testing.T, binary string, args ...string) *service {
	s := &service{}
	s.restart = func() { s.Process = rig.Run(t, binary, args...) }
	s.restart()
	return s
}

type fleet struct {
	t       *testing.T
	binary  string
	natsURL string
	ports   map[int]bool

	nats, workers, agents []*service
	routers               [routerCount]*rig.RouterProcess
}

func startFleet(t *testing.T) *fleet {
	f := &fleet{t: t, binary: rig.Build(t, rig.Command), ports: map[int]bool{}}
	f.startNATS(rig.Build(t, "github.com/nats-io/nats-server/v2"))
	for i := range workerCount {
		f.workers = append(f.workers, runService(t, f.binary, "sim", "--name", rig.Name(i), "--cache-tokens", "20000",
			"--listen", "127.0.0.1:"+f.freePort(), "--events-port", f.freePort(), "--replay-port", f.freePort()))
	}
	for _, w := range f.workers {
		f.agents = append(f.agents, runService(t, f.binary, "agent", "--worker", w.AwaitLine("http://"), "--nats", f.natsURL, "--state-dir", t.TempDir()))
	}
	for i := range f.routers {
		f.startRouter(i)
	}
	f.awaitMode("exact")
	return f
}

// freePort keeps below the ports that the system hands out, which a connection could take while their owner is dead.
func (f *fleet) freePort() string {
	for range 1000 {
		port := 20_000 + rand.IntN(10_000)
		if f.ports[port] {
			continue
		}
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil && listener.Close() == nil {
			f.ports[port] = true
			return strconv.Itoa(port)
		}
	}
	f.t.Fatal("no port is free")
	return ""
}

func (f *fleet) startNATS(binary string) {
	const base = "nats://127.0.0.1:"
	var ports, urls, routes []string
	for i := range natsCount {
		ports = append(ports, f.freePort())
		urls, routes = append(urls, base+ports[i]), append(routes, base+f.freePort())
	}
	for i := range natsCount {
		f.nats = append(f.nats, runService(f.t, binary, "--name", fmt.Sprint("nats", i), "--addr", "127.0.0.1", "--port", ports[i],
			"--jetstream", "--store_dir", f.t.TempDir(), "--cluster_name", "chaos", "--cluster", routes[i], "--routes", strings.Join(routes, ",")))
	}
	for _, n := range f.nats {
		n.AwaitLine("Server is ready")
	}
	f.natsURL = strings.Join(urls, ",")
}

// startRouter returns once a load balancer would take it in.
func (f *fleet) startRouter(i int) {
	f.routers[i] = rig.RunRouter(f.t, f.binary, "--nats", f.natsURL)
	f.awaitReady(f.routers[i])
}

func (f *fleet) awaitReady(r *rig.RouterProcess) {
	rig.Eventually(f.t, "a router is ready", func() bool { return r.Do(http.MethodGet, r.AdminURL+"/readyz", nil).Status == http.StatusOK })
}

func workersOf(r *rig.RouterProcess) []*pb.Worker {
	var list pb.ListWorkersResponse
	r.Call(http.MethodGet, "/v1/router/workers", nil, &list)
	return list.Workers
}

// awaitAll waits until every router has every worker, in a state that holds.
func (f *fleet) awaitAll(what string, holds func(*pb.Worker) bool) {
	f.t.Helper()
	for _, r := range f.routers {
		rig.Eventually(f.t, what, func() bool {
			workers := workersOf(r)
			return len(workers) == workerCount && !slices.ContainsFunc(workers, func(w *pb.Worker) bool { return !holds(w) })
		})
	}
}

func (f *fleet) awaitMode(mode string) {
	f.t.Helper()
	f.awaitAll("every worker is healthy and "+mode, func(w *pb.Worker) bool { return w.Healthy && w.Mode == mode })
}

func (f *fleet) busiestWorker() int {
	workers := workersOf(f.routers[0])
	return slices.Index(workers, slices.MaxFunc(workers, func(a, b *pb.Worker) int { return int(a.ActiveRequests) - int(b.ActiveRequests) }))
}
