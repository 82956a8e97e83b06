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
	"fmt"
	"net/http"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const metricsPath, eventsPath = "/prometheus/metrics", "/kv_cache_events"

// Dialect is an engine.Dialect, an engine.Poller and an engine.AdapterHost.
type Dialect struct{}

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
	if err := client.Post(ctx, eventsPath, nil, &events); err != nil {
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

// EngineModel returns the base model, because an adapter is named in lora_request.
func (Dialect) EngineModel(target engine.Target) string { return engine.ServedName(target.Worker) }

// Address sets the model, the adapter and the salt. Only the completion routes take the last two.
func (d Dialect) Address(request *openai.Request, target engine.Target, edits *openai.Edits, _ http.Header) error {
	engine.SetModel(request, edits, d.EngineModel(target))
	edits.Delete("nvext") // the engine refuses fields that it does not know
	if adapter := target.Adapter; adapter.EngineName != "" && request.Endpoint.RunsModel() {
		if !request.Endpoint.IsCompletion() {
			return engine.RefuseAdapter(request, target)
		}
		edits.Set("lora_request", fmt.Appendf(nil, `{"lora_name":%s,"lora_int_id":%d,"lora_path":%s}`,
			openai.Quote(adapter.EngineName), AdapterID(adapter), openai.Quote(adapter.Path)))
	}
	return engine.SetSalt(request, edits, target, request.Endpoint.IsCompletion())
}

// Reusable counts whole blocks, and never the last token. With partial reuse on,
// the engine may report up to a block more.
func (Dialect) Reusable(heldTokens, promptTokens, blockSize int) int {
	return engine.WholeBlocks(heldTokens, promptTokens, blockSize)
}

// Hint gives the numbers that the engine hashes in place of the adapter and the salt.
func (Dialect) Hint(target engine.Target, seed uint64) worker.ScopeHint {
	hint := worker.ScopeHint{Seed: seed, SaltIDs: saltIDs(target.Salt)}
	if target.Adapter.EngineName != "" {
		hint.AdapterID = AdapterID(target.Adapter)
	}
	return hint
}

// HealthPath returns "/health".
func (Dialect) HealthPath() string { return "/health" }

// Render uses the render routes, which are off by default.
func (Dialect) Render(ctx context.Context, client *engine.Client, request *openai.Request, target engine.Target) ([][]uint32, error) {
	return engine.RenderRoute(ctx, client, request.Endpoint, engine.RenderBody(request, target, &openai.Edits{}))
}

const eventsOption = "kv_cache_config: {enable_block_reuse: true, event_buffer_max_size: 65536}"

var advice = map[worker.ProblemKind]string{
	worker.EventsSilent: "give trtllm-serve the option " + eventsOption + ", and let only one agent poll it",
	worker.MirrorIncomplete: "let only one agent poll " + eventsPath + " (a sidecar, if there are several routers), " +
		"and raise kv_cache_config.event_buffer_max_size",
	worker.HitsNotDelivered: "give trtllm-serve the option kv_cache_config: {enable_block_reuse: true}",
	worker.NoCachedTokens:   "upgrade TensorRT-LLM to a release that reports usage.prompt_tokens_details",
	worker.WrongBlockSize:   "remove block-size= from the worker, or make it equal to kv_cache_config.tokens_per_block",
	worker.TokensDiffer: "give the router the same tokenizer and chat template as trtllm-serve, " +
		"or set TRTLLM_ENABLE_RENDER_ENDPOINTS=1 so that it can render prompts for the router",
}

// Advice names the engine's options.
func (Dialect) Advice(kind worker.ProblemKind) string { return advice[kind] }

// LoadAdapter has nothing to do: the engine reads an adapter's folder when a request names it.
func (Dialect) LoadAdapter(context.Context, *engine.Client, worker.Adapter) error { return nil }

// UnloadAdapter has nothing to do: the engine evicts adapters by itself.
func (Dialect) UnloadAdapter(context.Context, *engine.Client, worker.Adapter) error { return nil }
