package feed

import (
	"os"
	"testing"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/index"
)

// releasedHistory is what the engine had published when the first release wrote the fixture: a fork, a hole,
// a second copy, a block on the host, a salt and an adapter.
func (r *rig) releasedHistory() {
	scoped := func(prompt int, key, value string) map[string]any {
		return map[string]any{"type": "BlockStored", "block_hashes": span(prompt, 0, 2), "token_ids": span(prompt, 0, 2), "block_size": 1, key: value}
	}
	r.emit(stored(0, 0, 6), []any{"BlockStored", span(9, 0, 1), id(0, 1), span(9, 0, 1), 1})
	r.emit(removed(0, 3, 4))
	r.emit(stored(1, 0, 2), stored(1, 0, 2))
	r.emit(scoped(2, "medium", "CPU"), scoped(3, "cache_salt", "pepper"), scoped(4, "lora_name", "sql"))
	r.emit(stored(5, 0, 1))
}

// The fixture is never written again: every later release must open it.
func TestTheFirstReleasesCheckpointOpensWhole(t *testing.T) {
	checkpoint, err := os.ReadFile("testdata/checkpoint-format-1.bin")
	if err != nil {
		t.Fatal(err)
	}
	r := newRig(t, true)
	r.releasedHistory()
	r.oldest = len(r.log) - 1 // so that all else can come only from the checkpoint
	r.reborn(checkpoint)
	if err := r.follower.Restore(r.connect().Snapshot()); err != nil {
		t.Fatal(err)
	}
	r.expect(None, 3, 2, 0, 0, 0, 1)
	for name, c := range map[string]struct {
		adapter, salt string
		tokens        []uint32
		tier          index.Tier
	}{
		"the fork":    {tokens: []uint32{id(0, 0), id(0, 1), id(9, 0)}},
		"the host":    {tokens: []uint32{id(2, 0), id(2, 1)}, tier: index.Host},
		"the salt":    {tokens: []uint32{id(3, 0), id(3, 1)}, salt: "pepper"},
		"the adapter": {tokens: []uint32{id(4, 0), id(4, 1)}, adapter: "sql"},
	} {
		var overlaps [1]index.Overlap
		r.tree.Lookup(block.NewScope("m", c.adapter, c.salt).AppendKeys(nil, c.tokens, 1), overlaps[:])
		if got := int(overlaps[0][c.tier]); got != len(c.tokens) {
			t.Errorf("%s has %d blocks, want %d", name, got, len(c.tokens))
		}
	}
	// The engine's hashes still name their blocks, and copies are still counted.
	r.deliver(r.emit(stored(0, 3, 4), removed(1, 0, 2), removed(5, 0, 1)))
	r.expect(None, 6, 2, 0, 0, 0, 0)
}

// windowedHistory is what the engine had published when 0.2.0 wrote its fixture. A hit needs the last two blocks in
// the window group, which has only the third and fourth. One block is on the host, and its tokens are yet to come.
func (r *rig) windowedHistory() {
	r.emit(stored(0, 0, 6), map[string]any{
		"type": "BlockStored", "block_hashes": span(0, 2, 4), "token_ids": span(0, 2, 4), "block_size": 1,
		"group_idx": 1, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 3,
	})
	r.emit(map[string]any{"type": "BlockStored", "block_hashes": span(2, 0, 1), "medium": "CPU"})
	r.emit(stored(1, 0, 1))
}

func TestTheSecondReleasesCheckpointOpensWhole(t *testing.T) {
	checkpoint, err := os.ReadFile("testdata/checkpoint-format-2.bin")
	if err != nil {
		t.Fatal(err)
	}
	r := newRig(t, true)
	r.windowedHistory()
	r.oldest = len(r.log) - 1
	r.reborn(checkpoint)
	if err := r.follower.Restore(r.connect().Snapshot()); err != nil {
		t.Fatal(err)
	}
	r.deliver(r.emit(stored(2, 0, 1), removed(2, 0, 1)))
	r.expect(None, 6, 1)
	scope := block.NewScope("m", "", "")
	keys := scope.AppendKeys(nil, []uint32{id(0, 0), id(0, 1), id(0, 2), id(0, 3), id(0, 4), id(0, 5)}, 1)
	if end := r.follower.HitEnd(index.Device, keys); end != 4 {
		t.Errorf("the hit ends after %d blocks, want 4", end)
	}
	var overlaps [1]index.Overlap
	if r.tree.Lookup(scope.AppendKeys(nil, []uint32{id(2, 0)}, 1), overlaps[:]); overlaps[0][index.Host] != 1 {
		t.Error("the block on the host is forgotten")
	}
}
