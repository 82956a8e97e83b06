package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestOutputThatTheEngineDoesNotCountIsBilledAnEstimate(t *testing.T) {
	t.Parallel()
	text := strings.Repeat("word", 5000) // more than the time of a slow test could account for
	const jsonType, eventsType = "application/json", "text/event-stream"
	delta := `data: {"type":"content_block_delta","delta":{"text":"word"}}` + "\n\n"
	cases := map[string]struct {
		endpoint     openai.Endpoint
		streamed     bool
		status       int
		kind, answer string
		noLength     bool
	}{
		"chat":         {endpoint: openai.Chat, kind: jsonType, answer: `{"choices":[{"message":{"content":"@"}}]}`},
		"not-a-stream": {endpoint: openai.Chat, streamed: true, kind: jsonType, answer: `{"choices":[{"message":{"content":"@"}}]}`},
		"only-prompt":  {endpoint: openai.Chat, kind: jsonType, answer: `{"choices":[{"message":{"content":"@"}}],"usage":{"prompt_tokens":7}}`},
		"only-output":  {endpoint: openai.Messages, kind: jsonType, answer: `{"content":[],"usage":{"output_tokens":5000}}`},
		"responses":    {endpoint: openai.Responses, kind: jsonType, answer: `{"output":[{"content":[{"text":"@"}]}],"usage":null}`},
		"passed":       {endpoint: "/generate", kind: jsonType, answer: `{"text":"@"}`},
		"created":      {endpoint: "/generate", status: http.StatusCreated, kind: jsonType, answer: `{"text":"@"}`},
		"lines":        {endpoint: "/generate", streamed: true, kind: "application/x-ndjson", answer: `{"response":"@"}`, noLength: true},
		"transcript":   {endpoint: openai.Transcriptions, kind: jsonType, answer: `{"text":"@","usage":{"type":"duration","seconds":2}}`},
		"plain-text":   {endpoint: openai.Translations, kind: "text/plain", answer: "@"},
		"message-start": {
			endpoint: openai.Messages, streamed: true, kind: eventsType,
			answer: `data: {"type":"message_start","message":{"usage":{"input_tokens":7,"output_tokens":0}}}` + "\n\n" +
				strings.Repeat(delta, 5000) + `data: {"type":"message_stop"}` + "\n\n",
		},
	}
	r, logged := meteredRouter(t, startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		c := cases[r.Header.Get("X-Request-Id")]
		answer := strings.ReplaceAll(c.answer, "@", text)
		w.Header().Set("Content-Type", c.kind)
		if !c.noLength {
			w.Header().Set("Content-Length", fmt.Sprint(len(answer)))
		}
		w.WriteHeader(max(c.status, http.StatusOK))
		fmt.Fprint(w, answer)
	}), "--pass-route", "/generate")
	for id, c := range cases {
		if headers := bearer("a", "x-request-id", id); c.endpoint.IsAudio() {
			postForm(r, c.endpoint, []string{"model", "m"}, headers...)
		} else {
			r.Post(c.endpoint, hello.With("stream", c.streamed), headers...)
		}
		if got := logged(id); got.Output != 5000 || got.Prompt == 0 || !got.Estimated {
			t.Errorf("logged as %+v", got)
		}
	}
}

func TestAStreamThatHoldsOutputBackIsBilledByTime(t *testing.T) {
	t.Parallel()
	r, logged := meteredRouter(t, startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Request-Id") == "whole" {
			fmt.Fprint(w, `{"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":1000000}}`) // so a token takes no time
			return
		}
		send(w, chunk("word"))
		<-r.Context().Done()
	}), "--pass-route", "/generate")
	r.Served(openai.Chat, hello, bearer("a", "x-request-id", "whole")...)
	logged("whole")
	for field, c := range map[string]struct {
		endpoint openai.Endpoint
		value    any
		byTime   bool
	}{
		"stream_interval":    {openai.Chat, 1000, true},
		"include_reasoning":  {openai.Chat, false, true},
		"stream_reasoning":   {openai.Chat, "no", true},
		"sampling_params":    {"/generate", []rig.Body{{"stream_interval": 1000}}, true},
		"separate_reasoning": {openai.Chat, false, false},
	} {
		body := hello.With("stream", true).With(field, c.value)
		response := orPanic(r.Open(t.Context(), http.MethodPost, r.URL+string(c.endpoint), body, bearer("a", "x-request-id", field)...)) //nolint:bodyclose // below
		orPanic(io.ReadFull(response.Body, make([]byte, len(chunk("word")))))
		response.Body.Close()
		if got := logged(field); (got.Output > 1) != c.byTime || !got.Estimated {
			t.Errorf("logged as %+v", got)
		}
	}
}

func TestARecordingLongerThanTheContextIsBilledInFull(t *testing.T) {
	t.Parallel()
	r, logged := meteredRouter(t, startMock(t, "a", answerOK, func(server *http.Server) {
		mux := http.NewServeMux()
		mux.Handle("/", server.Handler)
		mux.HandleFunc("/v1/models", func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprint(w, `{"data":[{"id":"m","max_model_len":16}]}`)
		})
		server.Handler = mux
	}))
	postForm(r, openai.Transcriptions, []string{"model", "m"}, bearer("a", "x-request-id", "long")...)
	if got := logged("long"); got.Prompt != len(recording)>>10 {
		t.Errorf("logged as %+v", got)
	}
}

func TestAnEchoThatTheEngineHasCountedIsNoOutput(t *testing.T) {
	t.Parallel()
	r, logged := meteredRouter(t, startMock(t, "a", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"choices":[{"text":"the prompt again"}],"usage":{"prompt_tokens":7,"completion_tokens":0}}`)
	}), "--pass-route", "/rank")
	for id, endpoint := range map[string]openai.Endpoint{"completion": openai.Completions, "passed": "/rank"} {
		r.Served(endpoint, hello, bearer("a", "x-request-id", id)...)
		if got := logged(id); got != (loggedUsage{id, 200, 7, 0, false, false}) {
			t.Errorf("logged as %+v", got)
		}
	}
}
