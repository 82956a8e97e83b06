package scale

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/fleet"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/test/rig"
)

const (
	blockSize = 16
	// Each conversation is a system prompt that other workers hold too, and a tail of its own.
	systemBlocks     = 32
	systemPrompts    = 64
	systemsPerWorker = 8

	workersOnAConnection = 50
	workersInAProcess    = 5000 // each has a listener and the routers' connections, and a process may open only so many files
)

var (
	scope = block.NewScope("demo", "", "")

	blocksPerWorker = flag.Int("fleet.blocks", 27_000, "the blocks in each worker's cache")

	fleetWorkers = flag.Int("fleet.workers", -1, "be a child process of the benchmarks, with this many workers")
	fleetFirst   = flag.Int("fleet.first", 0, "the number of its first worker")
	fleetNATS    = flag.String("fleet.nats", "", "the URL of NATS; without one, it starts its own")
	fleetTail    = flag.Int("fleet.tail", 0, "the mean length of their conversations' own part, in blocks")
)

// A conversation's tokens follow from its three numbers.
type conversation struct{ system, id, tailBlocks int }

func (c conversation) tokens(buffer []uint32) []uint32 {
	buffer = append(buffer[:0], make([]uint32, (systemBlocks+c.tailBlocks)*blockSize+1)...)
	buffer[0], buffer[systemBlocks*blockSize] = uint32(c.system), uint32(c.id)
	return buffer
}

// conversationsOf fills a worker's cache with exactly blocksPerWorker.
func conversationsOf(worker, meanTail int) (held []conversation) {
	random := rand.New(rand.NewPCG(uint64(worker), 0))
	systems := random.Perm(systemPrompts)[:systemsPerWorker]
	for room := *blocksPerWorker - systemsPerWorker*systemBlocks; room > 0; {
		c := conversation{systems[len(held)%systemsPerWorker], worker**blocksPerWorker + len(held), min(1+random.IntN(2*meanTail-1), room)}
		held, room = append(held, c), room-c.tailBlocks
	}
	return held
}

// snapshotOf has the stores that an agent's mirror would give: parents first, and each child from an anchor.
func snapshotOf(worker, meanTail int) (stores []index.Change) {
	var buffer []uint32
	for i, c := range conversationsOf(worker, meanTail) {
		buffer = c.tokens(buffer)
		store := index.Change{Keys: scope.AppendKeys(nil, buffer, blockSize)}
		if i >= systemsPerWorker {
			store.Depth = index.AnchorFor(systemBlocks - 1)
			store.Keys = store.Keys[store.Depth:]
		}
		stores = append(stores, store)
	}
	return stores
}

func workerID(number int) string { return fmt.Sprint("worker-", number) }

// startEngine answers health probes. Each has a loopback address of its own, so that a large fleet leaves the ports of 127.0.0.1 free.
func startEngine(t testing.TB, number int) (url string) {
	listener, err := net.Listen("tcp", fmt.Sprintf("127.1.%d.%d:0", number/250, 1+number%250))
	if err != nil {
		t.Fatal(err)
	}
	engine := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})}}
	engine.Start()
	t.Cleanup(engine.Close)
	return engine.URL
}

const fleetIsUp = "the fleet is at "

// runFleet starts the child processes, and returns the URL of their NATS.
func runFleet(b *testing.B, workers, meanTail int) (natsURL string) {
	for first := 0; first == 0 || first < workers; first += workersInAProcess {
		child := rig.Run(b, os.Args[0], "-test.run=^$", "-test.bench=ChildProcess", "-test.benchtime=1x",
			fmt.Sprint("-fleet.workers=", min(workers-first, workersInAProcess)), fmt.Sprint("-fleet.first=", first), "-fleet.nats="+natsURL,
			fmt.Sprint("-fleet.tail=", meanTail), fmt.Sprint("-fleet.blocks=", *blocksPerWorker))
		natsURL = child.AwaitLine(fleetIsUp)[len(fleetIsUp):]
	}
	return natsURL
}

// BenchmarkChildProcess measures nothing. It is part of the fleet, until its parent ends it or dies.
func BenchmarkChildProcess(b *testing.B) {
	if *fleetWorkers < 0 {
		b.SkipNow()
	}
	parent, natsURL := os.Getppid(), *fleetNATS
	if natsURL == "" {
		natsURL = rig.StartNATS(b, server.Options{}).URL
	}
	var conn *fleet.Conn
	for i := *fleetFirst; i < *fleetFirst+*fleetWorkers; i++ {
		if i%workersOnAConnection == 0 {
			conn = rig.Connect(b, natsURL, zap.NewNop())
		}
		snapshot := func() ([]index.Change, error) { return snapshotOf(i, *fleetTail), nil }
		if _, err := rig.StartStandIn(conn, workerID(i), startEngine(b, i), 1, snapshot); err != nil {
			b.Fatal(err)
		}
	}
	fmt.Println("\n" + fleetIsUp + natsURL)
	for os.Getppid() == parent {
		time.Sleep(time.Second)
	}
}
