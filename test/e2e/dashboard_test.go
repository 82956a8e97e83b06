package e2e

import (
	"encoding/base64"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestTheStatusPageNeedsTheReadRoleAndShowsNoPrompt(t *testing.T) {
	t.Parallel()
	key, tokens := access.NewKey(), filepath.Join(t.TempDir(), "tokens.yaml")
	if err := os.WriteFile(tokens, []byte(`tokens: [{name: reader, role: read, keys: ["`+access.HashKey(key)+`"]}]`), 0o600); err != nil {
		t.Fatal(err)
	}
	r := rig.Serve(t, rig.Workers(t, 2, sim.Config{Adapters: []string{"sql"}}), "--admin-tokens", tokens)
	body := rig.Chat("demo", "confidential "+rig.Prose(1, 100)).With("cache_salt", "confidential").With("stream", true)
	r.Served(openai.Chat, body)
	last := r.Served(openai.Chat, body.With("stream", false))
	id, basic := last.Header.Get("X-Request-Id"), "Basic "+base64.StdEncoding.EncodeToString([]byte(":"+key))

	var reply rig.Reply
	for _, path := range []string{"/v1/router/requests/" + id, "/v1/router/misses", "/", "/status/page.js", "/status/page.css", "/status/state.json"} {
		if refusal := r.Do(http.MethodGet, r.AdminURL+path, nil); refusal.Status != http.StatusUnauthorized {
			t.Errorf("%s without a token: %v", path, refusal)
		}
		reply = r.Do(http.MethodGet, r.AdminURL+path, nil, "Authorization", basic)
		if reply.Status != http.StatusOK || strings.Contains(string(reply.Body), "confidential") {
			t.Errorf("%s: %v", path, reply)
		}
		if policy := reply.Header.Get("Content-Security-Policy"); !strings.HasPrefix(path, "/v1/") &&
			(!strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe")) {
			t.Errorf("%s has the policy %q", path, policy)
		}
	}
	if refusal := r.Do(http.MethodPost, r.AdminURL+"/v1/router/doctor", "{}", "Authorization", "Bearer "+key); refusal.Status != http.StatusForbidden {
		t.Errorf("a reader may have probes sent: %v", refusal)
	}

	var state struct {
		Timeline struct{ Total map[string]float64 }
		Workers  []struct{ ID string }
		Adapters []struct{ Ready int }
		Requests []struct{ ID string }
	}
	if err := json.Unmarshal(reply.Body, &state); err != nil {
		t.Fatal(err)
	}
	if total := state.Timeline.Total; total["reused_tokens"] != float64(last.Usage.Cached) || total["prompt_tokens"] != float64(2*last.Usage.Prompt) ||
		total["first_token_p50_seconds"] <= 0 || len(state.Workers) != 2 || state.Adapters[0].Ready != 2 || len(state.Requests) != 2 {
		t.Errorf("the state is %+v", state)
	}
}
