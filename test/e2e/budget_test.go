package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/kvrouter/kvrouter/internal/frontend"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// holdingMock answers with a body once it is released.
func holdingMock(t *testing.T, body string) (m *mock, release func()) {
	released := make(chan struct{})
	return startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, body[:len(body)-1])
		_ = http.NewResponseController(w).Flush()
		select {
		case <-released:
			fmt.Fprint(w, body[len(body)-1:])
		case <-r.Context().Done():
		}
	}), func() { close(released) }
}

func TestADecodedBatchCountsAgainstTheByteBudget(t *testing.T) {
	t.Parallel()
	engine, release := holdingMock(t, "{}")
	router := serveMocks(t, []*mock{engine}, "--max-body-bytes", "1MiB", "--max-bytes-in-flight", "1MiB", "--queue-length", "0")
	batch := func(prompts int) string {
		return `{"model":"m","prompt":[` + strings.Repeat("[1],", prompts-1) + "[1]]}"
	}
	requests := newCrowd(t)
	// The second takes more than the whole budget, yet neither it nor a plain request after it is refused.
	for i, body := range []string{batch(1), batch(20_000), batch(1)} {
		requests.send(i, router, openai.Completions, body)
		rig.Eventually(t, fmt.Sprint("request ", i, " is held"), func() bool { return len(engine.received()) == i+1 })
	}
	if held := router.Frontend.BytesInFlight(); held < 20_000*100 {
		t.Fatalf("a batch of 20,000 prompts holds %d bytes", held)
	}
	requireOverloaded(t, router.Post(openai.Completions, batch(5000)), "1048576 bytes")
	release()
	requests.running.Wait()
	rig.Eventually(t, "the budget is free", func() bool { return router.Frontend.BytesInFlight() == 0 })
}

// watchedRecorder calls onWrite while the router holds an answer.
type watchedRecorder struct {
	*httptest.ResponseRecorder
	onWrite func()
}

func (w watchedRecorder) Write(data []byte) (int, error) {
	w.onWrite()
	return w.ResponseRecorder.Write(data)
}

func TestAQuerysTokensAndAnswerCountAgainstTheByteBudget(t *testing.T) {
	t.Parallel()
	router, held := rig.Serve(t, rig.Workers(t, 1, sim.Config{})), int64(0)
	query := func(prompt string) (answer string) {
		body := `{"nvext":{"annotations":["query_instance_id"]},"prompt":` + prompt + `}`
		got := watchedRecorder{httptest.NewRecorder(), func() { held = router.Frontend.BytesInFlight() - int64(len(body)) }}
		router.Frontend.ServeHTTP(got, httptest.NewRequest(http.MethodPost, "/v1/completions", strings.NewReader(body)))
		if got.Code != http.StatusOK {
			t.Fatalf("got %d, %.200s", got.Code, got.Body)
		}
		return got.Body.String()
	}
	text := `"` + strings.Repeat("1 ", 2000) + `"`
	if answer := query(text); held < int64(len(answer)) {
		t.Errorf("an answer of %d bytes holds %d", len(answer), held)
	}
	// The answer has the ids of only one prompt.
	if query(`["a"` + strings.Repeat(","+text, 50) + `]`); held < 50*2000*4 {
		t.Errorf("the tokens of 50 prompts hold %d bytes", held)
	}
	rig.Eventually(t, "the budget is free", func() bool { return router.Frontend.BytesInFlight() == 0 })
}

func TestAHeldAnswerCountsAgainstTheByteBudget(t *testing.T) {
	t.Parallel()
	body := paddedBody(300 << 10)
	engine, release := holdingMock(t, body)
	router := serveMocks(t, []*mock{engine})
	requests := newCrowd(t)
	requests.send(0, router, openai.Chat, hello)
	rig.Eventually(t, "the answer is counted", func() bool { return router.Frontend.BytesInFlight() >= int64(len(body)) })
	release()
	if requests.running.Wait(); string(requests.replies[0].Body) != body {
		t.Errorf("got %v", requests.replies[0])
	}
	rig.Eventually(t, "the budget is free", func() bool { return router.Frontend.BytesInFlight() == 0 })
}

func TestHeldAnswersLeaveTheRoomOfRequestBodies(t *testing.T) {
	t.Parallel()
	engine, release := holdingMock(t, paddedBody(100<<10))
	router := serveMocks(t, []*mock{engine}, "--max-body-bytes", "150KiB", "--max-bytes-in-flight", "150KiB", "--queue-length", "0")
	requests := newCrowd(t)
	requests.send(0, router, openai.Chat, hello)
	rig.Eventually(t, "the answer is counted", func() bool { return router.Frontend.BytesInFlight() >= 100<<10 })
	requests.send(1, router, openai.Completions, paddedBody(100<<10))
	rig.Eventually(t, "a body that fits the limit is let in", func() bool { return len(engine.received()) == 2 })
	release()
	requests.running.Wait()
}

func TestAChunkedBodyAsLargeAsBothLimitsIsServed(t *testing.T) {
	t.Parallel()
	const limit = 100 << 10
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)}, "--max-body-bytes", "100KiB", "--max-bytes-in-flight", "100KiB")
	for _, url := range []string{router.AdminURL + "/v1/router/query", router.URL + string(openai.Completions)} {
		for _, size := range []int{70 << 10, limit, limit + 1} {
			want := http.StatusOK
			if size > limit {
				want = http.StatusRequestEntityTooLarge
			}
			body := `{"prompt":"` + strings.Repeat("x", size-len(`{"prompt":""}`)) + `"}`
			response, err := router.HTTP.Post(url, "application/json", io.MultiReader(strings.NewReader(body)))
			if err != nil {
				t.Fatal(err)
			}
			orPanic(io.Copy(io.Discard, response.Body))
			if response.Body.Close(); response.StatusCode != want {
				t.Errorf("%s answers %d to %d bytes, want %d", url, response.StatusCode, size, want)
			}
			rig.Eventually(t, "the budget is free", func() bool { return router.Frontend.BytesInFlight() == 0 })
		}
	}
}

func TestAnAnswerThatIsNotHeldStillGetsPublicNames(t *testing.T) {
	t.Parallel()
	r := rig.Serve(t, rig.Workers(t, 1, sim.Config{}), "--max-body-bytes", "16KiB", "--max-bytes-in-flight", "16KiB")
	engineName := addAdapter(r, "sql", adapterFolder(t, "w")).EngineName
	for status, form := range map[int]string{
		http.StatusOK:         `{"data":"PADDING", "model": "NAME"}`,
		http.StatusBadRequest: `PADDING has no NAME here`,
	} {
		said := strings.Replace(form, "PADDING", strings.Repeat("x", 300<<10), 1)
		config := r.Frontend.Config
		config.Workers = transportFunc(func(*http.Request) (*http.Response, error) {
			text := strings.Replace(said, "NAME", engineName, 1)
			start, end := text[:len(text)-100], text[len(text)-100:]
			body := io.MultiReader(strings.NewReader(start), iotest.OneByteReader(strings.NewReader(end)))
			return &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(body)}, nil
		})
		got := httptest.NewRecorder()
		frontend.New(config).ServeHTTP(got, httptest.NewRequest(http.MethodPost, "/v1/completions", strings.NewReader(`{"model":"sql","prompt":"hi"}`)))
		if text := got.Body.String(); got.Code != status || text != strings.Replace(said, "NAME", "sql", 1) {
			t.Errorf("an answer of status %d came with %d and ends in %q", status, got.Code, text[max(0, len(text)-60):])
		}
	}
}

func TestAnAnswerThatTheBudgetCannotHoldIsPassedOnAsItComes(t *testing.T) {
	t.Parallel()
	body := paddedBody(2 << 20)
	engine, release := holdingMock(t, body)
	router := serveMocks(t, []*mock{engine}, "--max-body-bytes", "64KiB", "--max-bytes-in-flight", "64KiB")
	response, err := router.Open(t.Context(), http.MethodPost, router.URL+string(openai.Chat), hello)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	release()
	if got, err := io.ReadAll(response.Body); err != nil || string(got) != body {
		t.Errorf("%d bytes of %d came: %v", len(got), len(body), err)
	}
}

func TestAnErrorThatTheBudgetCannotHoldIsNotCutShort(t *testing.T) {
	t.Parallel()
	body := paddedBody(2 << 20)
	router := serveMocks(t, []*mock{startMock(t, "a", func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusInternalServerError)
		fmt.Fprint(w, body)
	})}, "--max-body-bytes", "64KiB", "--max-bytes-in-flight", "64KiB")
	if reply := router.Post(openai.Chat, hello); reply.Status != http.StatusInternalServerError || string(reply.Body) != body {
		t.Errorf("%d bytes of %d came, with status %d", len(reply.Body), len(body), reply.Status)
	}
}
