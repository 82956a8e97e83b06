package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestAPlainQueryIsAnsweredAsTheGatewayWould(t *testing.T) {
	t.Parallel()
	router := rig.Serve(t, rig.Workers(t, 1, sim.Config{}))
	url := router.AdminURL + "/v1/router/query"
	for body, want := range map[string]int{
		`{"model":"demo","token_ids":[1,2,3]}`:        200,
		`{"token_ids":[1],"cache_salt":"é \"salt\""}`: 200,
		`{"model":"other","token_ids":[1]}`:           404,
		`{"token_ids":[1],"prompt":"x"}`:              400,
	} {
		// Only the gateway knows this header.
		plain, gateway := router.Do(http.MethodPost, url, body), router.Do(http.MethodPost, url, body, "Grpc-Timeout", "10M")
		if plain.Status != want || gateway.Status != want || !bytes.Equal(plain.Body, gateway.Body) ||
			plain.Header.Get("Content-Type") != gateway.Header.Get("Content-Type") {
			t.Errorf("%s is answered %v, and by the gateway %v; want %d from both", body, plain, gateway, want)
		}
	}
}

func TestAnOversizeRESTBodyOfUnknownLengthIsTooLarge(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)}, "--max-body-bytes", "64KiB")
	for size, want := range map[int]int{40 << 10: 200, 65 << 10: 413} {
		body := io.MultiReader(strings.NewReader(`{"prompt":"` + strings.Repeat("x", size) + `"}`))
		response, err := router.HTTP.Post(router.AdminURL+"/v1/router/query", "application/json", body)
		if err != nil || response.StatusCode != want {
			t.Fatalf("a chunked body of %d bytes is answered %v: %v", size, response, err)
		}
		response.Body.Close()
	}
}

// Some HTTP libraries put the character set in this header.
func TestRESTIgnoresContentEncoding(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)})
	for _, reply := range []rig.Reply{
		router.Do(http.MethodPost, router.AdminURL+"/v1/router/query", `{"prompt":"hi"}`, "Content-Encoding", "UTF-8"),
		router.Do(http.MethodGet, router.AdminURL+"/v1/router/workers", nil, "Content-Encoding", "UTF-8"),
	} {
		if reply.Status != http.StatusOK {
			t.Errorf("got %v", reply)
		}
	}
}

func TestRESTBodiesShareABudgetApartFromTheClients(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)}, "--max-body-bytes", "64KiB", "--max-bytes-in-flight", "64KiB")
	query := func() rig.Reply {
		return router.Do(http.MethodPost, router.AdminURL+"/v1/router/query", `{"prompt":"`+strings.Repeat("x", 32<<10)+`"}`)
	}
	unfinished := orPanic(net.Dial("tcp", router.Ports.Admin))
	defer unfinished.Close()
	fmt.Fprintf(unfinished, "POST /v1/router/query HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\nExpect: 100-continue\r\n\r\n", 48<<10)
	orPanic(unfinished.Read(make([]byte, 64))) // the router asks for the body once it has made room for it
	if reply := query(); reply.Status != http.StatusTooManyRequests || !strings.Contains(string(reply.Body), "65536 bytes") {
		t.Errorf("a query beyond the budget is answered %v", reply)
	}
	router.Served(openai.Completions, paddedBody(32<<10))
	unfinished.Close()
	rig.Eventually(t, "the budget is free", func() bool { return query().Status == http.StatusOK })
}

func TestTheAdminPortCutsOffAClientThatStopsReading(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, nil, "--slow-client-timeout", "1s")
	deaf := orPanic(net.Dial("tcp", router.Ports.Admin))
	defer deaf.Close()
	err := deaf.SetDeadline(time.Now().Add(rig.Patience))
	for requests := strings.Repeat("GET /openapi.json HTTP/1.1\r\nHost: x\r\n\r\n", 1000); err == nil; {
		_, err = io.WriteString(deaf, requests)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the connection is still open")
	}
}
