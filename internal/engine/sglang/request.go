package sglang

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// EngineModel returns BASE or BASE:NAME. A bare adapter name would get the base model.
func (Dialect) EngineModel(target engine.Target) string {
	if name := target.Adapter.EngineName; name != "" {
		return engine.ServedName(target.Worker) + ":" + name
	}
	return engine.ServedName(target.Worker)
}

// Address sets the model, the salt and the rank. Only the routes that generate take a salt.
func (d Dialect) Address(request *openai.Request, target engine.Target, edits *openai.Edits, header http.Header) error {
	if target.Adapter.EngineName != "" && !d.TakesAdapter(request.Endpoint) {
		return engine.RefuseAdapter(request, target)
	}
	engine.SetModel(request, edits, d.EngineModel(target))
	engine.SetRank(header, target)
	return engine.SetSalt(request, edits, target, d.TakesSalt(request.Endpoint))
}

// TakesAdapter is false of the routes that would answer with the base model. SGLang's native ones do not read model at all.
func (Dialect) TakesAdapter(endpoint openai.Endpoint) bool {
	return endpoint != openai.Rerank && endpoint != openai.Responses && endpoint != openai.Classify && !endpoint.IsOpaque()
}

// Path adds the /v1 that vLLM does without. SGLang's own /classify is another API, which takes no input.
func (Dialect) Path(request *openai.Request, asked string) string {
	if request.Endpoint == openai.Score || (request.Endpoint == openai.Classify && request.Field("input") != nil) {
		return "/v1" + string(request.Endpoint)
	}
	return asked
}

// Lacks is true of /pooling.
func (Dialect) Lacks(endpoint openai.Endpoint) bool { return endpoint == openai.Pooling }

// TakesSalt is true of the routes that generate, among them the native one, which an operator may pass on.
func (Dialect) TakesSalt(endpoint openai.Endpoint) bool {
	return endpoint.Generates() || endpoint == "/generate"
}

// Render uses /v1/tokenize, which takes conversations only in newer releases.
// That route obeys two fields which the completion routes ignore.
func (Dialect) Render(ctx context.Context, client *engine.Client, request *openai.Request, target engine.Target) ([][]uint32, error) {
	return engine.TokenizeRoute(ctx, client, "/v1/tokenize", request, target, "add_generation_prompt", "add_special_tokens")
}

// RenderSettings reads the server's arguments.
func (Dialect) RenderSettings(ctx context.Context, client *engine.Client) (engine.RenderSettings, error) {
	var info struct {
		Template  string          `json:"chat_template"`
		Variables json.RawMessage `json:"default_chat_template_kwargs"`
		Parser    string          `json:"reasoning_parser"`
	}
	if err := client.Get(ctx, "/server_info", &info); err != nil && !engine.Absent(err) {
		return engine.RenderSettings{}, err
	}
	settings := engine.RenderSettings{ParsesReasoning: info.Parser != ""}
	if strings.HasSuffix(info.Template, ".jinja") { // anything else names a template in SGLang's code
		settings.TemplateFile = info.Template
	}
	if bytes.HasPrefix(info.Variables, []byte("{")) {
		settings.Variables = string(info.Variables)
	}
	return settings, nil
}

const eventsFlag = `--kv-events-config '{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'`

var advice = map[worker.ProblemKind]string{
	worker.EventsSilent: "start SGLang with " + eventsFlag + " and without --disable-radix-cache",
	worker.MirrorIncomplete: "start SGLang with a replay socket, as in " + eventsFlag +
		`; raise its "buffer_steps" to keep more history`,
	worker.NoCachedTokens:   "start SGLang with --enable-cache-report",
	worker.HitsNotDelivered: "start SGLang with --enable-cache-report and without --disable-radix-cache",
	worker.WrongBlockSize:   "remove block-size= from the worker, or make it equal to SGLang's --page-size",
	worker.TokensDiffer:     "give the router the same tokenizer and chat template as SGLang's --tokenizer-path and --chat-template",
}

// Advice names SGLang's flags.
func (Dialect) Advice(kind worker.ProblemKind) string { return advice[kind] }

// LoadAdapter loads the files at adapter.Path under adapter.EngineName.
func (Dialect) LoadAdapter(ctx context.Context, client *engine.Client, adapter worker.Adapter) error {
	body := fmt.Appendf(nil, `{"lora_name":%s,"lora_path":%s}`, openai.Quote(adapter.EngineName), openai.Quote(adapter.Path))
	return change(ctx, client, "/load_lora_adapter", body, "already loaded")
}

// UnloadAdapter takes the adapter out of the engine.
func (Dialect) UnloadAdapter(ctx context.Context, client *engine.Client, adapter worker.Adapter) error {
	body := fmt.Appendf(nil, `{"lora_name":%s}`, openai.Quote(adapter.EngineName))
	return change(ctx, client, "/unload_lora_adapter", body, "does not exist")
}

// change calls an adapter route. Every failure is a 400, so only its words say that there was nothing to do.
func change(ctx context.Context, client *engine.Client, path string, body []byte, nothingToDo string) error {
	err := client.Post(ctx, path, body, nil)
	refusal, refused := errors.AsType[*engine.StatusError](err)
	switch {
	case !refused:
		return err
	case refusal.Status == http.StatusBadRequest && strings.Contains(refusal.Body, nothingToDo):
		return nil
	case refusal.Status == http.StatusForbidden:
		return fmt.Errorf("SGLang answered %s with 403 Forbidden; start it with --admin-api-key, and pass that key with --worker-key-file", path)
	}
	return refusal.Explained()
}
