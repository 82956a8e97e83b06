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
	requests.send(0, router, openai.Completions, batch(5000))
	rig.Eventually(t, "the first is held", func() bool { return len(engine.received()) == 1 })
	if held := router.Frontend.BytesInFlight(); held < 5000*100 {
		t.Fatalf("a batch of 5,000 prompts holds %d bytes", held)
	}
	requireOverloaded(t, router.Post(openai.Completions, batch(5000)), "1048576 bytes")
	release()
	requests.running.Wait()
	rig.Eventually(t, "the budget is free", func() bool { return router.Frontend.BytesInFlight() == 0 })
	router.Served(openai.Completions, batch(20_000)) // more than the budget, but alone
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
