package main

import (
	"fmt"
	"net/http"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestWorkersListsTheWorstAndTheBusiestFirstAndCanSortAndFilter(t *testing.T) {
	workers := append(rig.Workers(t, 3, sim.Config{}), rig.Worker(t, sim.Config{Name: "mute", Faults: sim.Faults{EventsOff: true}}))
	dead := fmt.Sprintf("http://127.0.0.1:%d,name=off", rig.ReservePort(t, "127.0.0.1"))
	r := rig.Start(t, append(rig.Flags(workers...), "--worker", dead)...)
	r.AwaitWorkers(4)
	rig.Eventually(t, "only two have problems", func() bool {
		return len(r.Core.KnownWorkers()) == 5 && len(r.State("mute").Problems) > 0
	})
	var reserved pb.ReserveResponse
	r.Call(http.MethodPost, "/v1/router/reservations", rig.Body{"token_ids": rig.Tokens(1, 9), "worker_ids": []string{"c"}}, &reserved)
	defer r.Call(http.MethodDelete, "/v1/router/reservations/"+reserved.ReservationId, nil, nil)
	expect := func(pattern string, args ...string) {
		t.Helper()
		expectPrinted(t, pattern, append([]string{"workers", "--admin", r.AdminURL}, args...)...)
	}
	expect(`\noff +- +- +unhealthy .*\nmute .*\nc .*\na .*\nb .*off: unreachable: .*connection refused`)
	expect(`EJECTIONS\noff +- +- +unreachable `, "--wide")
	expect(`EJECTIONS\nc .*\na `, "--sort", "requests")
	expect(`URL\nmute [^\n]*\n\nmute: events_silent`, "--filter", "Healthy problem")
	expect(`None of the 5 workers matches "z9"`, "list", "--filter", "z9")
	expect(`"id": "a".*"id": "b".*"id": "c".*"id": "mute".*"id": "off"`, "--json")
}

func TestWorkersAreAddedAndRemovedByCommand(t *testing.T) {
	w, admin := rig.Worker(t, sim.Config{Name: "rack 1/a"}), "--admin="+rig.Serve(t, nil).Ports.Admin
	expectPrinted(t, "rack 1/a .*"+w.URL()+".*no error", "workers", "add", w.Spec(), admin)
	expectPrinted(t, "Removed rack 1/a.*no error", "workers", "remove", "rack 1/a", admin)
	expectPrinted(t, "error: there is no worker", "workers", "remove", "rack 1/a", admin)
}
