package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// streamed is what a client makes of a chat or completions stream.
type streamed struct {
	text, finish, failure    string
	ids, roles, prompt, sent int
	ended                    bool
}

func readStream(t *testing.T, body []byte) (s streamed) {
	t.Helper()
	ids := map[string]bool{}
	for line := range strings.Lines(string(body)) {
		data, isData := strings.CutPrefix(strings.TrimSpace(line), "data: ")
		if s.ended = s.ended || data == "[DONE]"; !isData || s.ended {
			continue
		}
		var event struct {
			ID      string
			Error   struct{ Message string }
			Choices []struct {
				Text   string
				Delta  struct{ Role, Content string }
				Finish string `json:"finish_reason"`
				IDs    []int  `json:"token_ids"`
			}
			Usage struct {
				Prompt int `json:"prompt_tokens"`
				Output int `json:"completion_tokens"`
			}
		}
		if err := json.Unmarshal([]byte(data), &event); err != nil {
			t.Fatalf("%s: %v", data, err)
		}
		ids[event.ID], s.failure, s.prompt, s.sent = true, s.failure+event.Error.Message, s.prompt+event.Usage.Prompt, s.sent+event.Usage.Output
		for _, c := range event.Choices {
			s.text, s.finish, s.roles = s.text+c.Text+c.Delta.Content, s.finish+c.Finish, s.roles+min(len(c.Delta.Role), 1)
			if c.IDs != nil {
				t.Errorf("the client got token ids that it did not ask for: %s", data)
			}
		}
	}
	s.ids = len(ids)
	return s
}

var resumable = map[openai.Endpoint]rig.Body{
	openai.Chat:        rig.Chat("demo", rig.Prose(1, 60)),
	openai.Completions: {"model": "demo", "prompt": rig.Prose(1, 60)},
}

func longStream(body rig.Body) rig.Body {
	return body.With("max_tokens", 30).With("stream", true).With("stream_options", rig.Body{"include_usage": true})
}

// interrupt reads a stream that starts on worker a. It calls then once a has sent ten tokens, with b free to take over.
func interrupt(t *testing.T, router *rig.Router, a *sim.Server, endpoint openai.Endpoint, body rig.Body, then func(), headers ...string) (got streamed, requestID string) {
	t.Helper()
	return interruptAndRelease(t, router, a, endpoint, body, func(func()) { then() }, headers...)
}

// interruptAndRelease is interrupt for a then that may let a go on.
func interruptAndRelease(
	t *testing.T, router *rig.Router, a *sim.Server, endpoint openai.Endpoint, body rig.Body, then func(release func()), headers ...string,
) (got streamed, requestID string) {
	t.Helper()
	router.Call(http.MethodPost, "/v1/router/workers/b/drain", nil, nil)
	release := a.Hold(10)
	defer release()
	response, err := router.Open(t.Context(), http.MethodPost, router.URL+string(endpoint), body, headers...)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	router.Call(http.MethodPost, "/v1/router/workers/b/undrain", nil, nil)
	var text bytes.Buffer
	for strings.Count(text.String(), "\n\n") < 10 {
		if _, err := io.CopyN(&text, response.Body, 1); err != nil {
			t.Fatalf("%s: %v", &text, err)
		}
	}
	then(release)
	if _, err := text.ReadFrom(response.Body); err != nil {
		t.Fatal(err)
	}
	return readStream(t, text.Bytes()), response.Header.Get("X-Request-Id")
}

func outcomes(router *rig.Router, requestID string) (text string) {
	explained := &pb.ExplainRequestResponse{}
	router.Call(http.MethodGet, "/v1/router/requests/"+requestID, nil, explained)
	for _, a := range explained.AttemptDetails {
		text += fmt.Sprintf("[%s %s %v]", a.WorkerId, a.Outcome, a.Resumed)
	}
	return text
}

func TestAStreamGoesOnWhenItsWorkerDies(t *testing.T) {
	t.Parallel()
	for _, engine := range []string{sim.VLLM, sim.SGLang, sim.TRTLLM, sim.Generic} {
		for endpoint, body := range resumable {
			t.Run(engine+string(endpoint), func(t *testing.T) {
				t.Parallel()
				workers := rig.Workers(t, 2, sim.Config{Engine: engine})
				router := rig.Serve(t, workers, "--tokenizer", "builtin")
				want := readStream(t, router.Served(endpoint, longStream(body)).Body)
				got, id := interrupt(t, router, workers[0], endpoint, longStream(body), workers[0].Kill)
				if engine == sim.Generic && endpoint == openai.Chat { // it might start its answer again
					if got.ended || !strings.Contains(got.failure, "broke off") || !strings.HasPrefix(want.text, got.text) {
						t.Errorf("the client got %+v", got)
					}
					return
				}
				if got != want || want.sent != 30 || !want.ended {
					t.Errorf("the client got\n%+v, and an unbroken stream gives\n%+v", got, want)
				}
				if tries := outcomes(router, id); !strings.HasPrefix(tries, "[a broken false]") || !strings.HasSuffix(tries, "[b served true]") {
					t.Errorf("the attempts are %s", tries)
				}
				if counted := `kvrouter_stream_resumes_total{model="demo",outcome="served"} 1`; !strings.Contains(router.Metrics(), counted) {
					t.Errorf("the metrics lack %s", counted)
				}
			})
		}
	}
}

func TestWithoutResumingAStreamEndsInAnErrorAndNoIDsAreAskedFor(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	router := rig.Serve(t, workers, "--no-resume-streams")
	got, _ := interrupt(t, router, workers[0], openai.Chat, longStream(resumable[openai.Chat]), workers[0].Kill)
	if got.ended || got.failure == "" || workers[1].Stats().Received > 0 || strings.Contains(fmt.Sprintf("%s", workers[0].Requests()), "return_token_ids") {
		t.Errorf("the client got %+v", got)
	}
}

func TestADrainMovesStreams(t *testing.T) {
	t.Parallel()
	for endpoint, body := range resumable {
		workers := rig.Workers(t, 2, sim.Config{})
		router := rig.Serve(t, workers)
		want := readStream(t, router.Served(endpoint, longStream(body)).Body)
		got, id := interrupt(t, router, workers[0], endpoint, longStream(body), func() {
			router.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
			rig.Eventually(t, "the stream has left a", func() bool { return workers[0].Open() == 0 })
		})
		if tries := outcomes(router, id); got != want || tries != "[a moved false][b served true]" {
			t.Errorf("%s: after %s the client has\n%+v, and an unbroken stream gives\n%+v", endpoint, tries, got, want)
		}
	}
}

func TestAMovedStreamReturnsToItsWorkerIfNoOtherTakesIt(t *testing.T) {
	t.Parallel()
	for _, others := range []int{1, 3} { // too few workers, and too many failures
		workers := rig.Workers(t, 1+others, sim.Config{})
		router := rig.Serve(t, workers)
		body := longStream(resumable[openai.Chat])
		want := readStream(t, router.Served(openai.Chat, body, "X-Kvrouter-Worker", "a").Body)
		orderOthers := func(order string) {
			for i := range others {
				router.Call(http.MethodPost, "/v1/router/workers/"+rig.Name(1+i)+order, nil, nil)
			}
		}
		orderOthers("/drain")
		for _, w := range workers[1:] {
			setFaults(t, w, sim.Faults{Status: http.StatusTooManyRequests})
		}
		got, id := interruptAndRelease(t, router, workers[0], openai.Chat, body, func(release func()) {
			orderOthers("/undrain")
			router.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
			rig.Eventually(t, "the stream has left a", func() bool { return workers[0].Open() == 0 || workers[0].Stats().Received == 3 })
			release()
		})
		if tries := outcomes(router, id); got != want || !strings.HasSuffix(tries, "overloaded true][a served true]") {
			t.Errorf("after %s the client has\n%+v, and an unbroken stream gives\n%+v", tries, got, want)
		}
	}
}

func TestADrainLeavesAStreamThatCouldNotGoOnElsewhere(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	router := rig.Serve(t, workers)
	router.Call(http.MethodPost, "/v1/router/workers/b/drain", nil, nil)
	release := workers[0].Hold(5)
	var streams []io.Reader
	for _, choices := range []int{2, 1} {
		response, err := router.Open(t.Context(), http.MethodPost, router.URL+string(openai.Chat), longStream(resumable[openai.Chat]).With("n", choices))
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		streams = append(streams, response.Body)
	}
	router.Call(http.MethodPost, "/v1/router/workers/b/undrain", nil, nil)
	router.Call(http.MethodPost, "/v1/router/workers/a/drain?move=true", nil, nil)
	rig.Eventually(t, "the plain stream has moved", func() bool { return workers[1].Stats().Received == 1 })
	release()
	for _, stream := range streams {
		body, _ := io.ReadAll(stream)
		if got := readStream(t, body); !got.ended || got.failure != "" {
			t.Errorf("the client got %+v", got)
		}
	}
}

func TestAStreamThatBreaksAfterItsLastTokenIsEndedByTheRouter(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, workers)
	body := longStream(resumable[openai.Chat])
	want := readStream(t, router.Served(openai.Chat, body).Body)
	setFaults(t, workers[0], sim.Faults{CutAfterTokens: 30})
	if got := readStream(t, router.Served(openai.Chat, body).Body); got != want || workers[0].Stats().Received != 2 {
		t.Errorf("the client got\n%+v, and an unbroken stream gives\n%+v", got, want)
	}
}

func TestAnAnswerThatItsEngineAbortsIsFinishedByAnother(t *testing.T) {
	t.Parallel()
	choice := func(text, finish string) string {
		return fmt.Sprintf(`{"id":"1","choices":[{"index":0,"text":%q,"finish_reason":%q}]}`, text, finish)
	}
	var calls atomic.Int32
	answer := func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		finish := []string{"stop", "abort"}[calls.Add(1)%2]
		if bytes.Contains(body, []byte(`"stream":true`)) {
			send(w, "data: "+choice("a", "")+"\n\ndata: "+choice("", finish)+"\n\n"+done)
		} else {
			fmt.Fprint(w, choice("a", finish))
		}
	}
	router := serveMocks(t, []*mock{startMock(t, "a", answer), startMock(t, "b", answer)})
	body := rig.Body{"model": "m", "prompt": "hi"}
	if reply := router.Served(openai.Completions, body); string(reply.Body) != choice("a", "stop") {
		t.Errorf("the client got %v", reply)
	}
	if got := readStream(t, router.Served(openai.Completions, body.With("stream", true)).Body); got.text != "aa" || got.finish != "stop" {
		t.Errorf("the client got %+v", got)
	}
	if got := readStream(t, router.Served(openai.Completions, body.With("stream", true).With("rid", "own")).Body); got.finish != "abort" {
		t.Errorf("a client that may have aborted its own request got %+v", got)
	}
}

func TestAStreamLeavesAWorkerThatHangsAfterItsGoodbye(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	router := rig.Serve(t, workers, "--probe-interval", "20ms")
	body := longStream(resumable[openai.Chat])
	want := readStream(t, router.Served(openai.Chat, body).Body)
	got, _ := interrupt(t, router, workers[0], openai.Chat, body, func() {
		router.Agents.Remove("a")
		setFaults(t, workers[0], sim.Faults{FailHealthEvery: 1})
	})
	if got != want {
		t.Errorf("the client got\n%+v, and an unbroken stream gives\n%+v", got, want)
	}
}
