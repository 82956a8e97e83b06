package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/access/accesstest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestATenantCannotClaimAnothersResponseByChoosingItsID(t *testing.T) {
	t.Parallel()
	// As in vLLM, request_id becomes the response's id.
	engine := startMock(t, "a", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		id := openai.Member(body, "request_id")
		if id == nil {
			id = []byte(`"resp_1"`)
		}
		fmt.Fprintf(w, `{"id":%s}`, id)
	})
	router := serveMocks(t, []*mock{engine}, "--tenant-header", "x-tenant")
	body := rig.Body{"model": "m", "input": "hello"}
	router.Served(openai.Responses, body, "x-tenant", "owner")
	if reply := router.Post(openai.Responses, body.With("request_id", "resp_1"), "x-tenant", "other"); reply.Status != http.StatusBadRequest {
		t.Errorf("choosing a response's id is answered %v", reply)
	}
	for tenant, want := range map[string]int{"owner": http.StatusOK, "other": http.StatusNotFound} {
		if reply := router.Post(openai.Responses, body.With("previous_response_id", "resp_1"), "x-tenant", tenant); reply.Status != want {
			t.Errorf("%s continues the response: %v", tenant, reply)
		}
	}
}

func TestAWorkersPauseIsNotBlamedOnAnHTTP2Client(t *testing.T) {
	t.Parallel()
	const patience = time.Second
	cert, key := accesstest.Certificate(t)
	certFile := keyFile(t, cert)
	router := serveMocks(t, []*mock{startMock(t, "a", func(w http.ResponseWriter, _ *http.Request) {
		send(w, chunk("one"))
		time.Sleep(2 * patience)
		send(w, chunk("two")+done)
	})}, "--tls-cert", certFile, "--tls-key", keyFile(t, key), "--slow-client-timeout", patience.String())
	client := router.Client
	client.HTTP = &http.Client{Transport: &http.Transport{TLSClientConfig: orPanic(access.ClientTLS(certFile)), ForceAttemptHTTP2: true}}
	defer client.HTTP.CloseIdleConnections()
	underDeadline(t, patience, func() error {
		response, err := client.Open(t.Context(), http.MethodPost, "https://"+router.Ports.HTTP+string(openai.Chat), hello.With("stream", true))
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if got, err := io.ReadAll(response.Body); err != nil || response.ProtoMajor != 2 || !strings.HasSuffix(string(got), done) {
			return errors.Join(fmt.Errorf("%s gave %q", response.Proto, got), err)
		}
		return nil
	})
}

// sendRaw starts a chat request whose body may be shorter than it says.
func sendRaw(t *testing.T, router *rig.Router, length int, body string) net.Conn {
	conn := orPanic(net.Dial("tcp", router.Ports.HTTP))
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(rig.Patience))
	fmt.Fprintf(conn, "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", length, body)
	return conn
}

func wantForHalfABody(t *testing.T, router *rig.Router, slowClient time.Duration, want string) {
	t.Helper()
	underDeadline(t, slowClient, func() error {
		if status, err := bufio.NewReader(sendRaw(t, router, 100, "{")).ReadString('\n'); !strings.Contains(status, want) {
			return errors.Join(fmt.Errorf("half a body is answered %q, want %s", status, want), err)
		}
		return nil
	})
}

func TestARefusalDoesNotWaitForEverForABodyThatNeverComes(t *testing.T) {
	t.Parallel()
	const limit = 200 * time.Millisecond
	wantForHalfABody(t, serveMocks(t, nil, "--tenant-header", "x-tenant", "--slow-client-timeout", limit.String()), limit, "401")
}

func TestAWrongMethodIsCalledThat(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)})
	for _, path := range []string{"/v1/models", "/health"} {
		requireRefusal(t, router.Do(http.MethodPost, router.URL+path, nil), http.StatusMethodNotAllowed, "takes GET")
	}
	if reply := router.Do(http.MethodGet, router.AdminURL+"/v1/router/query", nil); string(openai.Member(reply.Body, "code")) != "12" {
		t.Errorf("a query by GET is answered %v, which is not UNIMPLEMENTED", reply)
	}
}

func TestEveryRequestCanBeExplainedByTheIDInItsResponse(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)})
	for _, chosen := range []string{"..", ".", "a/b", "50%", "a%41", "x:y", "a?b"} {
		id := router.Served(openai.Chat, hello, "x-request-id", chosen).Header.Get("X-Request-Id")
		rig.Eventually(t, "the request "+chosen+" is explained", func() bool {
			reply := router.Do(http.MethodGet, router.AdminURL+"/v1/router/requests/"+url.PathEscape(id), nil)
			got, _ := openai.String(openai.Member(reply.Body, "request_id"))
			return got == id
		})
	}
}

func TestBothPortsTakeABodyThatStartsWithABOM(t *testing.T) {
	t.Parallel()
	router := serveMocks(t, []*mock{startMock(t, "a", answerOK)})
	const body = "\ufeff" + `{"prompt":"hello"}`
	router.Served(openai.Completions, body)
	router.Call(http.MethodPost, "/v1/router/query", body, nil)
}
