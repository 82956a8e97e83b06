//go:build upgrade

package upgrade

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// Each binary gets an engine of its own and the same requests. What programs read of the two must agree.
func TestOutputsAreTheReleases(t *testing.T) {
	t.Parallel()
	c := newCredentials(t)
	before, after := serveSample(t, release, c), serveSample(t, current, c)

	t.Run("answers", func(t *testing.T) {
		for name, want := range before.replies {
			got := after.replies[name]
			if got.Status != want.Status || got.Predicted() != want.Predicted() || errorCode(got) != errorCode(want) {
				t.Errorf("%s got %v, and now gets %v", name, want, got)
			}
			for header := range want.Header {
				if got.Header[header] == nil {
					t.Errorf("%s has lost the header %s", name, header)
				}
			}
			requireMembers(t, name, strings.TrimPrefix(string(want.Body), "data: "), strings.TrimPrefix(string(got.Body), "data: "))
		}
	})
	t.Run("metrics", func(t *testing.T) { compareMetrics(t, before.metrics, after.metrics) })
	t.Run("request log", func(t *testing.T) { requireMembers(t, "the request log", before.log, after.log) })
	t.Run("commands", func(t *testing.T) {
		for _, line := range []string{"workers", "workers drain a", "workers undrain a", "lora list", "query Hello", "explain", "explain sample", "doctor"} {
			requireMembers(t, line, before.command(line, "--json"), after.command(line, "--json"))
			// An operator's binary is replaced at another time than the router's.
			after.commandOf(release, line)
			before.commandOf(current, line)
		}
		requireMembers(t, "replay", release.run(t, "replay", "--json", before.trace), current.run(t, "replay", "--json", before.trace))
	})
	t.Run("tables", func(t *testing.T) {
		varying := regexp.MustCompile(`\S+://\S+|\d+`)
		for _, line := range []string{"workers", "workers drain a", "workers undrain a", "lora list", "query Hello"} {
			want, got := before.command(line), after.command(line)
			if !slices.Equal(strings.Fields(varying.ReplaceAllString(want, "_")), strings.Fields(varying.ReplaceAllString(got, "_"))) {
				t.Errorf("%s printed:\n%s\nand now prints:\n%s", line, want, got)
			}
		}
	})
}

// sample is a router that has served some requests, and what it then showed.
type sample struct {
	*router
	replies             map[string]rig.Reply
	metrics, log, trace string
}

func serveSample(t *testing.T, b binary, c credentials) *sample {
	engine, dir := rig.Worker(t, sim.Config{Name: "a", APIKey: workerKey}), t.TempDir()
	s := &sample{replies: map[string]rig.Reply{}, trace: filepath.Join(dir, "trace")}
	s.router = startRouter(t, b, c, "--worker", engine.Spec(), "--request-log", filepath.Join(dir, "log"), "--record", s.trace)
	s.awaitExact(1)
	rig.AwaitSubscriber(t, engine)
	addAdapter(t, s.router, adapterName, "w")

	chat := rig.Chat("demo", rig.Prose(1, 200))
	s.replies["a first chat"] = s.Post(openai.Chat, chat, "X-Request-Id", "sample")
	s.replies["an adapter"] = s.Post(openai.Chat, chat.With("model", adapterName))
	for _, body := range []rig.Body{chat, chat.With("model", adapterName)} {
		s.AwaitCached(body.AsQuery().With("tenant", "search"), "a", (s.replies["an adapter"].Usage.Prompt-1)/16*16)
	}
	for name, body := range map[string]rig.Body{
		"a cached chat":         chat,
		"a cached adapter":      chat.With("model", adapterName),
		"a stream":              chat.With("stream", true).With("stream_options", rig.Body{"include_usage": true}),
		"Dynamo's query":        chat.With("nvext", rig.Body{"annotations": []string{"query_instance_id"}}),
		"Dynamo's pin":          chat.With("nvext", rig.Body{"backend_instance_id": s.workers()[0].InstanceId}),
		"a pin to no worker":    chat.With("nvext", rig.Body{"backend_instance_id": 1}),
		"an unknown adapter":    chat.With("model", "acme/unknown"),
		"a forbidden model":     chat.With("model", "secret"),
		"a refusal by a worker": chat.With("max_tokens", 10_000_000),
	} {
		s.replies[name] = s.Post(openai.Chat, body)
	}
	s.replies["broken JSON"] = s.Post(openai.Chat, "{")
	for _, path := range []string{"/v1/models", "/v1/models/demo", "/health", "/v1/chat/completions", "/v1/responses/none", "/reset_prefix_cache"} {
		s.replies["GET "+path] = s.Do(http.MethodGet, s.URL+path, nil)
	}
	for _, path := range []string{"/v1/loras", "/v1/loras/acme/sql/history", "/v1/loras/none/history", "/v1/router/requests/none"} {
		s.replies["GET "+path] = s.Do(http.MethodGet, s.AdminURL+path, nil)
	}
	s.replies["a reservation"] = s.Do(http.MethodPost, s.AdminURL+"/v1/router/reservations", rig.Body{"prompt": "Hello"})
	id, _ := openai.String(openai.Member(s.replies["a reservation"].Body, "reservation_id"))
	s.replies["its release"] = s.Do(http.MethodDelete, s.AdminURL+"/v1/router/reservations/"+id, nil)

	// A request is counted and logged just after its answer.
	s.Post(openai.Chat, chat, "X-Request-Id", "the-last")
	rig.Eventually(t, "the last request is logged and explained", func() bool {
		s.log = readFile(t, filepath.Join(dir, "log"))
		return strings.Contains(s.log, "the-last") && s.Do(http.MethodGet, s.AdminURL+"/v1/router/requests/the-last", nil).Status == http.StatusOK
	})
	s.metrics = s.Metrics()
	return s
}

func errorCode(reply rig.Reply) string {
	var body struct{ Error struct{ Type, Code any } }
	_ = json.Unmarshal(reply.Body, &body) // what is no error has no code
	return fmt.Sprint(body.Error)
}

// requireMembers fails for each member of the release's first JSON value that is gone, or has another type.
func requireMembers(t *testing.T, what, released, now string) {
	t.Helper()
	members := func(text string) map[string]bool {
		var value any
		if err := json.NewDecoder(strings.NewReader(text)).Decode(&value); err != nil {
			t.Fatalf("%s: %v in %q", what, err, text)
		}
		found := map[string]bool{}
		addMembers(found, "", value)
		return found
	}
	got := members(now)
	for _, member := range slices.Sorted(maps.Keys(members(released))) {
		if !got[member] {
			t.Errorf("%s has lost %s", what, member)
		}
	}
}

func addMembers(found map[string]bool, path string, value any) {
	found[fmt.Sprintf("%s (%T)", path, value)] = true
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			addMembers(found, path+"."+name, member)
		}
	case []any:
		for _, item := range value {
			addMembers(found, path+"[]", item)
		}
	}
}
