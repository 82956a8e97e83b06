package trtllm

import (
	"context"
	"fmt"
	"net/http"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// EngineModel returns the base model, because an adapter is named in lora_request.
func (Dialect) EngineModel(target engine.Target) string { return engine.ServedName(target.Worker) }

// Address sets the model, the adapter and the salt.
func (d Dialect) Address(request *openai.Request, target engine.Target, edits *openai.Edits, _ http.Header) error {
	engine.SetModel(request, edits, d.EngineModel(target))
	edits.Delete("nvext") // the engine refuses fields that it does not know
	if adapter := target.Adapter; adapter.EngineName != "" && request.Endpoint.RunsModel() {
		if !d.TakesAdapter(request.Endpoint) {
			return engine.RefuseAdapter(request, target)
		}
		edits.Set("lora_request", fmt.Appendf(nil, `{"lora_name":%s,"lora_int_id":%d,"lora_path":%s}`,
			openai.Quote(adapter.EngineName), AdapterID(adapter), openai.Quote(adapter.Path)))
	}
	return engine.SetSalt(request, edits, target, d.TakesSalt(request.Endpoint))
}

// TakesAdapter is true of the completion routes, and of those on which an adapter makes no difference.
func (Dialect) TakesAdapter(endpoint openai.Endpoint) bool {
	return endpoint.IsCompletion() || !endpoint.RunsModel()
}

// TakesSalt is true of chat alone. Text completions have no such field, and refuse it.
func (Dialect) TakesSalt(endpoint openai.Endpoint) bool { return endpoint == openai.Chat }

// Hint gives what the engine hashes in place of the adapter and the salt.
func (Dialect) Hint(target engine.Target, seed uint64) worker.ScopeHint {
	var adapter uint64
	if target.Adapter.EngineName != "" {
		adapter = AdapterID(target.Adapter)
	}
	hint := hintFor(adapter, target.Salt)
	hint.Seed = seed
	return hint
}

// Render uses the render routes, which are off by default.
func (Dialect) Render(ctx context.Context, client *engine.Client, request *openai.Request, target engine.Target) ([][]uint32, error) {
	return engine.RenderRoute(ctx, client, request.Endpoint, engine.RenderBody(request, target, &openai.Edits{}))
}

const eventsOption = "kv_cache_config: {enable_block_reuse: true, event_buffer_max_size: 65536}"

var advice = map[worker.ProblemKind]string{
	worker.EventsSilent: "give trtllm-serve the option " + eventsOption + ", and let only one agent poll it",
	worker.MirrorIncomplete: "let only one agent poll " + eventsPath + " (a sidecar, if there are several routers), " +
		"and raise kv_cache_config.event_buffer_max_size",
	worker.ScopeIgnored: "for gpt-oss, whose Harmony handler drops cache_salt, start trtllm-serve with DISABLE_HARMONY_ADAPTER=1; " +
		"otherwise upgrade it, and until then do not share it between tenants",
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
