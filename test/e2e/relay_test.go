package e2e

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestTheClientsBytesReachTheWorker(t *testing.T) {
	t.Parallel()
	worker := startMock(t, "a", answerOK)
	router := serveMocks(t, []*mock{worker}, "--model", "public")
	const body = `{ "invented" : {"z":1.0,"a":[1e3]}, "model":"%s","seed":9007199254740993,
		"messages":[{"content":"h\u00e9 <&>","role":"user","also_invented":null}],
		"tools":[{"type":"function","function":{"name":"f","parameters":{"properties":{"zeta":{},"alpha":{}}}}}]}`

	router.Served(openai.Chat, fmt.Sprintf(body, "m"), "X-Custom", "kept", "Connection", "X-Hop", "X-Hop", "1", "X-Forwarded-For", "10.0.0.1")
	header := worker.lastHeader()
	if header.Get("X-Custom") != "kept" || header.Get("X-Hop") != "" || header.Get("X-Forwarded-For") != "" || header.Get("X-Request-Id") == "" {
		t.Errorf("the worker got the headers %v", header)
	}
	renamed := router.Served(openai.Chat, fmt.Sprintf(body, "public"))
	if want := fmt.Sprintf(body, "m"); !slices.Equal(worker.received(), []string{want, want}) {
		t.Errorf("the worker got %s", worker.received())
	}
	if string(renamed.Body) != `{"model":"public","choices":[]}` {
		t.Errorf("the client got %s", renamed.Body)
	}
}

func TestWhateverTheWorkerAcceptsIsServed(t *testing.T) {
	t.Parallel()
	worker := startMock(t, "a", answerOK)
	router := serveMocks(t, []*mock{worker})
	var sent []string
	serve := func(endpoint openai.Endpoint, member string) {
		sent = append(sent, `{"model":"m",`+member+`}`)
		router.Served(endpoint, sent[len(sent)-1])
	}
	for _, prompt := range []string{`"text"`, `""`, `["a","b"]`, `[1,2]`, `[[1],[2,3]]`, `[]`, `[[]]`, `[-1]`, `[1,"a"]`, `null`, `{"odd":1}`} {
		serve(openai.Completions, `"prompt":`+prompt)
	}
	for _, content := range []string{`"text"`, `null`, `[{"type":"text","text":"a"}]`, `[{"type":"image_url","image_url":{"url":"data:,"}}]`, `[{"type":"new"}]`, `7`} {
		serve(openai.Chat, `"messages":[{"role":"user","content":`+content+`}]`)
	}
	serve(openai.Chat, `"messages":[]`)
	if !slices.Equal(worker.received(), sent) {
		t.Errorf("the worker got %q", worker.received())
	}
}

func TestAHangUpReachesTheWorker(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	router := rig.Serve(t, workers)
	for _, stream := range []bool{false, true} {
		for _, afterTokens := range []int{0, 2} {
			release := workers[0].Hold(afterTokens)
			ctx, hangUp := context.WithCancel(t.Context())
			var client sync.WaitGroup
			client.Go(func() {
				_, _ = router.Try(ctx, http.MethodPost, router.URL+string(openai.Chat), rig.Chat("demo", "hi").With("stream", stream))
			})
			rig.Eventually(t, "the worker has the request", func() bool { return workers[0].Open() == 1 })
			hangUp()
			rig.Eventually(t, "the worker sees the close and the slot is free", func() bool { return workers[0].Open() == 0 && router.IsIdle() })
			client.Wait()
			release()
		}
	}
	if stats := workers[0].Stats(); stats.Received != 4 || stats.Aborted != 4 || !router.State("a").Healthy {
		t.Errorf("the worker counts %+v, and its health is %v", stats, router.State("a").Healthy)
	}
}

func TestEachEventIsFlushedOnArrival(t *testing.T) {
	t.Parallel()
	seen := make(chan struct{})
	worker := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		for _, event := range []string{chunk("1"), chunk("2")} {
			send(w, event)
			select {
			case <-seen:
			case <-r.Context().Done():
			}
		}
		send(w, done)
	})
	router := serveMocks(t, []*mock{worker})
	for _, endpoint := range []openai.Endpoint{openai.Chat, openai.Completions, openai.Responses, openai.Messages} {
		for _, encoding := range []string{"identity", "gzip"} {
			response, err := router.Open(t.Context(), http.MethodPost, router.URL+string(endpoint), hello.With("stream", true), "Accept-Encoding", encoding)
			if err != nil {
				t.Fatal(err)
			}
			for _, want := range []string{chunk("1"), chunk("2")} {
				got := make([]byte, len(want))
				if _, err := io.ReadFull(response.Body, got); err != nil || string(got) != want {
					t.Fatalf("%s with %s: read %q: %v", endpoint, encoding, got, err)
				}
				seen <- struct{}{}
			}
			if rest, _ := io.ReadAll(response.Body); string(rest) != done || worker.lastHeader().Get("Accept-Encoding") != "" {
				t.Errorf("%s with %s: the stream ends with %q", endpoint, encoding, rest)
			}
			response.Body.Close()
		}
	}
}

func TestCharactersSplitAcrossWritesArriveWhole(t *testing.T) {
	t.Parallel()
	stream := chunk("日本語") + chunk("😀🙈") + done
	router := serveMocks(t, []*mock{startMock(t, "a", func(w http.ResponseWriter, _ *http.Request) {
		for i := range len(stream) {
			send(w, stream[i:i+1])
		}
	})})
	if reply := router.Served(openai.Chat, hello.With("stream", true)); string(reply.Body) != stream {
		t.Errorf("the client got %q", reply.Body)
	}
}

func TestAStreamThatBreaksOffEndsInAnErrorThatTheSDKRaises(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(http.ResponseWriter, *http.Request){
		"killed within an event": func(w http.ResponseWriter, r *http.Request) { send(w, chunk("4")[:40]); die(w, r) },
		"closed within an event": func(w http.ResponseWriter, _ *http.Request) { send(w, chunk("4")[:40]) },
		"closed between events":  func(http.ResponseWriter, *http.Request) {},
	} {
		dying := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
			send(w, chunk("1")+chunk("2")+chunk("3"))
			end(w, r)
		})
		router := serveMocks(t, []*mock{dying})
		client := sdk.NewClient(option.WithBaseURL(router.URL+"/v1"), option.WithAPIKey("unused"), option.WithMaxRetries(0),
			option.WithHTTPClient(router.HTTP), option.WithUnsafeAllowHTTP())
		stream := client.Chat.Completions.NewStreaming(t.Context(), sdk.ChatCompletionNewParams{
			Model: "m", Messages: []sdk.ChatCompletionMessageParamUnion{sdk.UserMessage("hi")},
		})
		text := ""
		for stream.Next() {
			text += stream.Current().Choices[0].Delta.Content
		}
		if err := stream.Err(); text != "123" || err == nil || !strings.Contains(err.Error(), "worker a broke off") {
			t.Errorf("%s: the SDK read %q and ended with %v", name, text, err)
		}
	}
}

func TestNoRetryOnceOutputWasSent(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	router := rig.Serve(t, workers)
	body := rig.Chat("demo", rig.Prose(1, 200)).With("max_tokens", 50).With("stream", true).
		With("response_format", rig.Body{"type": "json_schema", "json_schema": rig.Body{"name": "x", "schema": rig.Body{"type": "object"}}})
	router.Served(openai.Chat, body, "X-Kvrouter-Worker", "a")
	setFaults(t, workers[0], sim.Faults{CutAfterTokens: 10})
	reply := router.Served(openai.Chat, body)
	events := strings.Split(strings.TrimSpace(string(reply.Body)), "\n\n")
	if last := events[len(events)-1]; reply.Worker() != "a" || len(events) < 3 || !strings.HasPrefix(last, `data: {"error":{"message":"worker a broke off`) {
		t.Errorf("worker %s sent %d events, the last %q", reply.Worker(), len(events), last)
	}
	if received := workers[1].Stats().Received; received != 0 {
		t.Errorf("the healthy worker got %d requests", received)
	}
}

func setFaults(t *testing.T, worker *sim.Server, faults sim.Faults) {
	t.Helper()
	if err := worker.SetFaults(faults); err != nil {
		t.Fatal(err)
	}
}

func TestAFailureBeforeTheFirstByteIsRetriedOnceElsewhere(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]http.HandlerFunc{
		"no answer":     die,
		"only headers":  func(w http.ResponseWriter, r *http.Request) { send(w, ""); die(w, r) },
		"half an event": func(w http.ResponseWriter, r *http.Request) { send(w, chunk("x")[:20]); die(w, r) },
		"a 503": func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "engine dead", http.StatusServiceUnavailable)
		},
	} {
		var calls, failures atomic.Int32
		answer := func(w http.ResponseWriter, r *http.Request) {
			if calls.Add(1) <= failures.Load() {
				fail(w, r)
				return
			}
			send(w, chunk("ok")+done)
		}
		mocks := []*mock{startMock(t, "a", answer), startMock(t, "b", answer), startMock(t, "c", answer)}
		router := serveMocks(t, mocks)

		failures.Store(1)
		reply := router.Served(openai.Chat, hello.With("stream", true))
		called := slices.DeleteFunc(slices.Clone(mocks), func(m *mock) bool { return len(m.received()) == 0 })
		if string(reply.Body) != chunk("ok")+done || calls.Load() != 2 || len(called) != 2 {
			t.Errorf("%s: %d calls to %d workers gave %v", name, calls.Load(), len(called), reply)
		}
		failures.Store(100)
		if reply := router.Post(openai.Chat, hello.With("stream", true)); reply.Status < 502 || calls.Load() != 4 {
			t.Errorf("%s: with every worker failing, %d more calls gave %v", name, calls.Load()-2, reply)
		}
	}
}

func TestARefusalByTheWorkerPassesThroughAndCostsItNothing(t *testing.T) {
	t.Parallel()
	const refusal = `{"error":{"message":"temperature must be non-negative","type":"BadRequestError"}}`
	answer := func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "temperature") {
			w.Header().Set("X-Engine", "said so")
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, refusal)
			return
		}
		answerOK(w, r)
	}
	mocks := []*mock{startMock(t, "a", answer), startMock(t, "b", answer)}
	router := serveMocks(t, mocks)
	body := rig.Chat("m", rig.Prose(1, 100))
	for i := range 50 {
		reply := router.Post(openai.Chat, body.With("temperature", -1).With("stream", i%2 == 0))
		if reply.Status != http.StatusBadRequest || string(reply.Body) != refusal || reply.Header.Get("X-Engine") != "said so" {
			t.Fatalf("the client got %v", reply)
		}
	}
	if good := router.Served(openai.Chat, body); good.Predicted() != 0 {
		t.Errorf("refused requests left a prediction of %d tokens", good.Predicted())
	}
	if calls := len(mocks[0].received()) + len(mocks[1].received()); calls != 51 || !router.State("a").Healthy || !router.State("b").Healthy {
		t.Errorf("the workers got %d calls, and are %+v", calls, router.Core.Workers())
	}
}

func TestFlakyOrSlowProbesEmptyNeitherThePoolNorTheIndex(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{})
	router := rig.Serve(t, workers, "--probe-interval", "5ms")
	body := rig.Body{"model": "demo", "prompt": rig.Tokens(1, 200), "max_tokens": 1}
	router.Served(openai.Completions, body, "X-Kvrouter-Worker", "a")
	servedFromCache := func() {
		if reply := router.Served(openai.Completions, body); reply.Worker() != "a" || reply.Predicted() != 192 {
			t.Fatalf("it went to %s, with %d tokens predicted", reply.Worker(), reply.Predicted())
		}
	}
	for _, w := range workers {
		setFaults(t, w, sim.Faults{FailHealthEvery: 3})
	}
	for range 50 {
		servedFromCache()
		time.Sleep(5 * time.Millisecond) // paces the traffic among the probes
	}
	if changes := router.Logs.FilterMessageSnippet("healthy").All(); len(changes) > 0 {
		t.Fatalf("health flapped:\n%s", rig.Text(changes))
	}
	for _, w := range workers {
		setFaults(t, w, sim.Faults{HealthDelay: time.Hour})
	}
	rig.Eventually(t, "both are unhealthy", func() bool { return !router.State("a").Healthy && !router.State("b").Healthy })
	servedFromCache()
}

func TestAWorkerThatClosesIdleConnectionsCausesNoErrors(t *testing.T) {
	t.Parallel()
	const idle = 20 * time.Millisecond
	worker := startMock(t, "a", answerOK, func(server *http.Server) {
		server.IdleTimeout, server.ReadHeaderTimeout = idle, time.Minute
	})
	router := serveMocks(t, []*mock{worker})
	var clients sync.WaitGroup
	for range 2 {
		clients.Go(func() {
			for i := range 100 {
				time.Sleep(idle + time.Duration(i%20-15)*100*time.Microsecond) // aims at the moment of the close
				if reply, err := router.Try(t.Context(), http.MethodPost, router.URL+string(openai.Chat), hello); err != nil || reply.Status != http.StatusOK {
					t.Errorf("request %d: %v, %v", i, reply, err)
				}
			}
		})
	}
	clients.Wait()
}

// The race above is rare, so here every reused connection turns out to be stale.
func TestAStaleConnectionIsRetriedOnAFreshOne(t *testing.T) {
	t.Parallel()
	type usedKey struct{}
	worker := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		if r.Context().Value(usedKey{}).(*atomic.Bool).Swap(true) {
			die(w, r)
		}
		answerOK(w, r)
	}, func(server *http.Server) {
		server.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, usedKey{}, new(atomic.Bool))
		}
	})
	router := serveMocks(t, []*mock{worker})
	for range 20 {
		router.Served(openai.Chat, hello)
	}
	if calls := len(worker.received()); calls <= 20 || !router.State("a").Healthy {
		t.Errorf("%d calls, and the worker's health is %v", calls, router.State("a").Healthy)
	}
}

func TestDeadlinesCutOnlyAStalledWorker(t *testing.T) {
	t.Parallel()
	const limit = 1500 * time.Millisecond
	router := serveMocks(t, []*mock{startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("X-Behaviour") {
		case "steady":
			for range 40 { // outlasts every limit
				send(w, chunk("."))
				time.Sleep(limit / 30)
			}
			send(w, done)
			return
		case "stalls":
			send(w, chunk("."))
		}
		<-r.Context().Done()
	})}, "--first-byte-timeout", limit.String(), "--stream-idle-timeout", limit.String(), "--response-timeout", limit.String(), "--slow-client-timeout", limit.String())
	var clients sync.WaitGroup
	for _, c := range []struct {
		behaviour string
		stream    bool
		status    int
		ending    string
	}{
		{"steady", true, 200, done},
		{"stalls", true, 200, `"code":"worker_timeout"}}` + "\n\n"},
		{"silent", true, 504, `"code":"worker_timeout"}}`},
		{"silent", false, 504, `"code":"worker_timeout"}}`},
	} {
		clients.Go(func() {
			underDeadline(t, limit, func() error {
				reply, err := router.Try(t.Context(), http.MethodPost, router.URL+string(openai.Chat), hello.With("stream", c.stream), "X-Behaviour", c.behaviour)
				if err != nil || reply.Status != c.status || !strings.HasSuffix(string(reply.Body), c.ending) {
					return errors.Join(fmt.Errorf("%+v: %v", c, reply), err)
				}
				return nil
			})
		})
	}
	clients.Wait()
}

func TestAClientThatStopsSendingOrReadingIsCutOff(t *testing.T) {
	t.Parallel()
	const limit = 500 * time.Millisecond
	cutOff := make(chan struct{})
	worker := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		defer close(cutOff)
		for event := chunk(strings.Repeat("x", 64<<10)); r.Context().Err() == nil; {
			send(w, event)
		}
	})
	router := serveMocks(t, []*mock{worker}, "--slow-client-timeout", limit.String())
	wantForHalfABody(t, router, limit, "408")
	body := `{"model":"m","stream":true,"messages":[]}`
	underDeadline(t, limit, func() error {
		if status, err := bufio.NewReader(sendRaw(t, router, len(body), body)).ReadString('\n'); len(worker.received()) == 0 {
			return errors.Join(fmt.Errorf("a whole body is answered %q", status), err)
		}
		return nil
	})
	select {
	case <-cutOff:
	case <-time.After(rig.Patience):
		t.Fatal("a client that has stopped reading holds its worker for ever")
	}
}
