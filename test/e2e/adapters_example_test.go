package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/internal/sim"
)

// The example starts "vllm serve MODEL --host HOST --port PORT ...".
const simulatedVLLM = "#!/bin/sh\nexec kvrouter sim --model \"$2\" --listen \"$4:$6\"\n"

// freePortRun returns the first of count free ports, below the range that the kernel hands out.
func freePortRun(t *testing.T, count int) int {
	for first, port := 20000, 20000; port < 30000; port++ {
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err != nil || listener.Close() != nil {
			first = port + 1
		} else if port-first+1 == count {
			return first
		}
	}
	t.Fatal("no ports are free")
	return 0
}

func TestTheExampleOnARealS3ServerEndsWithACachedRequest(t *testing.T) {
	weed := os.Getenv("KVROUTER_TEST_WEED")
	if weed == "" {
		t.Skip("needs SeaweedFS; run make test-s3")
	}
	bin, adapter := t.TempDir(), t.TempDir()
	loratest.Write(t, adapter, loratest.Files(sim.DefaultModel, "w"))
	if err := os.WriteFile(filepath.Join(bin, "vllm"), []byte(simulatedVLLM), 0o755); err != nil {
		t.Fatal(err)
	}
	if output, err := exec.CommandContext(t.Context(), "go", "build", "-o", bin, "../../cmd/kvrouter").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	example := exec.CommandContext(ctx, "../../examples/lora-s3/run.sh", sim.DefaultModel, adapter)
	example.Cancel = func() error { return example.Process.Signal(syscall.SIGTERM) } // so that it stops its servers
	example.Env = append(os.Environ(), "PATH="+bin+":"+filepath.Dir(weed)+":"+os.Getenv("PATH"), fmt.Sprint("FIRST_PORT=", freePortRun(t, 13)))
	output, err := example.CombinedOutput()
	want := regexp.MustCompile(`(?s)First request.*"cached_tokens": ?0\n.*Second request.*"cached_tokens": ?[1-9].*acme .* ready`)
	if err != nil || !want.Match(output) {
		t.Errorf("%v:\n%s", err, output)
	}
}
