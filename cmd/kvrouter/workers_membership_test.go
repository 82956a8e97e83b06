package main

import (
	"testing"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestWorkersAreAddedAndRemovedByCommand(t *testing.T) {
	w, admin := rig.Worker(t, sim.Config{Name: "rack 1/a"}), "--admin="+rig.Serve(t, nil).Ports.Admin
	expectPrinted(t, "rack 1/a .*"+w.URL()+".*no error", "workers", "add", w.Spec(), admin)
	expectPrinted(t, "Removed rack 1/a.*no error", "workers", "remove", "rack 1/a", admin)
	expectPrinted(t, "error: there is no worker", "workers", "remove", "rack 1/a", admin)
}
