package fleet

import (
	"reflect"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/router/peers"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// fill gives every field a value of its own, so that one that the wire forgets shows.
func fill(v reflect.Value, next *int) {
	*next++
	switch v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			fill(v.Field(i), next)
		}
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), next)
	case reflect.String:
		v.SetString(string(rune('A' + *next)))
	case reflect.Bool:
		v.SetBool(true)
	default:
		v.Set(reflect.ValueOf(*next).Convert(v.Type()))
	}
}

func overTheWire[M proto.Message](t *testing.T, message M) M {
	data, err := proto.Marshal(message)
	if err != nil {
		t.Fatal(err)
	}
	// A later release's field, which this one must pass over.
	data = protowire.AppendString(protowire.AppendTag(data, 999, protowire.BytesType), "new")
	received := message.ProtoReflect().New().Interface().(M)
	if err := proto.Unmarshal(data, received); err != nil {
		t.Fatal(err)
	}
	return received
}

func TestEveryFieldCrossesTheWire(t *testing.T) {
	var status worker.Status
	fill(reflect.ValueOf(&status).Elem(), new(int))
	status.Ranks[0].Mode = worker.Partial
	if got := decodeStatus(overTheWire(t, encodeStatus(&status))); !reflect.DeepEqual(got, status) {
		t.Errorf("sent %+v\n got %+v", status, got)
	}
	var load scheduler.Load
	fill(reflect.ValueOf(&load).Elem(), new(int))
	state := peers.State{
		Replica: "r", Version: 3, Loads: map[index.RankID]scheduler.Load{{Worker: "a", Rank: 2}: load},
		Drains: map[string]peers.Drain{"a": {Draining: true, At: time.Unix(5, 6)}},
	}
	if got := decodeState("r", overTheWire(t, encodeState(state))); !reflect.DeepEqual(got, state) {
		t.Errorf("sent %+v\n got %+v", state, got)
	}
}

func TestWhatOnlyALaterReleaseKnowsIsReadSafely(t *testing.T) {
	status := decodeStatus(&fleetpb.Status{Ranks: []*fleetpb.Rank{{Mode: "clairvoyant"}}})
	if status.Ranks[0].Mode != worker.Predicted {
		t.Errorf("an unknown mode is read as %q", status.Ranks[0].Mode)
	}
	known := index.Change{Remove: true, Tier: index.Host, Depth: 32, Keep: 33, Keys: []block.Key{7, 8}}
	changes, err := appendChanges(nil, overTheWire(t, encodeChanges([]index.Change{{Tier: index.Tiers, Keys: []block.Key{1}}, known})))
	if err != nil || !reflect.DeepEqual(changes, []index.Change{known}) {
		t.Errorf("got %+v: %v", changes, err)
	}
	for _, malformed := range []*fleetpb.Changes{{Shapes: []uint32{0, 0, 0, 2}, Keys: []uint64{1}}, {Shapes: []uint32{0}}, {Keys: []uint64{1}}} {
		if _, err := appendChanges(nil, malformed); err == nil {
			t.Errorf("%v is accepted", malformed)
		}
	}
}

func TestHitPointsTravelAsTiersThatTheFirstReleaseSkips(t *testing.T) {
	changes := []index.Change{{HitPoints: true, Keys: []block.Key{1}}, {HitPoints: true, Remove: true, Tier: index.Disk, Keys: []block.Key{7, 8}}}
	encoded := overTheWire(t, encodeChanges(changes))
	if got, err := appendChanges(nil, encoded); err != nil || !reflect.DeepEqual(got, changes) {
		t.Errorf("got %+v: %v", got, err)
	}
	const firstReleaseTiers = 3
	for shape := range slices.Chunk(encoded.Shapes, shapeLength) {
		if shape[0]/2 < firstReleaseTiers {
			t.Errorf("%v would be read as a chain", shape)
		}
	}
}

func TestASnapshotCutToAnySizeBuildsTheSameTree(t *testing.T) {
	scope, tokens := block.NewScope("m", "", ""), make([]uint32, 1000)
	trunk := scope.AppendKeys(nil, tokens, 1)
	tokens[500] = 1
	branch := scope.AppendKeys(nil, tokens, 1)
	stores := []index.Change{{Keys: trunk}, {Depth: 480, Keys: branch[480:]}}
	for maxKeys := 2 * index.AnchorStride; maxKeys < 1700; maxKeys += 13 {
		var received []index.Change
		lasts := 0
		for chunk, last := range index.Split(stores, maxKeys) {
			if size := proto.Size(encodeChanges(chunk)); size > 8*maxKeys || lasts > 0 {
				t.Fatalf("a chunk for %d keys takes %d bytes, or follows the last", maxKeys, size)
			}
			if received = append(received, chunk...); last {
				lasts++
			}
		}
		tree := index.NewTree()
		follower := tree.Follow(0)
		err := follower.Restore(index.Snapshot{Epoch: 1, Changes: received})
		overlaps := make([]index.Overlap, 1)
		if tree.Lookup(branch, overlaps); err != nil || lasts != 1 || follower.Blocks() != 1500 || !slices.Equal(overlaps, []index.Overlap{{1000}}) {
			t.Fatalf("cut to %d keys, it holds %d blocks and overlaps %v: %v", maxKeys, follower.Blocks(), overlaps, err)
		}
	}
}

// The first release reads only Report.status, and would send whole requests to any worker that it found there.
func TestOnlyWorkersForWholeRequestsReachTheFirstRelease(t *testing.T) {
	for _, c := range []struct {
		info worker.Info
		seen bool
	}{
		{worker.Info{}, true},
		{worker.Info{Role: worker.Decode, Transfer: worker.NIXL}, true},
		{worker.Info{Role: worker.Prefill, Transfer: worker.NIXL}, false},
		{worker.Info{Role: worker.Decode, Transfer: worker.Bootstrap}, false},
	} {
		report := overTheWire(t, statusReport(&worker.Status{Info: c.info}))
		if seen := report.GetStatus() != nil; seen != c.seen || seen == (report.GetLegStatus() != nil) {
			t.Errorf("%+v was sent as %v", c.info, report)
		}
	}
}
