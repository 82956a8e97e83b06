package block

import (
	"slices"
	"testing"
)

func TestScopesDifferWheneverAPartDoes(t *testing.T) {
	seen := map[Key][3]string{}
	words := []string{"", "x", "xx", "x\x00", "\x01x"}
	for _, model := range words {
		for _, adapter := range words {
			for _, salt := range words {
				seed, parts := NewScope(model, adapter, salt).Seed(), [3]string{model, adapter, salt}
				if other, clash := seen[seed]; clash {
					t.Errorf("%q and %q share a seed", parts, other)
				}
				seen[seed] = parts
			}
		}
	}
}

func TestKeysChainAndCoverWholeBlocksOnly(t *testing.T) {
	scope := NewScope("m", "", "")
	keys := scope.AppendKeys(nil, []uint32{1, 2, 3, 4, 5, 6, 7}, 2)
	if len(keys) != 3 {
		t.Fatalf("7 tokens give %d keys, want 3", len(keys))
	}
	if rest := keys[0].AppendChildren(nil, []uint32{3, 4, 5, 6}, 2); !slices.Equal(rest, keys[1:]) {
		t.Error("hashing on from a parent differs from hashing the whole prompt")
	}
	if other := scope.AppendKeys(nil, []uint32{9, 2, 3, 4}, 2); other[1] == keys[1] {
		t.Error("a block's key ignores the blocks before it")
	}
}

// Agents and routers of different releases, and stored checkpoints, rely on these values.
func TestKeysNeverChange(t *testing.T) {
	keys := NewScope("model", "adapter", "salt").AppendKeys(nil, []uint32{1, 2, 3, 4}, 2)
	if want := []Key{0xa2f805210356e183, 0x815c39011a08738f}; !slices.Equal(keys, want) {
		t.Errorf("keys are %#v, want %#v", keys, want)
	}
}

func BenchmarkKeys8000Tokens(b *testing.B) {
	scope, tokens, keys := NewScope("m", "", ""), make([]uint32, 8000), make([]Key, 0, 500)
	b.ReportAllocs()
	for b.Loop() {
		scope.AppendKeys(keys, tokens, 16)
	}
}
