//go:build upgrade

package upgrade

import (
	"net/http"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/test/rig"
)

// checkShared begins things on one replica, and has the other go on with them.
func checkShared(t *testing.T, one, other *router) {
	awaitOK := func(what, url string) {
		t.Helper()
		rig.Eventually(t, "the other replica has "+what, func() bool { return other.Do(http.MethodGet, url, nil).Status == http.StatusOK })
	}
	response := one.Served(openai.Responses, rig.Body{"model": "demo", "input": "Hello", "max_output_tokens": 1})
	id, _ := openai.String(openai.Member(response.Body, "id"))
	awaitOK("the stored response", other.URL+"/v1/responses/"+id)
	awaitOK("the explanation", other.AdminURL+"/v1/router/requests/"+response.Header.Get("X-Request-Id"))

	var reserved pb.ReserveResponse
	one.Call(http.MethodPost, "/v1/router/reservations", rig.Body{"model": "demo", "prompt": "Hello"}, &reserved)
	other.Call(http.MethodPost, "/v1/router/reservations/"+reserved.ReservationId+"/renew", nil, nil)
	other.Call(http.MethodDelete, "/v1/router/reservations/"+reserved.ReservationId, nil, nil)

	for _, order := range []string{"drain", "undrain"} {
		one.Call(http.MethodPost, "/v1/router/workers/a/"+order, nil, nil)
		rig.Eventually(t, "the other replica has the "+order, func() bool { return other.workers()[0].Draining == (order == "drain") })
	}
}
