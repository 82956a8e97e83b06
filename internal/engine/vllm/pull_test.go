package vllm

import (
	"testing"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// A puller announces its host's copies, by hash alone, before the store that has their tokens.
func TestCapturedPullsAreMirroredOnBothWorkers(t *testing.T) {
	var calls []struct {
		call
		Server int
		Pull   bool
	}
	load(t, "events-pull.json", &calls)
	servers := []*capturedRank{newCapturedRank(), newCapturedRank()}
	for _, c := range calls {
		predicted, onGPU := servers[c.Server].predict(c.call)
		if c.Pull && c.Name != "open the link" {
			held, _ := servers[1-c.Server].predict(c.call)
			predicted = max(predicted, held)
		}
		if predicted != c.Usage.Details.Cached || c.Name == "reuse the host's copy of a pull" && (onGPU != 0 || predicted == 0) {
			t.Errorf("%s: predicted %d, %d of them on the GPU, and vLLM had %d", c.Name, predicted, onGPU, c.Usage.Details.Cached)
		}
		servers[c.Server].apply(t, c.call)
	}
}

func TestOnlyAPeerTierHasAPeerPort(t *testing.T) {
	for tier, want := range map[string]int{"1:p2p": 5710, "2:p2p": 5710, "0:primary": 0, "1:fs": 0} {
		metrics := engine.ParseMetrics([]byte(`vllm:kv_offload_config_info{cpu_num_chunks="",engine="0",tier="` + tier + `"} 1.0`))
		if got := findPeerPort(metrics); got != want {
			t.Errorf("%s: port %d, want %d", tier, got, want)
		}
	}
}

func TestAPullNamesItsSourcesRankAndKeepsAResumedPrompt(t *testing.T) {
	var edits openai.Edits
	edits.Set("kv_transfer_params", []byte(`{"prompt_token_ids":[1]}`))
	Dialect{}.AddressPull(&edits, "10.0.0.7:5710", 2, "id")
	want := `{"kv_transfer_params":{"prompt_token_ids":[1],"remote_kv_source":{"kv_request_id":"id","remote_host":"10.0.0.7","remote_port":5712}}}`
	if got := string(openai.EditObject([]byte("{}"), &edits)); got != want {
		t.Errorf("got %s", got)
	}
}
