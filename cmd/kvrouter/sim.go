package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/sim/wire"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// simCommand runs one simulated worker.
type simCommand struct {
	Listen       string        `default:"127.0.0.1:8000" placeholder:"ADDR" help:"HTTP address; port 0 picks a free one."`
	Engine       string        `default:"vllm" enum:"vllm, sglang, trtllm, generic" placeholder:"NAME" help:"Engine to imitate: ${enum}."`
	Name         string        `placeholder:"NAME" help:"Worker name in the printed spec."`
	Role         string        `placeholder:"NAME" help:"prefill or decode, to take the legs of split requests."`
	Model        string        `default:"demo" placeholder:"NAME" help:"Name of the served model."`
	Tokenizer    string        `placeholder:"DIR|HUB_ID" help:"Tokenizer and chat template. By default the built-in ones."`
	APIKeyFile   string        `placeholder:"FILE" help:"File with the bearer token that requests must carry."`
	DrainTimeout time.Duration `default:"25s" placeholder:"TIME" help:"How long open requests may take to finish on shutdown."`
	Speedup      float64       `default:"1" placeholder:"X" help:"Run this many times faster than an 8B model on an H100."`
	Instant      bool          `help:"Take no time to compute."`
	OutputTokens int           `default:"16" placeholder:"N" help:"Length of a reply that sets no limit."`
	Fault        string        `default:"none" enum:"none, error-event, refuse, overloaded, fail, hang, asleep, pings, cut" placeholder:"NAME" help:"Fail requests in one of these ways, with health still at 200: ${enum}. POST /fault with {\"fault\":NAME} changes it."`

	Ranks          int      `group:"Capacity" default:"1" placeholder:"N" help:"Data-parallel ranks."`
	BlockSize      int      `group:"Capacity" default:"16" placeholder:"N" help:"Tokens in a cache block."`
	CacheTokens    int      `group:"Capacity" default:"430000" placeholder:"N" help:"Tokens in each rank's cache."`
	HostTokens     int      `group:"Capacity" placeholder:"N" help:"Tokens in each rank's CPU tier."`
	PeerTier       bool     `group:"Capacity" help:"Let other simulated vLLM workers pull prefixes from the CPU tier, and pull from theirs."`
	ContextLength  int      `group:"Capacity" placeholder:"N" help:"Longest prompt and reply together. By default 131072, or the cache's size if less."`
	MaxSequences   int      `group:"Capacity" default:"256" placeholder:"N" help:"Requests that a rank runs at once."`
	Adapter        []string `group:"Capacity" placeholder:"NAME" help:"Adapter to serve from the start; repeatable."`
	AdapterSlots   int      `group:"Capacity" default:"4" placeholder:"N" help:"Adapters resident in a rank at once."`
	AnyAdapterPath bool     `group:"Capacity" help:"Load adapters without looking for their files."`

	EventsPort    int           `group:"Events" placeholder:"PORT" help:"Rank 0's ZMQ port. By default a free one."`
	ReplayPort    int           `group:"Events" placeholder:"PORT" help:"Rank 0's replay port. By default a free one."`
	NoEvents      bool          `group:"Events" help:"Publish no events."`
	NoReplay      bool          `group:"Events" help:"Have no replay socket."`
	EventDelay    time.Duration `group:"Events" placeholder:"TIME" help:"Publish events this much later."`
	Layout        wire.Layout   `group:"Events" placeholder:"NAME" help:"Generation of events: map, array or array-no-salt; for SGLang also map-no-adapter."`
	Hash          wire.Hash     `group:"Events" placeholder:"NAME" help:"vLLM: unsigned, signed or bytes. TensorRT-LLM: v1_block_key, v2_sha256 or v2_sha256_64."`
	SlidingWindow int           `group:"Events" placeholder:"N" help:"Imitate a hybrid model with a sliding window of this many tokens."`
	Eagle         bool          `group:"Events" help:"Publish SGLang's EAGLE token pairs."`

	ManagerV2    bool        `group:"TensorRT-LLM" name:"manager-v2" help:"Imitate cache manager V2."`
	ZMQ          bool        `group:"TensorRT-LLM" name:"zmq" help:"Publish events over ZMQ instead of waiting for a poll."`
	SaltID       wire.SaltID `group:"TensorRT-LLM" placeholder:"NAME" help:"How a salt is hashed: string, murmur, sha256 or blake3."`
	TokenWidth   int         `group:"TensorRT-LLM" placeholder:"N" help:"Bytes for each token in a V2 hash: 4 or 8."`
	PartialReuse bool        `group:"TensorRT-LLM" help:"Let a cache hit end inside a block."`
}

// Help is shown above the flags.
func (*simCommand) Help() string {
	return "It prints one line, which is the value for serve --worker, and serves until Ctrl-C."
}

// Run prints the worker's spec, and serves until ctx ends and open requests finish.
func (c *simCommand) Run(ctx context.Context) error {
	if c.Speedup <= 0 {
		return errors.New("--speedup must be above 0; for no delay at all, use --instant")
	}
	config := c.config()
	var err error
	if config.Faults, err = config.Faults.WithBadWorker(c.Fault); err != nil {
		return err
	}
	if config.APIKey, err = readSecret("--api-key-file", c.APIKeyFile); err != nil {
		return err
	}
	server, err := sim.Start(config)
	if errors.Is(err, sim.ErrListen) {
		return fmt.Errorf("--listen %s: %w; give a free HOST:PORT", c.Listen, err)
	} else if err != nil {
		return err
	}
	fmt.Println(server.Spec())
	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.DrainTimeout)
	defer cancel()
	if server.Shutdown(grace) != nil {
		fmt.Fprintf(os.Stderr, "requests that were still open after %v were cut off\n", c.DrainTimeout)
	}
	return nil
}

func (c *simCommand) config() sim.Config {
	config := sim.Config{
		Name: c.Name, Engine: c.Engine, Role: worker.Role(c.Role), Model: c.Model, Tokenizer: c.Tokenizer,
		Listen: c.Listen, EventsPort: c.EventsPort, ReplayPort: c.ReplayPort,
		Speedup: c.Speedup, OutputTokens: c.OutputTokens,
		Ranks: c.Ranks, BlockSize: c.BlockSize, CacheTokens: c.CacheTokens, HostTokens: c.HostTokens, PeerTier: c.PeerTier,
		ContextLength: c.ContextLength, MaxSequences: c.MaxSequences,
		Adapters: c.Adapter, AdapterSlots: c.AdapterSlots, AnyAdapterPath: c.AnyAdapterPath,
		Layout: c.Layout, Hash: c.Hash, SlidingWindow: c.SlidingWindow, Eagle: c.Eagle,
		TRT:    sim.TRTConfig{ManagerV2: c.ManagerV2, ZMQ: c.ZMQ, SaltID: c.SaltID, TokenWidth: c.TokenWidth, PartialReuse: c.PartialReuse},
		Faults: sim.Faults{EventsOff: c.NoEvents, NoReplay: c.NoReplay, EventDelay: c.EventDelay},
	}
	if c.Instant {
		config.Speedup = sim.Instant
	}
	return config
}
