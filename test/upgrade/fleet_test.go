//go:build upgrade

package upgrade

import (
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

const (
	natsToken = "nats-token"
	// The engines keep so few batches that an agent which starts can know the older ones only from a checkpoint.
	replayBatches = 128
)

// fleet is routers and agents under load. Each is replaced by a process with the same flags and folders.
type fleet struct {
	t           *testing.T
	credentials credentials
	engines     []*sim.Server

	routers                 []*router
	agents                  []*rig.Process
	routerFlags, agentFlags [][]string
	traces                  []string // a file for each router

	load         *load
	registry     *registry
	stopped      []*rig.Process
	stoppedLive  int // the processes that were told to stop while a stream was open
	promptsSoFar int
}

func newFleet(t *testing.T, engines int) *fleet {
	config := sim.Config{Speedup: 1, APIKey: workerKey, CacheTokens: 2_000_000, ReplayBuffer: replayBatches}
	return &fleet{t: t, credentials: newCredentials(t), engines: rig.Workers(t, engines, config)}
}

// startReplicas starts two routers and three agents of the release, around a NATS server.
func startReplicas(t *testing.T) *fleet {
	f := newFleet(t, 3)
	nats := startNATS(t)
	for _, engine := range f.engines {
		f.addAgent(engine, nats...)
	}
	f.addRouter(nats...)
	f.addRouter(nats...)
	f.warmUp()
	return f
}

// startReplicasWithWorkers starts two routers of the release that each run an agent for every engine.
func startReplicasWithWorkers(t *testing.T) *fleet {
	f := newFleet(t, 2)
	flags := append(startNATS(t), rig.Flags(f.engines...)...)
	f.addRouter(flags...)
	f.addRouter(flags...)
	f.warmUp()
	return f
}

func startNATS(t *testing.T) (flags []string) {
	return []string{"--nats", rig.StartNATS(t, server.Options{Authorization: natsToken}).URL, "--nats-token-file", writeFile(t, natsToken)}
}

// startSingleRouter starts a router of the release that embeds NATS. It runs one engine's agent itself.
func startSingleRouter(t *testing.T) *fleet {
	f := newFleet(t, 2)
	address, token := fmt.Sprint("127.0.0.1:", rig.ReservePort(t, "127.0.0.1")), writeFile(t, natsToken)
	f.addRouter("--worker", f.engines[0].Spec(), "--nats-listen", address, "--nats-token-file", token)
	f.addAgent(f.engines[1], "--nats", "nats://"+address, "--nats-token-file", token)
	f.warmUp()
	return f
}

func (f *fleet) addRouter(flags ...string) {
	trace := filepath.Join(f.t.TempDir(), "trace.jsonl")
	flags = slices.Concat(flags, []string{"--state-dir", f.t.TempDir(), "--record", trace, "--drain-pause", "0s"})
	f.routerFlags, f.traces = append(f.routerFlags, flags), append(f.traces, trace)
	f.routers = append(f.routers, startRouter(f.t, release, f.credentials, flags...))
}

func (f *fleet) addAgent(engine *sim.Server, flags ...string) {
	flags = slices.Concat([]string{
		"agent", "--worker", engine.Spec(), "--worker-key-file", writeFile(f.t, workerKey), "--state-dir", f.t.TempDir(), "--log-format", "json",
	}, flags)
	f.agentFlags = append(f.agentFlags, flags)
	f.agents = append(f.agents, rig.Run(f.t, string(release), flags...))
}

// warmUp has the release store all that it can, and starts the load.
func (f *fleet) warmUp() {
	f.awaitExact()
	f.registry = fillRegistry(f.t, f.routers[0])
	for i, engine := range f.engines {
		rig.AwaitSubscriber(f.t, engine)
		f.sendDirectly(i, oldPrompt(i))
		for filler := range replayBatches {
			f.routers[0].Do(http.MethodPost, engine.URL()+string(openai.Completions), completion("demo", rig.Tokens(1000+filler, 17)))
		}
	}
	f.registry.check(f.routers)
	f.load = startLoad(f.t, f.routers)
	f.check()
}

func (f *fleet) awaitExact() {
	f.t.Helper()
	for _, r := range f.routers {
		r.awaitExact(len(f.engines))
	}
}

func (f *fleet) stop(p *rig.Process) {
	f.t.Helper()
	if f.load.streams.Load() > 0 {
		f.stoppedLive++
	}
	if p.Signal(syscall.SIGTERM); p.ExitCode() != 0 {
		f.t.Fatal("a process did not exit cleanly")
	}
	f.stopped = append(f.stopped, p)
}

func (f *fleet) replaceRouter(i int, b binary) {
	f.t.Logf("router %d becomes %v", i, b)
	f.load.balance(slices.Delete(slices.Clone(f.routers), i, i+1))
	f.stop(f.routers[i].Process)
	recorded := readFile(f.t, f.traces[i])
	f.routers[i] = startRouter(f.t, b, f.credentials, f.routerFlags[i]...)
	f.load.balance(f.routers)
	f.check()
	if first, last := f.routers[0], f.routers[len(f.routers)-1]; first.binary != last.binary {
		checkShared(f.t, first, last)
		checkShared(f.t, last, first)
	}
	if recorded == "" || !strings.HasPrefix(readFile(f.t, f.traces[i]), recorded) {
		f.t.Errorf("the trace had %d bytes, and has lost some", len(recorded))
	}
}

func (f *fleet) replaceAgent(i int, b binary) {
	f.t.Logf("agent %d becomes %v", i, b)
	f.stop(f.agents[i])
	for _, r := range f.routers {
		rig.Eventually(f.t, "the agent's goodbye has arrived", func() bool { return len(r.workers()) < len(f.engines) })
	}
	f.agents[i] = rig.Run(f.t, string(b), f.agentFlags[i]...)
	f.check()
}

func (f *fleet) replaceRouters(b binary) {
	for i := range f.routers {
		f.replaceRouter(i, b)
	}
}

func (f *fleet) replaceAgents(b binary) {
	for i := range f.agents {
		f.replaceAgent(i, b)
	}
}

// check holds in every state of the fleet.
func (f *fleet) check() {
	f.awaitExact()
	f.load.flow()
	for i := range f.engines {
		f.checkRoutedTo(i, oldPrompt(i))
		for _, model := range []string{"demo", adapterName} {
			f.promptsSoFar++
			fresh := completion(model, rig.Tokens(10_000+f.promptsSoFar, promptTokens))
			f.sendDirectly(i, fresh)
			f.checkRoutedTo(i, fresh)
		}
	}
	f.registry.check(f.routers)
}

// finish ends the load, and reads what the processes have left.
func (f *fleet) finish() {
	f.load.stop()
	f.t.Logf("%d requests, and %d processes were replaced while a stream was open", f.load.served.Load(), f.stoppedLive)
	if f.stoppedLive == 0 {
		f.t.Error("no process stopped while a stream was open, so the load proves nothing")
	}
	for i, r := range f.routers {
		for _, w := range r.workers() {
			if len(w.Problems) > 0 {
				f.t.Errorf("%s has the problems %v", w.Id, w.Problems)
			}
		}
		f.stop(r.Process)
		checkTrace(f.t, f.traces[i])
	}
	for _, p := range slices.Concat(f.stopped, f.agents) {
		for line := range strings.Lines(p.Output()) {
			// The release knows no alias, and says so for each.
			if strings.Contains(line, `"level":"error"`) && !strings.Contains(line, "the record has no versions") {
				f.t.Error("a process logged ", line)
			}
		}
	}
}
