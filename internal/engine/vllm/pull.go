package vllm

import (
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// defaultPeerPort is that of VLLM_P2P_SIDE_CHANNEL_PORT. No route tells the real one.
const defaultPeerPort = 5710

// findPeerPort returns 0 unless the engine offloads to a peer tier.
func findPeerPort(metrics engine.Metrics) int {
	isPeerTier := func(s engine.Sample) bool { return strings.HasSuffix(s.Label("tier"), ":p2p") }
	if slices.ContainsFunc(metrics.Samples("vllm:kv_offload_config_info"), isPeerTier) {
		return defaultPeerPort
	}
	return 0
}

// AddressPull implements engine.Puller. Each rank listens one port above the rank before.
func (Dialect) AddressPull(edits *openai.Edits, peerAddress string, rank int, id string) {
	host, firstPort, _ := net.SplitHostPort(peerAddress)
	port, _ := strconv.Atoi(firstPort)
	source := fmt.Appendf(nil, `{"kv_request_id":%s,"remote_host":%s,"remote_port":%d}`, openai.Quote(id), openai.Quote(host), port+rank)
	edits.SetMember("kv_transfer_params", "remote_kv_source", source)
}

// PullAdvice implements engine.Puller.
func (Dialect) PullAdvice() string {
	return "give each worker a peer=HOST:PORT that spells its VLLM_P2P_SIDE_CHANNEL_HOST and _PORT exactly and that the others can reach, " +
		"and run all with the same parallel layout and hash seed; peer=off keeps a worker out of pulls"
}
