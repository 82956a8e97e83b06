package vllm

import (
	"context"
	"fmt"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
)

const transferField, transfersMetric = "kv_transfer_params", "vllm:nixl_bytes_transferred_count"

// Obstacle implements engine.Splitter. Every route that generates takes the connector's parameters.
func (Dialect) Obstacle(request *openai.Request) string { return engine.SplitObstacle(request) }

// AddressLegs has the prefill worker stop at its first token, which is thrown away, and hold the prompt's blocks.
func (Dialect) AddressLegs(request *openai.Request, _ engine.Target, _ uint64, prefill, _ *openai.Edits) {
	engine.AsPrefill(request, prefill)
	prefill.Delete("max_tokens")
	prefill.Delete("min_tokens")
	prefill.Set(request.MaxTokensField(), []byte("1"))
	prefill.Merge(transferField, []byte(`{"do_remote_decode":true,"do_remote_prefill":false}`))
}

// HandOver passes the reply's parameters on as they are, since they differ between releases.
func (Dialect) HandOver(_ *openai.Request, reply []byte, decode *openai.Edits) (engine.Handover, error) {
	params := openai.Member(reply, transferField)
	if !openai.IsSet(openai.Member(params, "do_remote_prefill")) {
		return engine.Handover{}, engine.ErrNoHandover
	}
	decode.Merge(transferField, params)
	// A worker that refuses a decode leg tells the prefill worker to free its blocks, and no context is this long.
	release := fmt.Appendf(nil, `{"prompt":[0],"max_tokens":2000000000,%q:%s}`, transferField, params)
	return engine.Handover{Release: release}, nil
}

// Transfers implements engine.TransferCounter.
func (Dialect) Transfers(ctx context.Context, client *engine.Client) (count float64, known bool) {
	metrics, err := client.Metrics(ctx, "/metrics")
	for _, sample := range metrics.Samples(transfersMetric) {
		count += sample.Value
	}
	return count, err == nil && metrics[transfersMetric] != nil
}

// SplitAdvice implements engine.Splitter.
func (Dialect) SplitAdvice() string {
	return `start both workers with --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', ` +
		"and set VLLM_NIXL_SIDE_CHANNEL_HOST to an address of each that the other can reach, on VLLM_NIXL_SIDE_CHANNEL_PORT (5600)"
}
