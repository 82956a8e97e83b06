package e2e

import (
	"fmt"
	"io"
	"net/http"
	"testing"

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
