// Package sglang is the dialect of SGLang's server.
package sglang

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/msgpackevents"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Dialect is an engine.Dialect and an engine.AdapterHost.
type Dialect struct{ engine.Usual }

// Name returns "sglang".
func (Dialect) Name() string { return "sglang" }

const defaultBootstrapPort = 8998

type serverInfo struct {
	Version        string
	TokenizerPath  string `json:"tokenizer_path"`
	PageSize       int    `json:"page_size"`
	Ranks          int    `json:"dp_size"`
	AttentionRanks int    `json:"attn_dp_size"`        // of each replica
	SplitRanks     bool   `json:"enable_dp_attention"` // the ranks are parts of one replica
	CacheTokens    int    `json:"max_total_num_tokens"`
	ContextLength  int    `json:"context_length"`
	NoReuse        bool   `json:"disable_radix_cache"`
	Adapters       bool   `json:"enable_lora"`
	AdapterSlots   int    `json:"max_loras_per_batch"`

	Role          worker.Role `json:"disaggregation_mode"`
	BootstrapPort int         `json:"disaggregation_bootstrap_port"`

	EventsFlag string `json:"kv_events_config"` // as it was typed
	// Newer releases also say what came of the flag.
	Events struct {
		Port       int `json:"endpoint_port_base"`
		ReplayPort int `json:"replay_endpoint_port_base"`
		BlockSize  int `json:"block_size"`
		Ranks      int `json:"dp_size"`
	} `json:"kv_events"`
}

// Describe reads the model list and the server's arguments.
func (Dialect) Describe(ctx context.Context, client *engine.Client) (engine.Facts, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return engine.Facts{}, err
	}
	var info serverInfo
	if err = client.Get(ctx, "/server_info", &info); engine.Absent(err) {
		err = client.Get(ctx, "/get_server_info", &info)
	}
	if err != nil && !engine.Absent(err) {
		return engine.Facts{}, err
	}
	facts := models.Facts()
	facts.Tokenizer = cmp.Or(info.TokenizerPath, facts.Tokenizer)
	facts.MaxContext = cmp.Or(facts.MaxContext, info.ContextLength)
	facts.BlockSize = cmp.Or(info.Events.BlockSize, info.PageSize)
	facts.CacheBlocks = info.CacheTokens / max(1, facts.BlockSize)
	facts.Ranks = min(max(1, cmp.Or(info.Events.Ranks, info.ranks())), engine.MaxRanks)
	// A server with several replicas refuses every load.
	facts.NoReuse, facts.FixedAdapters = info.NoReuse, err == nil && (!info.Adapters || info.Ranks > 1 && !info.SplitRanks)
	if info.Adapters {
		facts.AdapterSlots = info.AdapterSlots
	}
	if info.Role == worker.Prefill || info.Role == worker.Decode {
		facts.Role, facts.Transfer, facts.BootstrapPort = info.Role, worker.Bootstrap, cmp.Or(info.BootstrapPort, defaultBootstrapPort)
	}
	// Events of 1.0 show both parts. Before that, only an event that shows one proves it.
	var major int
	_, _ = fmt.Sscanf(info.Version, "%d.", &major)
	facts.HidesSalt, facts.HidesAdapter = major < 1, major < 1

	first := info.stream().AdvertisedBy(client.URL)
	if first.Events == "" {
		facts.NoEvents = "SGLang was started without KV events"
		return facts, nil
	}
	for rank := range facts.Ranks {
		facts.Streams = append(facts.Streams, first.ForRank(rank))
	}
	return facts, nil
}

func (info *serverInfo) ranks() int {
	if info.SplitRanks { // the older flag, with which dp_size itself counts the attention ranks
		return max(info.Ranks, info.AttentionRanks)
	}
	return max(1, info.Ranks) * max(1, info.AttentionRanks)
}

func (info *serverInfo) stream() (stream engine.Stream) {
	var flag struct {
		Publisher, Endpoint string
		Replay              string `json:"replay_endpoint"`
	}
	if json.Unmarshal([]byte(info.EventsFlag), &flag) == nil && flag.Publisher == "zmq" {
		stream = engine.Stream{Events: cmp.Or(flag.Endpoint, "tcp://*:5557"), Replay: flag.Replay}
	}
	// These are to be dialled at the worker's own host, whatever the engine bound.
	onWorker := func(port int) string { return fmt.Sprint("tcp://*:", port) }
	if info.Events.Port > 0 {
		stream.Events = onWorker(info.Events.Port)
	}
	if info.Events.ReplayPort > 0 {
		stream.Replay = onWorker(info.Events.ReplayPort)
	}
	return stream
}

var rankMetrics = engine.RankMetrics{
	Label:        "dp_rank",
	Running:      "sglang:num_running_reqs",
	Waiting:      "sglang:num_queue_reqs",
	PromptTokens: "sglang:prompt_tokens_total",
	CachedTokens: "sglang:cached_tokens_total",
	Finished:     "sglang:num_requests_total",
}

// Observe reads the model list, the load routes, and the metrics if they are on.
func (Dialect) Observe(ctx context.Context, client *engine.Client) (engine.Vitals, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return engine.Vitals{}, err
	}
	metrics, err := client.Metrics(ctx, "/metrics")
	if err != nil {
		return engine.Vitals{}, err
	}
	vitals := engine.Vitals{Started: metrics.Started(), Models: models.Names, Adapters: models.Adapters, Ranks: metrics.Ranks(rankMetrics)}
	if err := readLoads(ctx, client, &vitals); err != nil && !engine.Absent(err) {
		return engine.Vitals{}, err
	}
	if len(vitals.Ranks) > 1 { // the counters are the whole server's
		for i, rank := range vitals.Ranks {
			vitals.Ranks[i] = engine.RankVitals{Requests: rank.Requests, Waiting: rank.Waiting}
		}
	}
	return vitals, nil
}

// readLoads prefers the load routes to the gauges, which need a flag and are refreshed only now and then.
func readLoads(ctx context.Context, client *engine.Client, vitals *engine.Vitals) error {
	var reply struct {
		Started float64 `json:"process_start_time"`
		Loads   []struct {
			Rank    int `json:"dp_rank"`
			Running int `json:"num_running_reqs"`
			Waiting int `json:"num_waiting_reqs"`
			Both    int `json:"num_reqs"` // from the older route
		}
	}
	err := client.Get(ctx, "/v1/loads?include=core", &reply)
	if engine.Absent(err) {
		err = client.Get(ctx, "/get_load", &reply.Loads)
	}
	if err != nil {
		return err
	}
	vitals.Started = cmp.Or(vitals.Started, reply.Started)
	for _, load := range reply.Loads {
		if load.Rank < 0 || load.Rank >= engine.MaxRanks {
			continue
		}
		for len(vitals.Ranks) <= load.Rank {
			vitals.Ranks = append(vitals.Ranks, engine.RankVitals{})
		}
		vitals.Ranks[load.Rank].Requests = max(0, load.Both, load.Running+load.Waiting)
		vitals.Ranks[load.Rank].Waiting = max(0, load.Waiting)
	}
	return nil
}

// NewDecoder returns a reader of every generation of SGLang's events.
func (Dialect) NewDecoder() engine.Decoder { return &msgpackevents.Decoder{Adjust: adjust} }

func adjust(event *engine.Event, details msgpackevents.Details, batch *engine.Batch) bool {
	if event.Kind == engine.Cleared {
		event.Kind = engine.ClearedAll // a flush empties the host tier too
	}
	batch.ShowsSalt = batch.ShowsSalt || details.IsMap // the salt came before the map layout
	// A storage backend's events are for consumers that know that backend.
	return !details.HasOwner
}
