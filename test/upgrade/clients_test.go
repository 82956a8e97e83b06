//go:build upgrade

package upgrade

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/internal/sim/ports"
	"github.com/kvrouter/kvrouter/test/rig"
)

// Those tests also run the release's Python example, and the one in its README.
func TestTheReleasesPythonClientPassesItsOwnTests(t *testing.T) {
	t.Parallel()
	client := filepath.Join(releaseDir, "api", "python")
	pytest := exec.CommandContext(t.Context(), "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/test_client.py")
	pytest.Dir, pytest.Env = client, append(os.Environ(), "PYTHONPATH="+filepath.Join(client, "src"), "KVROUTER_BINARY="+string(current))
	t.Log(output(t, pytest))
}

// It speaks gRPC, with the release's generated code.
func TestTheReleasesGoSchedulerFindsItsCaches(t *testing.T) {
	t.Parallel()
	address := fmt.Sprint("127.0.0.1:", rig.ReservePort(t, "127.0.0.1"))
	c, workers := newCredentials(t), rig.Workers(t, 2, sim.Config{APIKey: workerKey})
	startRouter(t, current, c, append(rig.Flags(workers...), "--grpc", address)...).awaitExact(len(workers))

	scheduler := exec.CommandContext(t.Context(), filepath.Join(releaseDir, "bin", "scheduler-go"), "-grpc", address)
	scheduler.Env = []string{"KVROUTER_TOKEN=" + c.adminToken, "WORKER_KEY=" + workerKey}
	printed := output(t, scheduler)
	if hits := regexp.MustCompile(`turn [23]: worker \w+ had [1-9]`).FindAllString(printed, -1); len(hits) != 6 {
		t.Error("some later turns missed the cache:\n", printed)
	}
}

func TestTheReleasesResolverIsUnderstood(t *testing.T) {
	t.Parallel()
	address := fmt.Sprint("127.0.0.1:", rig.ReservePort(t, "127.0.0.1"))
	table := writeFile(t, fmt.Sprintf(`{%q: {"uri": %q}}`, adapterName, loratest.Write(t, t.TempDir(), loratest.Files("demo", "w"))))
	rig.Run(t, filepath.Join(releaseDir, "bin", "resolver"), "-listen", address, "-table", table)
	rig.Eventually(t, "the resolver listens", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	worker := rig.Worker(t, sim.Config{APIKey: workerKey})
	r := startRouter(t, current, newCredentials(t), "--worker", worker.Spec(), "--lora-resolver", "http://"+address+"/resolve")
	r.Served(openai.Chat, rig.Chat(adapterName, "Hello"))
}

func TestTheReleasesS3ExampleEndsWithACachedRequest(t *testing.T) {
	t.Parallel()
	engines, adapter := t.TempDir(), t.TempDir()
	loratest.Write(t, adapter, loratest.Files("demo", "w"))
	check(t, os.WriteFile(filepath.Join(engines, "vllm"), []byte("#!/bin/sh\nexec kvrouter sim --model \"$2\" --listen \"$4:$6\"\n"), 0o700))
	firstPort, free, err := ports.Reserve("127.0.0.1", 13)
	check(t, err)
	defer free()

	example := exec.CommandContext(t.Context(), filepath.Join(releaseDir, "examples", "lora-s3", "run.sh"), "demo", adapter)
	example.Cancel = func() error { return example.Process.Signal(syscall.SIGTERM) } // so that it stops its servers
	path := strings.Join([]string{engines, filepath.Dir(string(current)), os.Getenv("PATH")}, ":")
	example.Env = append(os.Environ(), "PATH="+path, fmt.Sprint("FIRST_PORT=", firstPort), "HF_HUB_OFFLINE=1")
	if printed := output(t, example); !regexp.MustCompile(`(?s)Second request.*"cached_tokens": ?[1-9].*acme .* ready`).MatchString(printed) {
		t.Error(printed)
	}
}
