package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/replay"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// replayCommand runs a trace against simulated workers or a live endpoint.
type replayCommand struct {
	Trace       string   `arg:"" help:"Trace in Mooncake's format, as serve --record writes it; - for standard input."`
	Workers     int      `default:"8" placeholder:"N" help:"Workers in the fleet."`
	CacheTokens int      `default:"430000" placeholder:"N" help:"Tokens in each worker's cache."`
	Policy      []string `placeholder:"NAME" help:"cost (default), overlap, least-requests, round-robin or all. Several give one table."`
	Rate        float64  `placeholder:"N" help:"Requests a second. By default the trace's own."`
	Clients     int      `placeholder:"N" help:"A closed loop instead: each client takes a conversation, and waits for each answer and then for the trace's pause."`
	Capacity    bool     `help:"Also find the highest rate at which 90% of requests meet the latency goal (SLO)."`
	Plot        string   `placeholder:"FILE" help:"Write an SVG of each policy against the rate; implies --capacity."`
	JSON        bool     `name:"json" help:"Print one JSON object instead of a table."`

	Limit       int    `group:"Trace" placeholder:"N" help:"Use only the first N requests."`
	BlockTokens int    `group:"Trace" default:"512" placeholder:"N" help:"Tokens that one id stands for."`
	TimeUnit    string `group:"Trace" placeholder:"UNIT" help:"Of the timestamps: ms (default) or s."`
	KeepBursts  bool   `group:"Trace" help:"Send requests that share a timestamp at once, instead of spreading them over the trace's tick."`

	SLOFirstToken    time.Duration `group:"SLO" name:"slo-ttft" default:"1s" placeholder:"TIME" help:"Time allowed for the first token, on top of the prompt's allowance."`
	SLOPrefillFactor float64       `group:"SLO" name:"slo-prefill-factor" default:"2" placeholder:"X" help:"A prompt's allowance, in times its uncached prefill on an idle simulated worker."`
	SLOPerToken      time.Duration `group:"SLO" name:"slo-tpot" default:"50ms" placeholder:"TIME" help:"Time allowed for each output token, on top of 0.5s for the whole reply."`
	WarmUp           float64       `group:"SLO" default:"0.15" placeholder:"X" help:"Share of the trace, at its start, that latencies and the SLO leave out."`

	EngineModel   string        `group:"Simulation" default:"8b" enum:"8b, 70b, moe, small-gpu" placeholder:"NAME" help:"The workers' step times: one of ${enum}."`
	SlowWorkers   int           `group:"Simulation" placeholder:"N" help:"Workers that take --slowdown times as long."`
	Slowdown      float64       `group:"Simulation" default:"3" placeholder:"X" help:"How many times as long the slow workers take."`
	HostTokens    int           `group:"Simulation" placeholder:"N" help:"Tokens in each worker's second cache tier, in host memory."`
	MaxSequences  int           `group:"Simulation" default:"256" placeholder:"N" help:"Requests that a worker runs at once."`
	Replicas      int           `group:"Simulation" default:"1" placeholder:"N" help:"Routers, which take the requests in turn."`
	NoStream      bool          `group:"Simulation" help:"Show the router no first tokens, as when answers are not streamed."`
	QueueWait     time.Duration `group:"Simulation" default:"1m" placeholder:"TIME" help:"Longest wait in the cost policy's queue."`
	AdapterSlots  int           `group:"Simulation" default:"4" placeholder:"N" help:"Adapters resident in a worker at once."`
	EventDelay    time.Duration `group:"Simulation" default:"50ms" placeholder:"TIME" help:"How late cache events reach the router."`
	NoQueue       bool          `group:"Simulation" help:"Turn off the cost policy's queue."`
	OverlapWeight float64       `group:"Simulation" default:"1" placeholder:"X" help:"The overlap policy's weight of prefill."`
	OverlapCredit float64       `group:"Simulation" default:"1" placeholder:"X" help:"The overlap policy's credit for each cached token."`
	Temperature   float64       `group:"Simulation" placeholder:"X" help:"The overlap policy's softmax temperature."`

	PrefillWorkers int     `group:"Moving KV" placeholder:"N" help:"Workers with the prefill role. The others then have the decode role."`
	Split          string  `group:"Moving KV" default:"auto" enum:"auto, always, never" placeholder:"MODE" help:"When to prefill on those workers: one of ${enum}."`
	PeerTier       bool    `group:"Moving KV" help:"Let workers pull prefixes from each other's host memory, which is as large as the cache unless --host-tokens is set."`
	LinkSpeed      float64 `group:"Moving KV" default:"190000" placeholder:"N" help:"Tokens a second that a worker can send. The default is 25 GB/s for an 8B model."`

	Target     string        `group:"Live" placeholder:"URL" help:"Send the trace to this OpenAI-compatible endpoint instead of simulating."`
	Model      string        `group:"Live" placeholder:"NAME" help:"Model to ask for. By default the first that the endpoint lists."`
	APIKeyFile string        `group:"Live" placeholder:"FILE" help:"File with the bearer token to send."`
	Text       bool          `group:"Live" help:"Send chats of words instead of completions of token ids."`
	Seed       uint64        `group:"Live" placeholder:"N" help:"Seed from which the prompts are made. By default random, so that a run gets no hits from the one before."`
	Timeout    time.Duration `group:"Live" default:"10m" placeholder:"TIME" help:"Limit for each request."`
}

// Run prints the report. Progress goes to standard error.
func (c *replayCommand) Run(ctx context.Context) error {
	if err := c.check(); err != nil {
		return err
	}
	policies, err := parsePolicies(c.Policy)
	if err != nil {
		return err
	}
	trace, err := c.readTrace()
	if err != nil {
		return err
	}
	progress := newStatusLine()
	comparison := replay.Comparison{
		Setup: c.setup(trace), Policies: policies, Rate: c.Rate, Capacity: c.Capacity, Curves: c.Plot != "", Progress: progress.show,
	}
	var report *replay.Report
	if c.Target == "" {
		report, err = comparison.Run(ctx)
	} else {
		report, err = c.sendLive(ctx, &comparison.Setup, progress.show)
	}
	if progress.clear(); err != nil {
		return err
	}
	if c.JSON {
		err = json.NewEncoder(os.Stdout).Encode(report)
	} else {
		_, err = fmt.Print(report.Table())
	}
	if err != nil || c.Plot == "" {
		return err
	}
	return os.WriteFile(c.Plot, report.Plot(), 0o666)
}

var timeUnits = map[string]time.Duration{"": time.Millisecond, "ms": time.Millisecond, "s": time.Second}

func (c *replayCommand) check() error {
	const maxWorkers, maxReplicas, maxClients, maxFleetBlocks = 10_000, 16, 4096, 1 << 26
	within := func(value, low, high float64) bool { return value >= low && value <= high } // false for NaN
	switch {
	case c.Workers < 1 || c.Workers > maxWorkers:
		return fmt.Errorf("--workers must be from 1 to %d", maxWorkers)
	case c.BlockTokens < 1 || c.BlockTokens > 1<<20:
		return fmt.Errorf("--block-tokens must be from 1 to %d", 1<<20)
	case c.CacheTokens < c.BlockTokens || c.CacheTokens/c.BlockTokens > maxFleetBlocks/c.Workers:
		return fmt.Errorf("--cache-tokens must be from %d to %d with %d workers", c.BlockTokens, maxFleetBlocks/c.Workers*c.BlockTokens, c.Workers)
	case c.HostTokens < 0 || c.HostTokens/c.BlockTokens > maxFleetBlocks/c.Workers:
		return fmt.Errorf("--host-tokens must be from 0 to %d with %d workers", maxFleetBlocks/c.Workers*c.BlockTokens, c.Workers)
	case c.SlowWorkers < 0 || c.SlowWorkers > c.Workers:
		return fmt.Errorf("--slow-workers must be from 0 to the %d workers", c.Workers)
	case c.PrefillWorkers < 0 || c.PrefillWorkers >= c.Workers:
		return fmt.Errorf("--prefill-workers must be from 0 to %d, which leaves one worker to decode", c.Workers-1)
	case c.Split == string(scheduler.SplitAlways) && c.PrefillWorkers == 0:
		return errors.New("--split always needs --prefill-workers")
	case !within(c.LinkSpeed, 100, 1e12):
		return errors.New("--link-speed must be from 100 to a trillion tokens a second")
	case !within(c.Slowdown, 1, 1000):
		return errors.New("--slowdown must be from 1 to 1000")
	case c.Replicas < 1 || c.Replicas > maxReplicas:
		return fmt.Errorf("--replicas must be from 1 to %d", maxReplicas)
	case c.MaxSequences < 1 || c.QueueWait <= 0:
		return errors.New("--max-sequences and --queue-wait must be above 0")
	case c.Clients < 0 || c.Clients > maxClients:
		return fmt.Errorf("--clients must be from 1 to %d", maxClients)
	case c.Clients > 0 && (c.Rate != 0 || c.Capacity || c.Plot != ""):
		return errors.New("--clients sets the load, so it cannot go with --rate, --capacity or --plot")
	case timeUnits[c.TimeUnit] == 0:
		return fmt.Errorf("--time-unit is %.20q, and must be ms or s", c.TimeUnit)
	case c.Rate != 0 && !within(c.Rate, 0.001, 1e9):
		return errors.New("--rate must be from 0.001 to a billion requests a second")
	case !within(c.WarmUp, 0, 0.99):
		return errors.New("--warm-up must be from 0 to 0.99")
	case c.Limit < 0 || c.AdapterSlots < 0:
		return errors.New("--limit and --adapter-slots must not be negative")
	case !within(min(c.SLOPrefillFactor, c.OverlapWeight, c.OverlapCredit, c.Temperature), 0, math.MaxFloat64):
		return errors.New("--slo-prefill-factor, --overlap-weight, --overlap-credit and --temperature must be 0 or more")
	case min(c.SLOFirstToken, c.SLOPerToken, c.EventDelay) < 0 || c.Timeout <= 0:
		return errors.New("--slo-ttft, --slo-tpot and --event-delay must not be negative, and --timeout must be above 0")
	case c.Target != "" && (c.Capacity || c.Plot != ""):
		return errors.New("--capacity and --plot need a simulation; with --target, try one --rate at a time")
	case c.Plot != "" && sameFile(c.Plot, c.Trace):
		return errors.New("--plot names the trace itself")
	}
	if _, err := os.Stat(filepath.Dir(c.Plot)); err != nil { // now, and not after minutes of simulation
		return fmt.Errorf("--plot: %w", err)
	}
	return nil
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

func parsePolicies(names []string) (policies []scheduler.Policy, err error) {
	if slices.Contains(names, "all") {
		return scheduler.Policies, nil
	}
	for _, name := range names {
		policy, err := scheduler.ParsePolicy(strings.TrimSpace(name))
		if err != nil {
			return nil, err
		}
		if !slices.Contains(policies, policy) {
			policies = append(policies, policy)
		}
	}
	if policies == nil {
		policies = append(policies, scheduler.PolicyCost)
	}
	return policies, nil
}

func (c *replayCommand) readTrace() (trace *replay.Trace, err error) {
	file := os.Stdin
	if c.Trace != "-" {
		if file, err = os.Open(c.Trace); err != nil {
			return nil, err
		}
		defer file.Close()
	}
	if trace, err = replay.Read(file, c.BlockTokens, timeUnits[c.TimeUnit]); err != nil {
		return nil, fmt.Errorf("%s: %w", file.Name(), err)
	}
	if trace.Padded > 0 {
		fmt.Fprintf(os.Stderr, "%d lines have too few hash_ids, so the rest of those prompts matches nothing; if an id does not stand for %d tokens, set --block-tokens\n",
			trace.Padded, c.BlockTokens)
	}
	if doubt := c.doubtTimes(trace); doubt != "" {
		fmt.Fprintln(os.Stderr, doubt)
	}
	if !c.KeepBursts {
		trace.SpreadTicks()
	}
	if c.Limit > 0 {
		trace.Requests = trace.Requests[:min(c.Limit, len(trace.Requests))]
	}
	if c.Rate > 0 && trace.Rate() == 0 {
		return nil, errors.New("all requests have the same timestamp, so --rate has nothing to scale")
	}
	return trace, nil
}

// doubtTimes says why the timestamps may not be in the unit that they were read in.
func (c *replayCommand) doubtTimes(trace *replay.Trace) string {
	const unlikelyRate = 100
	rate := trace.Rate()
	if c.TimeUnit != "" || trace.Recorded || rate < unlikelyRate {
		return ""
	}
	return fmt.Sprintf("read in milliseconds, the trace has %.0f requests a second; if its timestamps are in seconds, "+
		"as Alibaba Bailian's are, pass --time-unit s for %.3g a second", rate, rate/1000)
}

func (c *replayCommand) setup(trace *replay.Trace) replay.Setup {
	setup := replay.Setup{
		Trace: trace, Replicas: c.Replicas, Clients: c.Clients, Unstreamed: c.NoStream, Split: scheduler.SplitMode(c.Split),
		Fleet: replay.Fleet{
			Workers: c.Workers, CacheTokens: c.CacheTokens, HostTokens: c.HostTokens, MaxSequences: c.MaxSequences,
			AdapterSlots: c.AdapterSlots, EventDelay: c.EventDelay,
			Timing: replay.EngineModels[c.EngineModel], SlowWorkers: c.SlowWorkers, Slowdown: c.Slowdown,
			PrefillWorkers: c.PrefillWorkers, PeerTier: c.PeerTier, LinkSpeed: c.LinkSpeed,
		},
		Goal: replay.Goal{FirstToken: c.SLOFirstToken, PrefillFactor: c.SLOPrefillFactor, PerToken: c.SLOPerToken, WarmUp: c.WarmUp},
		Router: pool.Config{
			Scheduler:   scheduler.Config{OverlapWeight: c.OverlapWeight, OverlapCredit: &c.OverlapCredit, Temperature: c.Temperature},
			QueueLength: pool.DefaultQueueLength, QueueWait: c.QueueWait,
		},
	}
	if c.PeerTier {
		setup.Fleet.HostTokens = cmp.Or(c.HostTokens, c.CacheTokens)
	}
	if c.NoQueue {
		setup.Router.QueueLength = 0
	}
	return setup
}

func (c *replayCommand) sendLive(ctx context.Context, setup *replay.Setup, progress func(string)) (*replay.Report, error) {
	url, err := worker.ParseURL(c.Target)
	if err != nil {
		return nil, errors.New("--target: write it as http://HOST:PORT, and give any key with --api-key-file")
	}
	if len(c.Policy) > 0 {
		fmt.Fprintln(os.Stderr, "--policy has no effect with --target, since the endpoint does its own routing")
	}
	live := replay.Live{
		URL: url, Model: c.Model, Text: c.Text, Seed: cmp.Or(c.Seed, rand.Uint64()), Timeout: c.Timeout,
		Clients: c.Clients, Timing: setup.Fleet.Timing, Progress: progress,
	}
	// An empty file is how a script says that there is no key.
	if live.APIKey, err = readSecret("--api-key-file", c.APIKeyFile); err != nil && !errors.Is(err, access.ErrEmptySecret) {
		return nil, err
	}
	result, err := live.Run(ctx, setup.Trace, setup.Goal, c.Rate)
	if ctx.Err() == nil && err != nil {
		err = fmt.Errorf("--target %s: %w; check that it serves OpenAI clients, and --model and --api-key-file", url, err)
	}
	if err != nil {
		return nil, err
	}
	return replay.NewReport(setup.Trace, setup.Fleet, false, []replay.PolicyReport{{Policy: "target", Result: result}}), nil
}
