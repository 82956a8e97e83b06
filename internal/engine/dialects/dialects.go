// Package dialects picks an engine's dialect, by name or by asking the engine.
package dialects

import (
	"context"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/generic"
	"github.com/kvrouter/kvrouter/internal/engine/sglang"
	"github.com/kvrouter/kvrouter/internal/engine/trtllm"
	"github.com/kvrouter/kvrouter/internal/engine/vllm"
)

var all = []engine.Dialect{vllm.Dialect{}, sglang.Dialect{}, trtllm.Dialect{}}

// Named returns a dialect. A name that only a later release knows gets the generic one.
func Named(name string) engine.Dialect {
	for _, dialect := range all {
		if dialect.Name() == name {
			return dialect
		}
	}
	return generic.Dialect{}
}

// owners maps the owned_by of /v1/models to a dialect's name.
var owners = map[string]string{"vllm": "vllm", "sglang": "sglang", "tensorrt_llm": "trtllm"}

// Detect finds out what kind of engine answers. It fails, and does not guess,
// while the engine is not answering.
func Detect(ctx context.Context, client *engine.Client) (engine.Dialect, error) {
	models, err := client.Models(ctx)
	if err != nil {
		return nil, err
	}
	if name, ok := owners[models.Owner]; ok {
		return Named(name), nil
	}
	// Forks and proxies change the owner, but keep the engine's own routes.
	var info map[string]any
	if err := client.Get(ctx, "/server_info", &info); err != nil && !engine.Absent(err) {
		return nil, err
	}
	metrics, err := client.Metrics(ctx, "/metrics")
	switch {
	case err != nil:
		return nil, err
	case info["tokens_per_block"] != nil || info["kv_cache_hash_algo"] != nil:
		return Named("trtllm"), nil
	case info["page_size"] != nil:
		return Named("sglang"), nil
	case metrics["vllm:cache_config_info"] != nil:
		return Named("vllm"), nil
	}
	return generic.Dialect{}, nil
}
