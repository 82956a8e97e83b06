package e2e

import (
	"net/http"
	"slices"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/worker"
	"github.com/kvrouter/kvrouter/test/rig"
)

// holderOf waits until a worker is known to have an adapter, and returns its id.
func holderOf(t *testing.T, r *rig.Router, engineName string) (id string) {
	t.Helper()
	rig.Eventually(t, "a worker has "+engineName, func() bool {
		for _, w := range r.Core.Workers() {
			if slices.Contains(w.ReadyAdapters(), engineName) {
				id = w.ID
			}
		}
		return id != ""
	})
	return id
}

func TestWhileNATSIsDownRequestsGoWhereTheirAdapterIsLoaded(t *testing.T) {
	t.Parallel()
	s := newSite(t, 4, sim.Config{})
	r := s.replica("--queue-length", "0")
	order := func(id, verb string) { r.Call(http.MethodPost, "/v1/router/workers/"+id+"/"+verb, nil, nil) }
	current := holderOf(t, r, addAdapter(r, "tuned", adapterFolder(t, "one")).EngineName)
	order(current, "drain")
	canary := holderOf(t, r, startCanary(r, "tuned", adapterFolder(t, "two"), 50).EngineName)
	order(current, "undrain")
	setAlias(r, "chat", map[string]float64{"tuned": 1, "demo": 1})
	s.nats.Stop()
	for i := range s.workers {
		r.AwaitMode(rig.Name(i), worker.Predicted)
	}

	t.Log("however busy the one worker with a version is")
	var held []string
	for i := range 8 {
		var booked pb.ReserveResponse
		body := byTokens(rig.Tokens(i, 20_000)).With("worker_ids", []string{current, canary}).With("ttl_seconds", 600)
		r.Call(http.MethodPost, "/v1/router/reservations", body, &booked)
		held = append(held, "/v1/router/reservations/"+booked.ReservationId)
	}
	for i := range 10 {
		r.Served(openai.Chat, rig.Chat("tuned", rig.Prose(i, 5)))
	}
	for _, path := range held {
		r.Call(http.MethodDelete, path, nil, nil)
	}

	t.Log("a side that no worker has, and none can load, leaves its share to the others")
	order(canary, "drain")
	firstTurns(t, r, "tuned")
	order(current, "drain")
	firstTurns(t, r, "chat")
}
