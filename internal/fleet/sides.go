package fleet

import (
	"github.com/kvrouter/kvrouter/internal/fleet/fleetpb"
	"github.com/kvrouter/kvrouter/internal/router"
)

// ShareSides implements router.Fleet.
func (l *RouterLink) ShareSides(notes []router.SideNote) {
	sides := &fleetpb.Sides{}
	for _, n := range notes {
		sides.Notes = append(sides.Notes, &fleetpb.Sides_Note{
			Key: n.Key, Side: n.Side, Anchor: n.Anchor, Tail: uint32(n.Tail), Heirs: uint32(n.Heirs), Extends: n.Extends,
		})
	}
	l.gossip(&fleetpb.Gossip{Kind: &fleetpb.Gossip_Sides{Sides: sides}})
}

func decodeSides(sides *fleetpb.Sides) (notes []router.SideNote) {
	for _, n := range sides.Notes {
		notes = append(notes, router.SideNote{
			Key: n.Key, Side: n.Side, Anchor: n.Anchor, Tail: uint8(n.Tail), Heirs: uint8(n.Heirs), Extends: n.Extends,
		})
	}
	return notes
}
