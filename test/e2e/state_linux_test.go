package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/sim"
	"github.com/kvrouter/kvrouter/test/rig"
)

func TestTheRegistryWorksAgainAfterAFailedWrite(t *testing.T) {
	t.Parallel()
	workers := rig.Workers(t, 1, sim.Config{})
	dir, all := storedRegistry(t, workers)
	binary := rig.Build(t, rig.Command)
	start := func() *rig.RouterProcess {
		r := rig.RunRouter(t, binary, append(rig.Flags(workers...), "--state-dir", dir)...)
		rig.Eventually(t, "it is ready", func() bool { return string(r.Do(http.MethodGet, r.AdminURL+"/readyz", nil).Body) == "ready\n" })
		return r
	}
	r := start()
	limitFiles := func(bytes uint64) {
		if err := unix.Prlimit(r.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: unix.RLIM_INFINITY}, nil); err != nil {
			t.Fatal(err)
		}
	}
	// First no byte fits, and then only a part of the record.
	for i, room := range []int64{0, 100} {
		var size int64
		rig.Eventually(t, "the store has its records", func() bool {
			blocks, _ := filepath.Glob(filepath.Join(dir, registryBlock))
			if len(blocks) > 0 {
				size = orPanic(os.Stat(blocks[0])).Size()
			}
			return size > 0
		})
		limitFiles(uint64(size + room))
		wantAdapterRefusal(t, r.Do(http.MethodDelete, r.AdminURL+"/v1/loras/"+all[i], nil), http.StatusServiceUnavailable, "registry")
		r.Served(openai.Completions, adapterPrompt("a5"))
		limitFiles(unix.RLIM_INFINITY)
		r.Call(http.MethodDelete, "/v1/loras/"+all[i], nil, &pb.RemoveLoraResponse{})
	}
	r.Kill()
	if got := adapterNames(start().Client); !slices.Equal(got, all[2:]) {
		t.Errorf("after a kill it lists %v", got)
	}
}
