package sim

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// testWorker is a Server with a client, instant unless its Config says otherwise.
type testWorker struct {
	*Server
	t      testing.TB
	client *http.Client
	header http.Header
}

func start(t testing.TB, config Config) *testWorker {
	t.Helper()
	if config.Speedup == 0 {
		config.Speedup = Instant
	}
	server, err := Start(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Close() })
	return &testWorker{server, t, &http.Client{Transport: &http.Transport{}}, http.Header{}}
}

// open sends a POST, or a GET if body is nil. A string is sent as it is.
func (w *testWorker) open(ctx context.Context, path string, body any) (*http.Response, error) {
	method, text := http.MethodPost, string(marshal(body))
	if raw, ok := body.(string); ok {
		text = raw
	} else if body == nil {
		method, text = http.MethodGet, ""
	}
	request, _ := http.NewRequestWithContext(ctx, method, w.URL()+path, strings.NewReader(text))
	request.Header = w.header.Clone()
	return w.client.Do(request)
}

func (w *testWorker) fetch(path string, body any) (int, string, error) {
	response, err := w.open(w.t.Context(), path, body)
	if err != nil {
		return 0, "", err
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	return response.StatusCode, string(text), err
}

// expect checks a reply's status and parts of its text, and returns it.
func (w *testWorker) expect(path string, body any, status int, parts ...string) string {
	w.t.Helper()
	got, text, err := w.fetch(path, body)
	if err != nil || got != status || slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) }) {
		w.t.Fatalf("%s: got %d %.900s, %v; want %d with %q", path, got, text, err, status, parts)
	}
	return text
}

func (w *testWorker) fail(faults Faults) {
	w.t.Helper()
	if err := w.SetFaults(faults); err != nil {
		w.t.Fatal(err)
	}
}

type completion struct {
	Choices []struct {
		Text     string
		Message  struct{ Content string }
		TokenIDs []uint32 `json:"token_ids"`
	}
	Prompt []uint32 `json:"prompt_token_ids"`
	Usage  struct {
		Prompt  int `json:"prompt_tokens"`
		Output  int `json:"completion_tokens"`
		Details struct {
			Cached int `json:"cached_tokens"`
		} `json:"prompt_tokens_details"`
	}
}

func decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

func (w *testWorker) complete(body object) completion {
	w.t.Helper()
	path := "/v1/completions"
	if body["messages"] != nil {
		path = "/v1/chat/completions"
	}
	return decode[completion](w.t, w.expect(path, body, 200))
}

// warm sends token ids with extra fields, and returns the cached tokens.
func (w *testWorker) warm(tokens []uint32, extra ...object) int {
	w.t.Helper()
	body := object{"prompt": tokens, "max_tokens": 1}
	for _, fields := range extra {
		for name, value := range fields {
			body[name] = value
		}
	}
	if w.config.Engine == TRTLLM && body["cache_salt"] != nil { // only its chat takes a salt
		delete(body, "prompt")
		body["messages"], body["prompt_token_ids"] = []object{}, tokens
	}
	return w.complete(body).Usage.Details.Cached
}

func ids(from, count int) []uint32 {
	tokens := make([]uint32, count)
	for i := range tokens {
		tokens[i] = uint32(from + i)
	}
	return tokens
}

func user(content any) object { return object{"role": "user", "content": content} }

var question = strings.Repeat("Tell me about the town by the river. ", 8)

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func adapterFolder(t testing.TB) string {
	folder := t.TempDir()
	if err := os.WriteFile(filepath.Join(folder, "adapter_config.json"), []byte("{}"), 0o600); err != nil {
		t.Fatal(err)
	}
	return folder
}
