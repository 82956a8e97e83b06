package sglang

import (
	"net/url"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// Obstacle implements engine.Splitter. The Messages API has no place for a room.
func (Dialect) Obstacle(request *openai.Request) string {
	if request.Endpoint == openai.Messages {
		return "the route " + string(request.Endpoint)
	}
	return engine.SplitObstacle(request)
}

// AddressLegs gives both legs one room on the prefill worker.
func (Dialect) AddressLegs(request *openai.Request, sender engine.Target, id uint64, prefill, decode *openai.Edits) {
	engine.AsPrefill(request, prefill)
	address, _ := url.Parse(sender.Worker.URL) // it was checked when the worker joined
	// The prefill worker fails a room that is not its rank, modulo its ranks. Any reader of JSON keeps 52 bits.
	ranks := uint64(max(sender.Ranks, 1))
	room := id>>12/ranks*ranks + uint64(sender.Rank)
	for _, leg := range []*openai.Edits{prefill, decode} {
		leg.SetString("bootstrap_host", address.Hostname())
		leg.Set("bootstrap_port", strconv.AppendInt(nil, int64(sender.Worker.BootstrapPort), 10))
		leg.Set("bootstrap_room", strconv.AppendUint(nil, room, 10))
	}
	if ranks > 1 {
		decode.Set("disagg_prefill_dp_rank", strconv.AppendInt(nil, int64(sender.Rank), 10))
	}
}

// SplitAdvice implements engine.Splitter.
func (Dialect) SplitAdvice() string {
	return "start the workers with --disaggregation-mode prefill or decode and one --disaggregation-transfer-backend, " +
		"and let the decode workers reach each prefill worker's host on its --disaggregation-bootstrap-port (8998)"
}
