package fleet

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/router/pool"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

func TestAStateThatIsTooLargeForNATSLosesOnlyItsLightestLoads(t *testing.T) {
	r := newRegistryRig(t, "")
	core, logs := observer.New(zap.WarnLevel)
	conn, err := Connect(Config{URL: r.server.Load().ClientURL(), Cluster: "c", Log: zap.New(core)})
	r.check(err)
	defer conn.Close()
	r.await("it is connected", conn.Connected)
	var heard atomic.Pointer[peers.State]
	_, err = subscribe(conn, conn.subject("gossip"), func(gossip *fleetpb.Gossip, _ string) {
		heard.Store(new(decodeState(gossip.Replica, gossip.GetState())))
	})
	r.check(err)

	const ranks = 1 << 14
	for _, c := range []struct{ idBytes, leastKept int }{{63, 11_500}, {253, 3700}} {
		id := func(i int) string { return fmt.Sprintf("%0*d", c.idBytes, i) }
		state := peers.State{
			Version: uint64(c.idBytes), Loads: peers.Loads{}, Turns: []pool.Turn{{Worker: id(0)}},
			Drains: map[string]peers.Drain{id(0): {Draining: true, At: time.Unix(1e9, 0)}},
		}
		for i := range ranks {
			state.Loads[index.RankID{Worker: id(i), Rank: 1}] = scheduler.Load{
				Requests: 1 + i/200, Sequences: 1 + i/200, Context: 100_000 + i, Prefill: 5000, PrefillTokens: 4000,
			}
		}
		NewRouterLink(conn, "replica").ShareState(state)
		r.await("the state has arrived", func() bool { return heard.Load() != nil })
		got := heard.Swap(nil)
		if got.Replica != "replica" || got.Version != state.Version || len(got.Drains) != 1 || len(got.Turns) != 1 || len(got.Loads) < c.leastKept {
			t.Errorf("with ids of %d bytes, version %d of %q has %d drains, %d turns and %d loads",
				c.idBytes, got.Version, got.Replica, len(got.Drains), len(got.Turns), len(got.Loads))
		}
		for i := ranks - len(got.Loads); i < ranks; i++ {
			if rank := (index.RankID{Worker: id(i), Rank: 1}); got.Loads[rank] != state.Loads[rank] {
				t.Fatalf("load %d is among the %d heaviest, and arrived as %+v", i, len(got.Loads), got.Loads[rank])
			}
		}
	}
	r.await("the operator is told what to do", func() bool { return logs.FilterMessageSnippet("max_payload").Len() > 0 })
}
