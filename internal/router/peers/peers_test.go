package peers

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// gossip runs two replicas under traffic, whose sweeps fall at different moments.
func gossip(tables [2]*Table, from time.Time, length time.Duration, present Presence) time.Time {
	now := from
	for step := 0; now.Sub(from) < length; step++ {
		now = now.Add(500 * time.Millisecond)
		own, other := tables[step%2], tables[1-step%2]
		own.Expire(now, present)
		if state, ok := other.Share(now, Loads{{Worker: "w"}: scheduler.Load{Requests: step}}); ok {
			own.Receive(now, state, present)
		}
	}
	return now
}

func TestAMessageNamesOnlyWhatHasChanged(t *testing.T) {
	table, now, present := New("a"), time.Unix(1e9, 0), func(string) bool { return true }
	one, two := scheduler.Load{Requests: 1}, scheduler.Load{Requests: 2}
	drains := map[string]Drain{"drained before": {Draining: true, At: now}}
	table.Receive(now, State{Replica: "c", Version: 1, Loads: Loads{{Worker: "grows"}: one}}, present)
	table.Receive(now, State{Replica: "b", Version: 1, Drains: drains, Loads: Loads{{Worker: "same"}: one, {Worker: "grows"}: one, {Worker: "ends"}: one}}, present)
	drains["drained"] = Drain{Draining: true, At: now}
	changed, _ := table.Receive(now, State{Replica: "b", Version: 2, Drains: drains, Loads: Loads{{Worker: "same"}: one, {Worker: "grows"}: two, {Worker: "starts"}: one}}, present)
	slices.SortFunc(changed.Loads, func(a, b index.RankID) int { return strings.Compare(a.Worker, b.Worker) })
	if !slices.Equal(changed.Drains, []string{"drained"}) || !slices.Equal(changed.Loads, []index.RankID{{Worker: "ends"}, {Worker: "grows"}, {Worker: "starts"}}) {
		t.Errorf("the changes are %+v", changed)
	}
	if load := table.Load(index.RankID{Worker: "grows"}); load.Requests != 3 {
		t.Errorf("two replicas with 1 and 2 requests have %+v", load)
	}
}

func TestDrainsExpireWhileReplicasKeepTalking(t *testing.T) {
	tables, now := [2]*Table{New("a"), New("b")}, time.Unix(1e9, 0)
	present := func(id string) bool { return id == "stays" }
	for _, id := range []string{"stays", "died", "left"} {
		if err := tables[0].Order(now, id, Drain{Draining: true}); err != nil {
			t.Fatal(err)
		}
	}
	tables[0].Left("left")
	now = gossip(tables, now, DrainRetention-time.Minute, present)
	if b := tables[1]; !b.Draining("stays") || !b.Draining("died") || b.Draining("left") || len(b.drains) != 3 {
		t.Fatalf("within the hour the peer has %v", b.drains)
	}
	gossip(tables, now, 2*time.Minute, present)
	for _, table := range tables {
		if !table.Draining("stays") || len(table.drains) != 1 {
			t.Errorf("after the hour %s has %v, want only the worker that is still there", table.self, table.drains)
		}
	}
}

func TestAnOrderThatCannotBeKeptIsRefused(t *testing.T) {
	table, now := New("a"), time.Unix(1e9, 0)
	for i := range maxDrains + 1 {
		if err := table.Order(now, string(rune(i)), Drain{Draining: true}); (err != nil) != (i == maxDrains) {
			t.Fatalf("order %d gives %v", i, err)
		}
	}
}

func TestARestoredDrainWaitsForItsWorkerAndYieldsToALaterOrder(t *testing.T) {
	tables, now := [2]*Table{New("a"), New("b")}, time.Unix(1e9, 0)
	present := func(id string) bool { return id == "undone" }
	stored := map[string]Drain{"undone": {Draining: true, At: now}, "slow to start": {Draining: true, At: now}}
	if err := tables[1].Order(now.Add(time.Second), "undone", Drain{}); err != nil {
		t.Fatal(err)
	}
	now = now.Add(48 * time.Hour)
	tables[1].Expire(now, present)

	tables[0].Restore(now, stored)
	gossip(tables, now, time.Minute, present)
	if !tables[0].Draining("slow to start") || tables[0].Draining("undone") || tables[1].Draining("undone") {
		t.Errorf("the restarted replica has %v, and the other %v", tables[0].drains, tables[1].drains)
	}
}
