package frontend

import (
	"strings"
	"testing"
)

func TestARouteThatCannotBePassedIsRefusedWithItsCause(t *testing.T) {
	for cause, routes := range map[string]string{
		"admin route": `/sleep /Sleep/ //sleep sleep /x/../sleep /v1/load_lora_adapter /inference/v1/abort_requests /update_weights_from_disk
			/weight_info /collective_rpc /flush_cache /unified-cache/external-linker /checkpoint/restore /invocations /server_info /metrics`,
		"not a plain path":   `/ /v1/* v2/embed /v2/embed/ /%73leep /a/../b /a/./b /a//b /a?b /a#b /a;b /a\b http://engine/a`,
		"the router answers": `/health /v1/models /v1/models/x /V1/responses/x`,
	} {
		for route := range strings.FieldsSeq(routes) {
			if _, err := NewRoutes([]string{route}); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s: got %v, want %q", route, err, cause)
			}
		}
	}
	passed := strings.Fields("/v2/embed /generate /v1/audio/speech /cohere/v2/chat /inference/v1/generate /tokenizer_info /rerank")
	routes, err := NewRoutes(passed)
	if err != nil || !routes["/generate"].IsPassed() || routes["/rerank"].IsPassed() {
		t.Errorf("got %v, %v", routes, err)
	}
}

func TestAnOriginThatNoBrowserWouldSendIsRefused(t *testing.T) {
	for _, origin := range []string{"", "null", "example.com", "localhost:3000", "https://example.com/app", "https://a@b.com", "https://*example.com"} {
		if _, err := NewCORS([]string{origin}); err == nil {
			t.Errorf("%q is accepted", origin)
		}
	}
	if _, err := NewCORS([]string{"*", " http://localhost:3000/", "http://[::1]:80", "tauri://localhost"}); err != nil {
		t.Error(err)
	}
}
