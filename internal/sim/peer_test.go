package sim

import (
	"bytes"
	"encoding/hex"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/tinylib/msgp/msgp"
)

var storeMedium = regexp.MustCompile(`"medium":"(.PU)"`)

// appendMedia adds the media of a batch's events, and gives a run of them once.
func appendMedia(media []string, payload []byte) []string {
	var text bytes.Buffer
	_, _ = msgp.UnmarshalAsJSON(&text, payload)
	for _, match := range storeMedium.FindAllStringSubmatch(text.String(), -1) {
		media = append(media, match[1])
	}
	return slices.Compact(media)
}

func TestPullsGoAsOnTheRealEngine(t *testing.T) {
	text, err := os.ReadFile("../engine/vllm/testdata/captured/events-pull.json")
	if err != nil {
		t.Fatal(err)
	}
	config := Config{PeerTier: true, Adapters: []string{"tuned"}}
	workers := []*testWorker{start(t, config), start(t, config)}
	for _, call := range decode[[]struct {
		completion
		Name     string
		Server   int
		Pull     bool
		Request  object
		Messages [][]string
	}](t, string(text)) {
		if call.Name == "first after a clear" { // the simulator's also empties the host tier
			break
		}
		w, source := workers[call.Server], workers[1-call.Server]
		if call.Pull {
			params := object{"kv_request_id": "1", "remote_host": source.host, "remote_port": source.config.PeerPort}
			call.Request["kv_transfer_params"] = object{"remote_kv_source": params}
		}
		conn := w.subscribe()[0]
		if cached := w.warm(call.Prompt, call.Request); cached != call.Usage.Details.Cached {
			t.Errorf("%s: %d tokens cached, and vLLM had %d", call.Name, cached, call.Usage.Details.Cached)
		}
		var got, want []string
		for _, frames := range call.Messages {
			payload, _ := hex.DecodeString(frames[2])
			want = appendMedia(want, payload)
		}
		for len(got) < len(want) {
			frames, err := conn.Receive()
			if err != nil {
				t.Fatalf("%s: heard %v of %v: %v", call.Name, got, want, err)
			}
			got = appendMedia(got, frames[2])
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: stores in %v, and vLLM's in %v", call.Name, got, want)
		}
		_ = conn.Close()
		eventually(t, "the subscription ends", func() bool { return w.Subscribers() == 0 })
	}
}
