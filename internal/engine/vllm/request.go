package vllm

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const loadPath, unloadPath = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

// Address sets the model, the salt and the rank. Every route that runs the model on JSON takes a salt.
func (d Dialect) Address(request *openai.Request, target engine.Target, edits *openai.Edits, header http.Header) error {
	engine.SetModel(request, edits, d.EngineModel(target))
	engine.SetRank(header, target)
	return engine.SetSalt(request, edits, target, true)
}

// Path leaves out the /v1 that SGLang has on two routes.
func (Dialect) Path(request *openai.Request, asked string) string {
	if request.Endpoint == openai.Classify || request.Endpoint == openai.Detokenize {
		return string(request.Endpoint)
	}
	return asked
}

// ReloadsLastBlock is true: vLLM's offloading counts that block as a hit, and then computes its last token again.
func (Dialect) ReloadsLastBlock() bool { return true }

// Render uses the render routes where they are on, and else /tokenize, which
// knows fewer of a request's fields.
func (Dialect) Render(ctx context.Context, client *engine.Client, request *openai.Request, target engine.Target) ([][]uint32, error) {
	var edits openai.Edits
	edits.Set("return_mm_kwargs", []byte("false"))
	prompts, err := engine.RenderRoute(ctx, client, request.Endpoint, engine.RenderBody(request, target, &edits))
	if errors.Is(err, engine.ErrUnsupported) {
		return engine.TokenizeRoute(ctx, client, "/tokenize", request, target)
	}
	return prompts, err
}

const eventsFlag = `--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq",` +
	`"endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'`

var advice = map[worker.ProblemKind]string{
	worker.EventsSilent: "start vLLM with --enable-prefix-caching " + eventsFlag +
		"; before vLLM 0.31, also add events=tcp://HOST:5557,replay=tcp://HOST:5657 to the worker",
	worker.MirrorIncomplete: "start vLLM with a replay socket, as in " + eventsFlag +
		`; raise its "buffer_steps" to keep more history`,
	worker.NoCachedTokens:   "start vLLM with --enable-prompt-tokens-details",
	worker.HitsNotDelivered: "start vLLM with --enable-prefix-caching",
	worker.WrongBlockSize:   "remove block-size= from the worker, or make it equal to vLLM's --block-size",
	worker.TokensDiffer: "give the router the same --tokenizer and --chat-template as vLLM, " +
		"or start vLLM with --enable-scale-out so that it can render prompts for the router",
}

// Advice names vLLM's flags.
func (Dialect) Advice(kind worker.ProblemKind) string { return advice[kind] }

// LoadAdapter loads the files at adapter.Path under adapter.EngineName.
func (Dialect) LoadAdapter(ctx context.Context, client *engine.Client, adapter worker.Adapter) error {
	body := fmt.Appendf(nil, `{"lora_name":%s,"lora_path":%s}`, openai.Quote(adapter.EngineName), openai.Quote(adapter.Path))
	err := client.Post(ctx, loadPath, body, nil)
	refusal, refused := errors.AsType[*engine.StatusError](err)
	switch {
	case !refused:
		return err
	case refusal.Status == http.StatusBadRequest && strings.Contains(refusal.Body, "already been loaded"):
		return nil
	case errors.Is(err, engine.ErrUnsupported) && refusal.Message() == "":
		return fmt.Errorf("%w: start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, "+
			"and with --api-server-count 1 if it has several ranks", engine.ErrUnsupported)
	}
	return refusal.Explained()
}

// UnloadAdapter makes the engine forget the adapter's name.
func (Dialect) UnloadAdapter(ctx context.Context, client *engine.Client, adapter worker.Adapter) error {
	err := client.Post(ctx, unloadPath, fmt.Appendf(nil, `{"lora_name":%s}`, openai.Quote(adapter.EngineName)), nil)
	refusal, refused := errors.AsType[*engine.StatusError](err)
	switch {
	case !refused:
		return err
	case refusal.Status == http.StatusNotFound:
		return nil
	}
	return refusal.Explained()
}
