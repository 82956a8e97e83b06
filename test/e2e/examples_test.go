package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"

	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

// The Python example is run by "make test-python".
func TestGoSchedulerExampleFindsEachDocumentInACache(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 2, sim.Config{APIKey: "worker-key"})
	r := rig.Serve(t, workers, "--admin-tokens", keyFile(t, tokenPerRole), "--worker-key-file", keyFile(t, "worker-key"))

	command := exec.CommandContext(t.Context(), "go", slices.Concat([]string{"run"}, raceFlag(), []string{"../../examples/scheduler-go", "-grpc", r.Ports.GRPC})...)
	command.Env = append(os.Environ(), "KVROUTER_TOKEN=schedule", "WORKER_KEY=worker-key")
	output, err := command.CombinedOutput()
	laterTurns := regexp.MustCompile(`turn [23]: worker \w+ had (\d+) of (\d+)`).FindAllStringSubmatch(string(output), -1)
	if err != nil || len(laterTurns) != 6 {
		t.Fatalf("%v\n%s", err, output)
	}
	promised := 0
	for _, turn := range laterTurns {
		had, total := orPanic(strconv.Atoi(turn[1])), orPanic(strconv.Atoi(turn[2]))
		if promised += had; had <= total/2 {
			t.Errorf("a miss in: %s", turn[0])
		}
	}
	if delivered := int(workers[0].Stats().CachedTokens + workers[1].Stats().CachedTokens); delivered < promised {
		t.Errorf("the router promised %d cached tokens, and the engines had %d", promised, delivered)
	}
	if !r.IsIdle() {
		t.Error("the example left a reservation open")
	}
}

// raceFlag builds the example as this test was built, so that their dependencies are compiled once.
func raceFlag() []string {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return []string{"-race"}
	}
	return nil
}
