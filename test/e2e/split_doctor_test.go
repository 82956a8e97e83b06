package e2e

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestTheDoctorWaitsForAPartnerThatIsSlowToJoin(t *testing.T) {
	t.Parallel()
	prefill, decode := rig.Worker(t, sim.Config{Name: "p", Role: worker.Prefill}), rig.Worker(t, sim.Config{Name: "d", Role: worker.Decode})
	target, _ := url.Parse(decode.URL())
	slow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/version" {
			time.Sleep(2 * time.Second)
		}
		httputil.NewSingleHostReverseProxy(target).ServeHTTP(w, r)
	}))
	t.Cleanup(slow.Close)
	r := rig.Start(t, "--worker", prefill.Spec(), "--worker", strings.Replace(decode.Spec(), decode.URL(), slow.URL, 1))
	if _, byID := examineAll(r); byID["p"].Probes[0].Reuse != "ok" {
		t.Errorf("the prefill worker has %v", byID["p"])
	}
}
