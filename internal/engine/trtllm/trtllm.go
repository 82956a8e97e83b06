// Package trtllm is the dialect of TensorRT-LLM's trtllm-serve.
//
// Its events leave out the adapter, and often the salt. Both are in the hash of a
// chain's first block, though, so the decoder recomputes that one hash under each
// scope that it has been told of.
package trtllm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const metricsPath, eventsPath = "/prometheus/metrics", "/kv_cache_events"

// Dialect is an engine.Dialect, an engine.Poller and an engine.AdapterHost.
type Dialect struct{ engine.Usual }

// Name returns "trtllm".
func (Dialect) Name() string { return "trtllm" }

// Describe reads the model list, the server's information and its metrics.
func (Dialect) Describe(ctx context.Context, client *engine.Client) (engine.Facts, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return engine.Facts{}, err
	}
	var info struct {
		BlockSize int `json:"tokens_per_block"`
	}
	if err := client.Get(ctx, "/server_info", &info); err != nil && !engine.Absent(err) {
		return engine.Facts{}, err
	}
	metrics, err := client.Metrics(ctx, metricsPath)
	facts := models.Facts()
	facts.BlockSize = cmp.Or(info.BlockSize, int(metrics.First("trtllm_kv_cache_tokens_per_block").Value))
	facts.CacheBlocks = int(metrics.First("trtllm_kv_cache_max_blocks").Value)
	facts.Polled, facts.HidesSalt, facts.HidesAdapter = true, true, true
	facts.Transfer = worker.Context // no route tells whether it has a cache transceiver
	return facts, err
}

var rankMetrics = engine.RankMetrics{
	Running:      "trtllm_num_requests_running",
	Waiting:      "trtllm_num_requests_waiting",
	PromptTokens: "trtllm_kv_cache_missed_blocks_total",
	CachedTokens: "trtllm_kv_cache_reused_blocks_total",
	Finished:     "trtllm_request_success_total",
}

// Observe reads the model list, which has no adapters, and the metrics if they are on.
func (Dialect) Observe(ctx context.Context, client *engine.Client) (engine.Vitals, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return engine.Vitals{}, err
	}
	metrics, err := client.Metrics(ctx, metricsPath)
	ranks, blockSize := metrics.Ranks(rankMetrics), metrics.First("trtllm_kv_cache_tokens_per_block").Value
	for i := range ranks { // this engine counts blocks, and its misses apart from its hits
		rank := &ranks[i]
		rank.HasCounters = rank.HasCounters && blockSize > 0
		rank.PromptTokens, rank.CachedTokens = (rank.PromptTokens+rank.CachedTokens)*blockSize, rank.CachedTokens*blockSize
	}
	return engine.Vitals{Started: metrics.Started(), Models: models.Names, Ranks: ranks}, err
}

// Poll drains the engine's event buffer. Each event is a message of its own.
func (Dialect) Poll(ctx context.Context, client *engine.Client, deliver func(int, engine.Message)) error {
	var events []json.RawMessage
	if err := client.Drain(ctx, eventsPath, &events); err != nil {
		return err
	}
	for _, event := range events {
		id, err := strconv.ParseUint(string(openai.Member(event, "event_id")), 10, 64)
		if err != nil {
			return errors.New("an event from " + eventsPath + " has no event_id")
		}
		rank, _ := strconv.Atoi(string(openai.Member(event, "attention_dp_rank")))
		deliver(rank, engine.Message{Sequence: id, Payload: event})
	}
	return nil
}
