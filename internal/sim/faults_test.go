package sim

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
)

func TestAdapterCallsFailAndHangOnDemand(t *testing.T) {
	w, body := start(t, Config{AnyAdapterPath: true}), object{"lora_name": "a", "lora_path": "/nowhere"}
	w.fail(Faults{FailLoads: true})
	w.expect("/v1/load_lora_adapter", body, 500)
	w.fail(Faults{HangLoads: true})
	status := make(chan int)
	go func() {
		got, _, _ := w.fetch("/v1/load_lora_adapter", body)
		status <- got
	}()
	eventually(t, "the load arrives", func() bool { return len(w.Requests()) == 2 })
	w.expect("/v1/completions", object{"prompt": "a", "model": "a"}, 404)
	if w.fail(Faults{FailUnloads: true}); <-status != 200 {
		t.Error("the load should succeed once the fault is lifted")
	}
	w.expect("/v1/unload_lora_adapter", body, 500)
	if !slices.Equal(w.Adapters(), []string{"a"}) {
		t.Errorf("adapters: %v", w.Adapters())
	}
}

func TestFaultsComeAndGo(t *testing.T) {
	w, body := start(t, Config{}), object{"prompt": question}
	length := w.complete(body).Usage.Prompt
	w.fail(Faults{ExtraToken: true, NoCachedTokens: true, ReportedBlockSize: 64, FailHealthEvery: 2})
	w.expect("/v1/completions", body, 200, fmt.Sprintf(`"prompt_tokens":%d,`, length+1), `"prompt_tokens_details":null`)
	w.expect("/tokenize", body, 200, fmt.Sprintf(`"count":%d,`, length+1))
	w.expect("/v1/completions", object{"prompt": ids(1, 9)}, 200, `"prompt_tokens":9,`)
	w.expect("/metrics", nil, 200, `,block_size="64"`)
	for _, status := range []int{200, 503, 200, 503} {
		w.expect("/health", nil, status)
	}
	w.fail(Faults{Status: 429, NoRender: true})
	w.expect("/v1/completions", body, 429)
	w.expect("/v1/completions/render", body, 404)
	w.fail(Faults{})
	w.expect("/v1/completions", body, 200, fmt.Sprintf(`"cached_tokens":%d`, (length-1)/16*16))
	w.WipeCache()
	w.expect("/v1/completions", body, 200, `"cached_tokens":0`)
}

// stream opens a streamed completion, and returns a reader of its events.
func (w *testWorker) stream(ctx context.Context, tokens int) func() (string, error) {
	response, err := w.open(ctx, "/v1/completions", object{"prompt": question, "max_tokens": tokens, "stream": true})
	if err != nil {
		w.t.Fatal(err)
	}
	w.t.Cleanup(func() { _ = response.Body.Close() })
	reader := bufio.NewReader(response.Body)
	return func() (string, error) {
		line, err := reader.ReadString('\n')
		_, _ = reader.Discard(1)
		return line, err
	}
}

func TestAHeldStreamStepsTokenByTokenAndCountsAsLoad(t *testing.T) {
	w := start(t, Config{})
	release := w.Hold(1)
	next := w.stream(t.Context(), 3)
	for token := 1; token <= 3; token++ {
		if event, err := next(); err != nil || strings.Contains(event, `"length"`) != (token == 3) {
			t.Fatalf("token %d: %q, %v", token, event, err)
		}
		w.expect("/metrics", nil, 200, `vllm:num_requests_running{engine="0",model_name="demo"} 1`)
		previous := release
		release = w.Hold(token + 1)
		previous()
	}
	release()
	if event, _ := next(); event != "data: [DONE]\n" || w.Open() != 0 {
		t.Errorf("the stream ended with %q, and %d are open", event, w.Open())
	}
}

func TestAClientThatLeavesFreesEverything(t *testing.T) {
	w := start(t, Config{Speedup: 1})
	ctx, leave := context.WithCancel(t.Context())
	if _, err := w.stream(ctx, 100_000)(); err != nil || w.Stats().UsedBlocks == 0 {
		t.Fatalf("%v, %+v", err, w.Stats())
	}
	defer w.Hold(0)()
	go func() {
		if response, err := w.open(ctx, "/v1/completions", object{"prompt": ids(1, 40)}); err == nil {
			_ = response.Body.Close()
		}
	}()
	eventually(t, "both are open", func() bool { return w.Open() == 2 })
	leave()
	eventually(t, "both are gone", func() bool { return w.Open() == 0 })
	if stats := w.Stats(); stats.Aborted != 2 || stats.Running+stats.UsedBlocks != 0 || w.Cached(ids(1, 40), Scope{}) != 0 {
		t.Errorf("%+v", stats)
	}
}

func TestACutOrKilledStreamNeverEndsCleanly(t *testing.T) {
	w := start(t, Config{Faults: Faults{CutAfterTokens: 3}})
	_, text, err := w.fetch("/v1/completions", object{"prompt": question, "stream": true})
	if !errors.Is(err, io.ErrUnexpectedEOF) || strings.Count(text, "\n\n") != 3 || strings.HasSuffix(text, "\n") {
		t.Errorf("got %q, %v; want three events and half of one", text, err)
	}
	w.fail(Faults{})
	defer w.Hold(1)()
	next := w.stream(t.Context(), 3)
	_, _ = next()
	w.Kill()
	if event, err := next(); err == nil || errors.Is(err, io.EOF) || w.Open() != 0 {
		t.Errorf("after the kill: %q, %v", event, err)
	}
}
