// Package vllm is the dialect of vLLM's OpenAI server.
package vllm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/msgpackevents"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Dialect is an engine.Dialect, an engine.AdapterHost and an engine.Puller.
type Dialect struct{ engine.Usual }

// Name returns "vllm".
func (Dialect) Name() string { return "vllm" }

var rankMetrics = engine.RankMetrics{
	Label:        "engine",
	Running:      "vllm:num_requests_running",
	Waiting:      "vllm:num_requests_waiting",
	PromptTokens: "vllm:prefix_cache_queries_total",
	CachedTokens: "vllm:prefix_cache_hits_total",
	Finished:     "vllm:request_success_total",
}

// Describe reads the model list, the cache's configuration and the event sources.
func (Dialect) Describe(ctx context.Context, client *engine.Client) (engine.Facts, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return engine.Facts{}, err
	}
	metrics, err := client.Metrics(ctx, "/metrics")
	if err != nil {
		return engine.Facts{}, err
	}
	facts, cache := models.Facts(), metrics.First("vllm:cache_config_info")
	facts.Ranks = max(len(metrics.Ranks(rankMetrics)), len(metrics["vllm:cache_config_info"]))
	// In a hybrid model the groups differ in block size and share the blocks.
	facts.BlockSize = cmp.Or(cache.Count("effective_attention_block_size"), cache.Count("block_size"))
	facts.CacheBlocks = cmp.Or(cache.Count("kv_cache_size_tokens")/max(1, facts.BlockSize), cache.Count("num_gpu_blocks"))
	facts.NoReuse = cache.Label("enable_prefix_caching") == "False"
	facts.AdapterSlots = metrics.First("vllm:lora_requests_info").Count("max_lora")
	facts.Transfer, facts.PeerPort = findTransfer(metrics), findPeerPort(metrics)
	for _, step := range []func(context.Context, *engine.Client, *engine.Facts) error{findStreams, findHiddenScopes, findAdapterRoutes} {
		if err := step(ctx, client, &facts); err != nil {
			return engine.Facts{}, err
		}
	}
	return facts, nil
}

// findTransfer goes by the connector's metrics. An engine that has its metrics off is taken to have the connector.
func findTransfer(metrics engine.Metrics) worker.Transfer {
	if metrics[transfersMetric] == nil && metrics[rankMetrics.Running] != nil {
		return ""
	}
	return worker.NIXL
}

func findStreams(ctx context.Context, client *engine.Client, facts *engine.Facts) error {
	var sources map[int]struct {
		Enabled   bool `json:"enable_kv_cache_events"`
		Publisher string
		Endpoint  string
		Replay    string `json:"replay_endpoint"`
	}
	err := client.Get(ctx, "/kv_event_sources", &sources)
	if engine.Absent(err) {
		facts.NoEvents = "this release of vLLM does not say where it publishes KV events, and the worker has no events= key"
		return nil
	}
	for _, rank := range slices.Sorted(maps.Keys(sources)) {
		if source := sources[rank]; source.Enabled && source.Publisher != "null" && source.Endpoint != "" {
			facts.Streams = append(facts.Streams, engine.Stream{Events: source.Endpoint, Replay: source.Replay}.AdvertisedBy(client.URL))
		}
	}
	if facts.Ranks = max(facts.Ranks, len(facts.Streams)); facts.Streams == nil {
		facts.NoEvents = "vLLM was started without KV events"
	}
	return err
}

// The first minor releases whose events carry lora_name and extra_keys. Events
// came with 0.9, so a lower number is a build from source that lacks its tags.
const firstWithEvents, firstWithAdapter, firstWithSalt = 9, 14, 17

// findHiddenScopes goes by the version, because an event without a salt looks
// the same whether or not the release would have shown one.
func findHiddenScopes(ctx context.Context, client *engine.Client, facts *engine.Facts) error {
	var reply struct{ Version string }
	if err := client.Get(ctx, "/version", &reply); err != nil && !engine.Absent(err) {
		return err
	}
	var minor int
	if _, err := fmt.Sscanf(reply.Version, "0.%d", &minor); err == nil && minor >= firstWithEvents {
		facts.HidesAdapter, facts.HidesSalt = minor < firstWithAdapter, minor < firstWithSalt
	}
	return nil
}

// findAdapterRoutes uses a GET, which changes nothing: a route that exists answers 405.
func findAdapterRoutes(ctx context.Context, client *engine.Client, facts *engine.Facts) error {
	_, err := client.Do(ctx, http.MethodGet, loadPath, nil)
	if refusal, ok := errors.AsType[*engine.StatusError](err); ok {
		facts.FixedAdapters = refusal.Status == http.StatusNotFound
		return nil
	}
	return err
}

// Observe reads the model list and the metrics.
func (Dialect) Observe(ctx context.Context, client *engine.Client) (engine.Vitals, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return engine.Vitals{}, err
	}
	metrics, err := client.Metrics(ctx, "/metrics")
	return engine.Vitals{
		Started: metrics.Started(), Models: models.Names, Adapters: models.Adapters, Ranks: metrics.Ranks(rankMetrics),
		Asleep: isAsleep(metrics), TokensDone: tokensDone(metrics), PeerPort: findPeerPort(metrics),
	}, err
}

// NewDecoder returns a reader of every layout that vLLM has published.
func (Dialect) NewDecoder() engine.Decoder {
	return &msgpackevents.Decoder{Adjust: adjust}
}

func adjust(event *engine.Event, details msgpackevents.Details, _ *engine.Batch) bool {
	// An adapter's number means nothing outside the engine, and offloading
	// connectors describe their blocks without the salt.
	if details.HasAdapterID && event.Adapter == "" || event.Medium != engine.GPU && !details.HasExtraKeys {
		event.Origin = engine.Unknown
	}
	return true
}
