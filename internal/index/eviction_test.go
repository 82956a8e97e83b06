package index

import (
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/block"
)

func TestAnEvictionNamesItsFirstBlockEvenAboveTheKeysThatItCarries(t *testing.T) {
	keys := block.NewScope("m", "", "").AppendKeys(nil, make([]uint32, 100), 1)
	fork := keys[19].AppendChildren(slices.Clone(keys[:20]), []uint32{1, 1}, 1)
	tree := NewTree()
	// Another worker's branch splits the chain into several runs.
	tree.Follow(1).Apply(Update{Epoch: 1, Sequence: 1, Changes: []Change{{Keys: fork}}})
	var got []Eviction
	follower := tree.Follow(0)
	follower.Watch(func(e Eviction) { got = append(got, e) })
	follower.Apply(Update{Epoch: 1, Sequence: 1, Changes: []Change{
		{Keys: keys}, {Keys: keys, Tier: Host},
		{Remove: true, Depth: 96, Keys: keys[96:], Keep: 98},
		{Remove: true, Depth: 96, Keys: keys[96:98], Keep: 10},
		{Remove: true, Depth: 96, Keys: keys[96:], Tier: Host},
	}})
	if want := []Eviction{{keys[98], keys[99], 100}, {keys[10], keys[97], 98}}; !slices.Equal(got, want) || follower.Behind() {
		t.Errorf("got %v, want %v", got, want)
	}
}
