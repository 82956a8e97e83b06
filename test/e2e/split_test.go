package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

var splitEngines = []string{sim.VLLM, sim.SGLang, sim.TRTLLM}

// splitFleet is workers whose names give their roles: those that start with p prefill, and the rest decode.
type splitFleet struct {
	*rig.Router
	t       *testing.T
	workers map[string]*sim.Server
}

func startSplitFleet(t *testing.T, config sim.Config, names string, flags ...string) *splitFleet {
	t.Helper()
	f := &splitFleet{t: t, workers: map[string]*sim.Server{}}
	var all []*sim.Server
	for name := range strings.FieldsSeq(names) {
		config.Name, config.Role = name, worker.Decode
		if name[0] == 'p' {
			config.Role = worker.Prefill
		}
		f.workers[name] = rig.Worker(t, config)
		all = append(all, f.workers[name])
	}
	f.Router = rig.Serve(t, all, slices.Concat([]string{"--tokenizer", "builtin", "--split", "always"}, flags)...)
	t.Cleanup(func() {
		for name, w := range f.workers {
			if wrong := w.Stats().WrongTransfers; wrong > 0 {
				t.Errorf("%s was handed the KV of another prompt, salt or adapter %d times", name, wrong)
			}
		}
	})
	return f
}

func (f *splitFleet) transfers() (count int) {
	for _, w := range f.workers {
		count += w.Stats().Transfers
	}
	return count
}

// awaitQuiet waits until nothing is booked or open anywhere.
func (f *splitFleet) awaitQuiet() {
	f.t.Helper()
	rig.Eventually(f.t, "nothing is booked", f.IsIdle)
	for name, w := range f.workers {
		rig.Eventually(f.t, name+" has no request open", func() bool { return w.Open() == 0 })
	}
}

func forEachSplitEngine(t *testing.T, test func(t *testing.T, engine string)) {
	t.Parallel()
	for _, engine := range splitEngines {
		t.Run(engine, func(t *testing.T) {
			t.Parallel()
			test(t, engine)
		})
	}
}

func splitBody(endpoint openai.Endpoint, seed int) rig.Body {
	text := rig.Prose(seed, 200)
	switch endpoint {
	case openai.Completions:
		return rig.Body{"model": "demo", "prompt": text, "max_tokens": 6}
	case openai.Responses:
		return rig.Body{"model": "demo", "input": text, "max_output_tokens": 6}
	}
	return rig.Chat("demo", text).With("max_tokens", 6)
}

func TestASplitRequestIsAnsweredLikeAWholeOne(t *testing.T) {
	routes := map[string][]openai.Endpoint{
		sim.VLLM:   {openai.Chat, openai.Completions, openai.Responses, openai.Messages},
		sim.SGLang: {openai.Chat, openai.Completions, openai.Responses},
		sim.TRTLLM: {openai.Chat, openai.Completions},
	}
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f, sent := startSplitFleet(t, sim.Config{Engine: engine}, "p d"), 0
		for _, endpoint := range routes[engine] {
			for _, stream := range []bool{false, true} {
				sent++
				body := splitBody(endpoint, sent).With("stream", stream)
				if endpoint.IsCompletion() {
					body = body.With("min_tokens", 3)
				}
				if endpoint.IsCompletion() && stream {
					body = body.With("stream_options", rig.Body{"include_usage": true})
				}
				reply := f.Served(endpoint, body)
				if reply.Worker() != "d" || reply.Usage.Output != 6 || reply.Usage.Cached > reply.Usage.Prompt/2 || f.transfers() != sent {
					t.Errorf("%s, streamed %v: %d transfers, and %s answered %v", endpoint, stream, f.transfers(), reply.Worker(), reply)
				}
				if strings.Contains(string(reply.Body), "remote_host") || strings.Contains(string(reply.Body), "opaque") {
					t.Errorf("the client sees the prefill worker's address: %v", reply)
				}
			}
		}
		f.awaitQuiet()
		if stats := f.workers["p"].Stats(); stats.HeldTransfers != 0 || int(stats.GeneratedTokens) != sent {
			t.Errorf("after %d prefill legs, the prefill worker has %+v", sent, stats)
		}
	})
}

func TestBothLegsShareASaltAndAnAdapterVersion(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p d", "--state-dir", t.TempDir())
		for version := range 2 {
			addAdapter(f.Router, "sql", adapterFolder(t, fmt.Sprint("weights ", version)))
			body := splitBody(openai.Chat, 1).With("model", "sql").With("nvext", rig.Body{"cache_salt": "s"})
			if reply := f.Served(openai.Chat, body); reply.Usage.Cached != 0 || !strings.Contains(string(reply.Body), `"model":"sql"`) {
				t.Errorf("version %d was answered with %v", version, reply)
			}
			var legs [2]struct {
				Model   string
				Salt    string `json:"cache_salt"`
				Adapter struct {
					Name string `json:"lora_name"`
				} `json:"lora_request"`
			}
			for i, name := range []string{"p", "d"} {
				if err := json.Unmarshal(lastRequestTo(t, f.workers[name], openai.Chat).Body, &legs[i]); err != nil {
					t.Fatal(err)
				}
			}
			if legs[0] != legs[1] || legs[0].Salt != "s" || !strings.Contains(legs[0].Model+legs[0].Adapter.Name, "sql") {
				t.Errorf("the legs are %+v", legs)
			}
		}
		if f.transfers() != 2 {
			t.Errorf("%d transfers", f.transfers())
		}
	})
}

func TestTheCachedTokensOfASplitAreThePrefillWorkers(t *testing.T) {
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p1 p2 d")
		for seed := range 10 {
			// The decode worker then has the prompt, and no prefill worker has.
			body := completion(blocksOf(seed, 20))
			f.Served(openai.Completions, body)
			first := f.Query(byTokens(blocksOf(seed, 20))).Prefill.Worker.Id
			rig.Eventually(t, "the prompt is cached", func() bool { return f.Query(byTokens(blocksOf(seed, 20))).Prefill.CachedTokens == 320 })
			if reply := f.Served(openai.Completions, body); reply.Usage.Cached != 320 || reply.Predicted() != 320 {
				t.Errorf("%d were predicted of %v", reply.Predicted(), reply)
			}
			f.Call(http.MethodPost, "/v1/router/workers/"+first+"/drain", nil, nil)
			if reply := f.Served(openai.Completions, body); reply.Usage.Cached != 0 || reply.Predicted() != 0 {
				t.Errorf("with the other prefill worker, %d were predicted of %v", reply.Predicted(), reply)
			}
			f.Call(http.MethodPost, "/v1/router/workers/"+first+"/undrain", nil, nil)
		}
		for _, state := range f.Core.Workers() {
			if len(state.Problems) > 0 {
				t.Errorf("%s has %v", state.ID, state.Problems)
			}
		}
	})
}

func TestWhatIsUnsafeIsNeverSplit(t *testing.T) {
	chat, text, response := splitBody(openai.Chat, 1), splitBody(openai.Completions, 1), splitBody(openai.Responses, 1)
	unsafe := []struct {
		cause    string
		endpoint openai.Endpoint
		body     rig.Body
	}{
		{"several choices", openai.Chat, chat.With("n", 2)},
		{"several choices", openai.Completions, text.With("best_of", 2)},
		{"a batch", openai.Completions, text.With("prompt", []string{rig.Prose(1, 99), rig.Prose(2, 99)})},
		{"echo", openai.Completions, text.With("echo", true).With("logprobs", 1)},
		{"use_beam_search", openai.Chat, chat.With("use_beam_search", true)},
		{"/v1/embeddings", openai.Embeddings, rig.Body{"model": "demo", "input": rig.Prose(1, 99)}},
		{"background", openai.Responses, response.With("background", true)},
		{"a tool that the engine runs", openai.Responses, response.With("tools", []rig.Body{{"type": "web_search_preview"}})},
	}
	forEachSplitEngine(t, func(t *testing.T, engine string) {
		f := startSplitFleet(t, sim.Config{Engine: engine}, "p d")
		for _, c := range unsafe {
			if reply := f.Post(c.endpoint, c.body); engine == sim.SGLang {
				requireRefusal(t, reply, http.StatusBadRequest, c.cause)
			} else if reply.Status != http.StatusOK || reply.Worker() != "d" {
				t.Errorf("with %s, %s answered %v", c.cause, reply.Worker(), reply)
			}
		}
		f.Served(openai.Tokenize, rig.Body{"model": "demo", "prompt": "hello"})
		if received := f.workers["p"].Stats().Received; received != 0 {
			t.Errorf("the prefill worker ran %d requests", received)
		}
	})
}

func TestAClientCanStillPairSGLangWorkersItself(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.SGLang}, "p d")
	body := splitBody(openai.Chat, 1).With("bootstrap_host", "127.0.0.1").With("bootstrap_room", 7)
	body = body.With("bootstrap_port", f.State("p").BootstrapPort)
	prefilled := make(chan rig.Reply, 1)
	go func() {
		reply, _ := f.Try(t.Context(), http.MethodPost, f.URL+string(openai.Chat), body, "X-Kvrouter-Worker", "p")
		prefilled <- reply
	}()
	f.Served(openai.Chat, body, "X-Kvrouter-Worker", "d")
	if reply := <-prefilled; reply.Status != http.StatusOK || f.workers["p"].Stats().Received != 1 {
		t.Errorf("the prefill worker got %d requests, and answered %v", f.workers["p"].Stats().Received, reply)
	}
}

func TestAHeaderCannotReplaceSGLangsRoom(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.SGLang}, "p d")
	f.Served(openai.Chat, splitBody(openai.Chat, 1).With("bootstrap_room", nil), "X-Override-Bootstrap-Room", "7")
	if got := lastRequestTo(t, f.workers["d"], openai.Chat).Header.Get("X-Override-Bootstrap-Room"); got != "" {
		t.Errorf("the engine was given the room %s", got)
	}
}

func TestSGLangsRoomFitsThePrefillRank(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.SGLang, Ranks: 3}, "p d")
	for seed := range 12 {
		if tries := outcomes(f.Router, f.Served(openai.Chat, splitBody(openai.Chat, seed)).Header.Get("X-Request-Id")); tries != "[d served false]" {
			t.Errorf("the attempts are %s", tries)
		}
	}
}

func TestAContextLegThatEndsTheRequestIsItsAnswer(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{Engine: sim.TRTLLM, OutputTokens: 1}, "p d")
	for endpoint, body := range resumable {
		body = longStream(body).With("max_tokens", nil)
		reply := f.Served(endpoint, body)
		if got := readStream(t, reply.Body); got.text == "" || got.finish != "stop" || got.sent != 1 || !got.ended || reply.Worker() != "p" {
			t.Errorf("%s answered %v", reply.Worker(), reply)
		}
		if e := explanationOf(f.Router, reply); e.ErrorCode != "" || e.Status != http.StatusOK {
			t.Errorf("it is recorded as %v", e)
		}
		if reply := f.Served(endpoint, body.With("stream", false).With("stream_options", nil)); reply.Usage.Output != 1 {
			t.Errorf("unstreamed, the answer is %v", reply)
		}
	}
	if received := f.workers["d"].Stats().Received; received != 0 {
		t.Errorf("the generation worker got %d requests", received)
	}
}

func TestSplitNeverLeavesThePrefillWorkerIdle(t *testing.T) {
	t.Parallel()
	f := startSplitFleet(t, sim.Config{}, "p d", "--split", "never")
	if reply := f.Served(openai.Chat, splitBody(openai.Chat, 1)); reply.Worker() != "d" || f.workers["p"].Stats().Received != 0 {
		t.Errorf("%s answered, and the prefill worker has %+v", reply.Worker(), f.workers["p"].Stats())
	}
}
