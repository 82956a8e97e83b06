package fleet

import (
	"cmp"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
)

// shortenState cuts a state down to so many bytes of entries, since a replica that is not heard at all counts as dead.
// The lightest loads go first. Drains come in random order and add up, so later messages bring any that are cut.
func shortenState(state *fleetpb.ReplicaState, room int) {
	slices.SortFunc(state.Loads, func(a, b *fleetpb.RankLoad) int {
		return cmp.Or(cmp.Compare(b.Sequences, a.Sequences), cmp.Compare(b.Context, a.Context))
	})
	state.Drains, room = firstThatFit(state.Drains, room)
	state.Turns, room = firstThatFit(state.Turns, room)
	state.Loads, _ = firstThatFit(state.Loads, room)
}

func firstThatFit[M proto.Message](entries []M, room int) (_ []M, roomLeft int) {
	const tagBytes = 1
	for i, entry := range entries {
		size := tagBytes + protowire.SizeBytes(proto.Size(entry))
		if size > room {
			return entries[:i], room
		}
		room -= size
	}
	return entries, room
}
