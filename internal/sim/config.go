package sim

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/kvrouter/kvrouter/internal/prompt"
	"github.com/kvrouter/kvrouter/internal/sim/core"
	"github.com/kvrouter/kvrouter/internal/sim/wire"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// The engines that can be simulated, named as in a worker's spec.
const (
	VLLM    = "vllm"
	SGLang  = "sglang"
	TRTLLM  = "trtllm"
	Generic = "generic" // a plain OpenAI server: no events, salts, adapters or metrics
)

// DefaultModel is the model that is served when Config names none.
const DefaultModel = "demo"

// Instant is the Speedup at which computing takes no time at all.
const Instant = math.MaxFloat64

// Config describes a simulated worker. Every zero value works.
type Config struct {
	Name   string      // the worker's name in Spec
	Engine string      // empty means VLLM
	Model  string      // empty means DefaultModel
	Role   worker.Role // if set, the worker takes the legs of split requests in its engine's protocol
	APIKey string      // if set, requests need it as a bearer token

	// Listen is the HTTP address; empty means a free port on 127.0.0.1.
	Listen string
	// EventsPort and ReplayPort are rank 0's ZMQ ports on the same host, and
	// further ranks follow them. Zero picks free ones.
	EventsPort, ReplayPort int
	// PeerTier lets vLLM workers pull prefixes from each other's host tier. PeerPort is like those two.
	PeerTier bool
	PeerPort int

	// Tokenizer is a folder with tokenizer.json and a chat template, which
	// /v1/models gives as the model's root. Empty means the built-in one.
	Tokenizer string
	// Encoder, if set, is used instead of loading Tokenizer.
	Encoder *prompt.Encoder

	// Speedup divides every duration of the step model; 0 means 1.
	Speedup float64

	Ranks         int // data-parallel ranks, each with its own cache; 0 means 1
	BlockSize     int // 0 means 16
	CacheTokens   int // for each rank; 0 means 430,000
	HostTokens    int // for each rank, in a CPU tier; 0 means none, or twice CacheTokens with PeerTier
	ContextLength int // 0 means 131,072, or CacheTokens if that is less
	MaxSequences  int // requests that a rank runs at once; 0 means 256
	OutputTokens  int // the length of a reply that sets no limit; 0 means 16

	Adapters     []string // served from the start, as with --lora-modules
	AdapterSlots int      // adapters resident in a rank at once; 0 means 4
	// AnyAdapterPath loads an adapter even if its folder has no adapter_config.json.
	AnyAdapterPath bool

	Layout       wire.Layout // vLLM's and SGLang's generation of events
	Hash         wire.Hash   // vLLM's and TensorRT-LLM's form of hashes
	ReplayBuffer int         // batches kept for replay, or events for the poll; 0 means 10,000
	// SlidingWindow adds a cache group or attention window of that many tokens
	// to the events of vLLM and TensorRT-LLM. In vLLM, hits then depend on it.
	SlidingWindow int
	Eagle         bool // SGLang's token pairs
	TRT           TRTConfig

	// Faults are in force from the start.
	Faults Faults
}

// TRTConfig holds what only TensorRT-LLM has.
type TRTConfig struct {
	ManagerV2    bool        // implied by ZMQ and by the V2 hashes
	ZMQ          bool        // publish events instead of waiting for a poll
	SaltID       wire.SaltID // empty means the manager's own
	TokenWidth   int         // bytes in a V2 hash, 4 or 8; 0 means 4
	PartialReuse bool        // hits may end inside a block
	Mamba        bool        // polled events also have a layer group of recurrent state; implies ManagerV2
}

const maxRanks = 64

func (c Config) withDefaults() Config {
	c.Engine = cmp.Or(c.Engine, VLLM)
	c.Model = cmp.Or(c.Model, DefaultModel)
	c.Listen = cmp.Or(c.Listen, "127.0.0.1:0")
	c.Speedup = cmp.Or(c.Speedup, 1)
	c.Ranks = cmp.Or(c.Ranks, 1)
	c.BlockSize = cmp.Or(c.BlockSize, 16)
	c.CacheTokens = cmp.Or(c.CacheTokens, 430_000)
	c.ContextLength = cmp.Or(c.ContextLength, min(131_072, c.CacheTokens-c.CacheTokens%c.BlockSize))
	c.OutputTokens = cmp.Or(c.OutputTokens, 16)
	c.AdapterSlots = cmp.Or(c.AdapterSlots, 4)
	c.ReplayBuffer = cmp.Or(c.ReplayBuffer, 10_000)
	if c.PeerTier {
		c.HostTokens = cmp.Or(c.HostTokens, 2*c.CacheTokens)
	}
	if c.Engine == TRTLLM {
		if c.TRT.ZMQ {
			c.Hash = cmp.Or(c.Hash, wire.V2SHA256Short)
		}
		c.Hash = cmp.Or(c.Hash, wire.V1BlockKey)
		c.TRT.ManagerV2 = c.TRT.ManagerV2 || c.TRT.Mamba || c.Hash != wire.V1BlockKey
	}
	return c
}

var (
	layouts = map[string][]wire.Layout{
		VLLM:   {wire.Map, wire.Array, wire.ArrayNoSalt},
		SGLang: {wire.Map, wire.MapNoAdapter, wire.Array, wire.ArrayNoSalt},
	}
	hashes = map[string][]wire.Hash{
		VLLM:   {wire.Unsigned, wire.Signed, wire.Bytes},
		TRTLLM: {wire.V1BlockKey, wire.V2SHA256, wire.V2SHA256Short},
	}
)

func (c Config) check() error {
	return errors.Join(
		oneOf("engine", c.Engine, []string{VLLM, SGLang, TRTLLM, Generic}),
		oneOf(c.Engine+"'s layout", c.Layout, layouts[c.Engine]),
		oneOf(c.Engine+"'s hash", c.Hash, hashes[c.Engine]),
		oneOf("role", c.Role, []worker.Role{worker.Prefill, worker.Decode}),
		require(c.Role == worker.Both || c.Engine != Generic, "a generic server has no role"),
		oneOf("salt id", c.TRT.SaltID, []wire.SaltID{wire.SaltString, wire.SaltMurmur, wire.SaltSHA256, wire.SaltBLAKE3}),
		oneOf("token width", c.TRT.TokenWidth, []int{4, 8}),
		require(c.Speedup > 0, "the speedup must be above 0"),
		require(c.Ranks <= maxRanks, "there can be at most %d ranks", maxRanks),
		require(min(c.Ranks, c.BlockSize, c.CacheTokens, c.HostTokens, c.ContextLength, c.MaxSequences, c.OutputTokens,
			c.AdapterSlots, c.ReplayBuffer, c.SlidingWindow) >= 0, "sizes and counts cannot be negative"),
		require(c.ContextLength > 1 && c.ContextLength <= c.CacheTokens/c.BlockSize*c.BlockSize,
			"a cache of %d tokens in blocks of %d cannot hold a context of %d", c.CacheTokens, c.BlockSize, c.ContextLength),
		require(!c.PeerTier || c.Engine == VLLM, "a peer tier needs the engine vllm"),
		require(!c.Eagle || c.Engine == SGLang, "EAGLE pairs need the engine sglang"),
		require(c.TRT == TRTConfig{} || c.Engine == TRTLLM, "TensorRT-LLM's settings need the engine trtllm"),
		require(!c.TRT.ZMQ || c.Hash != wire.V1BlockKey, "TensorRT-LLM's ZMQ events need a v2 hash"),
		require(c.SlidingWindow == 0 || c.Engine == TRTLLM || c.Engine == VLLM && c.Layout != wire.ArrayNoSalt,
			"a sliding window needs trtllm, or vllm with a layout that has groups"),
		require(len(c.Adapters) == 0 || c.Engine == VLLM || c.Engine == SGLang, "only vllm and sglang serve adapters by name"),
	)
}

func require(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func oneOf[T comparable](what string, value T, allowed []T) error {
	var unset T
	if len(allowed) == 0 {
		return require(value == unset, "%s cannot be chosen", what)
	}
	return require(value == unset || slices.Contains(allowed, value), "%s is %v; use one of %v", what, value, allowed)
}

// usesZMQ reports whether the engine has event sockets at all.
func (c *Config) usesZMQ() bool { return c.Engine == VLLM || c.Engine == SGLang || c.TRT.ZMQ }

func (c *Config) coreConfig(seed uint64) core.Config {
	trt := c.Engine == TRTLLM
	window := 0
	if c.Engine == VLLM {
		window = c.SlidingWindow
	}
	return core.Config{
		BlockSize:    c.BlockSize,
		CacheTokens:  c.CacheTokens,
		HostTokens:   c.HostTokens,
		MaxSequences: c.MaxSequences,
		AdapterSlots: c.AdapterSlots,
		Seed:         seed,
		EveryToken:   c.Speedup < Instant,
		Rules: core.Rules{
			Radix:           trt || c.Engine == SGLang,
			Lookahead:       c.Eagle,
			PartialBlocks:   trt,
			PartialReuse:    c.TRT.PartialReuse,
			MoveToHost:      trt,
			ReloadLastBlock: c.Engine == VLLM && window == 0,
			Window:          window,
		},
	}
}

// encoder returns nil for an engine without events.
func (c *Config) encoder(rank int) wire.Encoder {
	switch c.Engine {
	case VLLM:
		return &wire.VLLM{BlockSize: c.BlockSize, Rank: rank, Layout: c.Layout, Hash: c.Hash, SlidingWindow: c.SlidingWindow}
	case SGLang:
		return &wire.SGLang{PageSize: c.BlockSize, Rank: rank, Layout: c.Layout, Eagle: c.Eagle}
	case TRTLLM:
		windows := []int{c.ContextLength}
		if c.SlidingWindow > 0 {
			windows = []int{c.SlidingWindow, c.ContextLength}
		}
		return &wire.TRTLLM{
			BlockSize: c.BlockSize, Rank: rank, Ranks: c.Ranks, Hash: c.Hash, Windows: windows,
			ManagerV2: c.TRT.ManagerV2, SaltID: c.TRT.SaltID, TokenWidth: c.TRT.TokenWidth, Mamba: c.TRT.Mamba,
		}
	}
	return nil
}
