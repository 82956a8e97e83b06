package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	"github.com/kvrouter/kvrouter/test/rig"
)

// mock is a plain OpenAI server of the model "m" whose answers a test writes, byte by byte if it likes.
type mock struct {
	*httptest.Server
	name string

	mu       sync.Mutex
	bodies   []string
	lastSeen http.Header
}

func startMock(t *testing.T, name string, answer http.HandlerFunc, configure ...func(*http.Server)) *mock {
	m := &mock{name: name}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"data":[{"id":"m"}]}`) })
	mux.HandleFunc("GET /health", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("POST /", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		m.mu.Lock()
		m.bodies, m.lastSeen = append(m.bodies, string(body)), r.Header
		m.mu.Unlock()
		answer(w, r)
	})
	m.Server = httptest.NewUnstartedServer(mux)
	for _, change := range configure {
		change(m.Config)
	}
	m.Start()
	t.Cleanup(func() {
		m.CloseClientConnections()
		m.Close()
	})
	return m
}

func (m *mock) received() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.bodies)
}

func (m *mock) lastHeader() http.Header {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.lastSeen
}

func serveMocks(t *testing.T, mocks []*mock, flags ...string) *rig.Router {
	flags = append(flags, "--tokenizer", "builtin")
	for _, m := range mocks {
		flags = append(flags, "--worker", m.URL+",engine=generic,name="+m.name)
	}
	router := rig.Start(t, flags...)
	router.AwaitReady()
	router.AwaitWorkers(len(mocks))
	return router
}

func answerOK(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprint(w, `{"model":"m","choices":[]}`)
}

// send writes part of an event stream, and flushes it.
func send(w http.ResponseWriter, text string) {
	w.Header().Set("Content-Type", "text/event-stream")
	fmt.Fprint(w, text)
	_ = http.NewResponseController(w).Flush()
}

func chunk(text string) string {
	return `data: {"id":"1","object":"chat.completion.chunk","model":"m","choices":[{"index":0,"delta":{"content":"` + text + `"}}]}` + "\n\n"
}

const done = "data: [DONE]\n\n"

// die drops the connection, as a killed process does.
func die(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

var hello = rig.Chat("m", "hello")
