// Package e2e tests whole routers, agents, NATS servers and simulated workers over loopback.
package e2e

import (
	"flag"
	"os"
	"testing"
)

func TestMain(m *testing.M) {
	// No test may reach the hub, whatever model a worker names.
	os.Setenv("HF_HUB_OFFLINE", "1")
	// These tests mostly wait, so more of them than there are cores can run at once. A -parallel flag still wins.
	_ = flag.Set("test.parallel", "8")
	os.Exit(m.Run())
}
