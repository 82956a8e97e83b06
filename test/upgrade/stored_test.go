//go:build upgrade

package upgrade

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora/loratest"
	"github.com/kvrouter/kvrouter/test/rig"
)

const adapterName = "acme/sql"

// registry is what the release printed of its adapters.
type registry struct {
	t                   *testing.T
	exported, histories string
}

func addAdapter(t *testing.T, r *router, name, weights string, flags ...string) {
	t.Helper()
	r.command("lora add "+name, append(flags, loratest.Write(t, t.TempDir(), loratest.Files("demo", weights)))...)
}

// fillRegistry leaves an adapter with two versions, one with one, and one that was removed.
func fillRegistry(t *testing.T, r *router) *registry {
	addAdapter(t, r, adapterName, "first")
	addAdapter(t, r, adapterName, "second")
	addAdapter(t, r, "acme/other", "other")
	addAdapter(t, r, "acme/gone", "gone")
	r.command("lora remove acme/gone")
	return &registry{t, r.command("lora export"), histories(r)}
}

func histories(r *router) (text string) {
	for _, name := range []string{adapterName, "acme/gone"} {
		var history pb.GetLoraHistoryResponse
		r.Call(http.MethodGet, "/v1/loras/"+name+"/history", nil, &history)
		for _, version := range history.Versions {
			version.Workers = nil // which are not stored
		}
		text += history.String() + "\n"
	}
	return text
}

func (want *registry) check(routers []*router) {
	want.t.Helper()
	for _, r := range routers {
		rig.Eventually(want.t, "lora export prints:\n"+want.exported, func() bool { return r.command("lora export") == want.exported })
		if got := histories(r); got != want.histories {
			want.t.Fatalf("the histories were:\n%s\nand %v has:\n%s", want.histories, r.binary, got)
		}
	}
}

// checkTrace has both binaries replay a trace that both have appended to.
func checkTrace(t *testing.T, path string) {
	t.Helper()
	for _, b := range []binary{release, current} {
		var replayed struct{ Requests int }
		check(t, json.Unmarshal([]byte(b.run(t, "replay", "--json", path)), &replayed))
		if lines := strings.Count(readFile(t, path), `"hash_ids"`); replayed.Requests != lines {
			t.Errorf("the trace has %d requests, and %v replayed %d", lines, b, replayed.Requests)
		}
	}
}
