package engine

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
)

// An engine that restarts leaves connections that look open until they are used.
func TestACallOutlivesADeadIdleConnection(t *testing.T) {
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		if calls.Add(1) == 2 {
			panic(http.ErrAbortHandler)
		}
	}))
	defer server.Close()
	client := &Client{URL: server.URL, HTTP: server.Client()}
	for range 2 {
		if err := client.Post(t.Context(), "/v1/load_lora_adapter", []byte("{}"), nil); err != nil {
			t.Fatal(err)
		}
	}
}
