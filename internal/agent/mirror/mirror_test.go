package mirror

import (
	"testing"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

const model, size = "m", 4

// rig joins a mirror to a real index, which refuses changes that break its contract.
type rig struct {
	testing.TB
	*Mirror
	tree            *index.Tree
	follower        *index.Follower
	epoch, sequence uint64
}

func newRig(t testing.TB, config Config) *rig {
	config.Model = model
	tree := index.NewTree()
	return &rig{TB: t, Mirror: New(config), tree: tree, follower: tree.Follow(0), epoch: 1}
}

func (r *rig) flush() []index.Change {
	r.Helper()
	changes, renewed := r.Flush()
	if renewed {
		r.epoch, r.sequence = r.epoch+1, 0
	}
	r.sequence++
	r.follower.Apply(index.Update{Epoch: r.epoch, Sequence: r.sequence, Changes: changes})
	if r.follower.Behind() {
		r.Fatalf("the index refused %+v", changes)
	}
	return changes
}

func (r *rig) apply(want Outcome, event engine.Event) {
	r.Helper()
	if got := r.Apply(&event); got != want || !event.Valid() {
		r.Fatalf("outcome %d, want %d, for %+v", got, want, event)
	}
}

func overlap(tree *index.Tree, keys []block.Key) index.Overlap {
	var overlaps [1]index.Overlap
	tree.Lookup(keys, overlaps[:])
	return overlaps[0]
}

func (r *rig) expect(keys []block.Key, want ...int32) {
	r.Helper()
	r.flush()
	var overlaps index.Overlap
	copy(overlaps[:], want)
	if got := overlap(r.tree, keys); got != overlaps {
		r.Fatalf("overlap %v, want %v", got, overlaps)
	}
}

func count[T uint32 | uint64](from, n int) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = T(from + i)
	}
	return values
}

// stored announces blocks from to end of one long prompt, whose block i has the hash 100+i.
func stored(from, end int) engine.Event {
	return engine.Event{
		Hashes: count[uint64](100+from, end-from), Tokens: count[uint32](from*size, (end-from)*size), BlockSize: size,
		Parent: uint64(99 + from), HasParent: from > 0,
	}
}

func about(kind engine.Kind, medium engine.Medium, from, end int) engine.Event {
	return engine.Event{Kind: kind, Medium: medium, Hashes: count[uint64](100+from, end-from)}
}

func keysOf(adapter, salt string, blockSize int) []block.Key {
	return block.NewScope(model, adapter, salt).AppendKeys(nil, count[uint32](0, 2048), blockSize)
}

var plain = keysOf("", "", size)

func TestARemovalTakesOneCopy(t *testing.T) {
	r := newRig(t, Config{})
	r.apply(Applied, stored(0, 7))
	r.apply(Applied, stored(2, 3))
	r.apply(Applied, about(engine.Removed, engine.GPU, 2, 3))
	r.expect(plain, 7)
	r.apply(Applied, about(engine.Removed, engine.GPU, 2, 3))
	r.expect(plain, 2)
	r.apply(Applied, stored(2, 3))
	r.expect(plain, 7)
}

func TestThousandsOfCopiesAreCounted(t *testing.T) {
	r := newRig(t, Config{})
	for range 70_000 {
		r.apply(Applied, stored(0, 1))
	}
	for range 69_999 {
		r.apply(Applied, about(engine.Removed, engine.GPU, 0, 1))
	}
	r.expect(plain, 1)
	r.apply(Applied, about(engine.Removed, engine.GPU, 0, 1))
	r.expect(plain, 0)
}

func TestChildrenInheritTheScope(t *testing.T) {
	r := newRig(t, Config{})
	first := stored(0, 2)
	first.Adapter, first.Salt = "x", "y"
	r.apply(Applied, first)
	r.apply(Applied, stored(2, 5))
	r.expect(keysOf("x", "y", size), 5)
	for _, other := range [][2]string{{"", ""}, {"x", ""}, {"", "y"}, {"y", "x"}} {
		r.expect(keysOf(other[0], other[1], size), 0)
	}
}

func TestAnUnknownParentIsNeverTheRoot(t *testing.T) {
	r := newRig(t, Config{})
	orphan := stored(0, 3)
	orphan.HasParent, orphan.Parent = true, 7
	r.apply(Incomplete, orphan)
	r.apply(Incomplete, stored(3, 4))
	r.expect(plain, 0)
}

func TestAnUnknownScopeMatchesNothingUntilItIsEvicted(t *testing.T) {
	r := newRig(t, Config{})
	first := stored(0, 2)
	first.Origin = engine.Unknown
	r.apply(Orphaned, first)
	r.apply(Orphaned, stored(2, 3))
	if r.expect(plain, 0); !r.Unexplained() {
		t.Fatal("the chain was forgotten")
	}
	if r.apply(Applied, about(engine.Removed, engine.GPU, 0, 3)); r.Unexplained() || r.Handles() != 0 {
		t.Fatal("the chain outlived its eviction")
	}
}

func TestOnlyTheTextBeforeMediaCounts(t *testing.T) {
	r := newRig(t, Config{})
	first := stored(0, 5)
	first.Media = 2
	r.apply(Applied, first)
	r.apply(Applied, stored(5, 8)) // text again, but it follows the image
	r.expect(plain, 3)
}

func TestOneHashInTwoScopesIsAmbiguous(t *testing.T) {
	r := newRig(t, Config{})
	for _, salt := range []string{"s1", "s2"} {
		if r.Ambiguous() {
			t.Fatal("ambiguous too early")
		}
		event := stored(0, 2)
		event.Salt = salt
		r.apply(Applied, event)
	}
	if r.expect(plain, 0); !r.Ambiguous() {
		t.Fatal("a removal could now mean either salt")
	}
}

func TestAKeyIsNeverFiledUnderAnotherScopesBlock(t *testing.T) {
	r := newRig(t, Config{})
	unknown, salted := stored(0, 1), stored(0, 2)
	unknown.Origin = engine.Unknown
	salted.Hashes[0], salted.Salt = 7, "s"
	r.apply(Orphaned, unknown)
	r.apply(Applied, salted)
	r.apply(Applied, stored(0, 3)) // its first hash matches no prompt, and its second is the salted block's
	if r.expect(plain, 0); !r.Ambiguous() {
		t.Error("the second hash has stood for two keys")
	}
}

func TestOnlyTheDenseGroupIsFollowed(t *testing.T) {
	r := newRig(t, Config{})
	sliding := engine.Event{Group: 0, Hashes: []uint64{102, 103}, BlockSize: 64, Sparse: true}
	r.apply(Skipped, sliding)
	r.apply(Applied, engine.Event{Group: 1, Hashes: count[uint64](100, 4), Tokens: count[uint32](0, 1024), BlockSize: 256})
	r.apply(Skipped, sliding)
	r.apply(Skipped, about(engine.Removed, engine.GPU, 0, 4))
	r.expect(keysOf("", "", 256), 4)
}

func TestAGroupThatTurnsOutSparseIsDropped(t *testing.T) {
	r := newRig(t, Config{})
	r.apply(Applied, stored(0, 2))
	r.apply(Incomplete, engine.Event{Hashes: []uint64{9}, Sparse: true})
	r.apply(Skipped, stored(0, 2))
	r.expect(plain, 0)
}

func TestTheWidestWindowIsFollowed(t *testing.T) {
	r := newRig(t, Config{})
	in := func(window int, event engine.Event) engine.Event {
		event.Group, event.Window = window, window
		return event
	}
	r.apply(Applied, in(8, stored(0, 3)))
	r.flush()
	r.apply(Applied, in(4096, stored(0, 3)))
	r.apply(Skipped, in(8, stored(3, 4)))
	r.apply(Skipped, in(8, about(engine.Dropped, engine.GPU, 0, 1)))
	r.expect(plain, 3)
}

func TestFragmentsDoNotSetTheBlockSize(t *testing.T) {
	fragment := engine.Event{Hashes: []uint64{1}, Tokens: []uint32{0, 1}, BlockSize: 2}
	for stated, first := range map[int]Outcome{0: Applied, size: Skipped} {
		r := newRig(t, Config{BlockSize: stated})
		r.apply(first, fragment)
		r.flush()
		r.apply(Applied, stored(0, 1))
		r.apply(Skipped, fragment)
		if r.expect(plain, 1); r.BlockSize() != size {
			t.Errorf("block size %d", r.BlockSize())
		}
	}
}

func TestTiersNestAndAppearOnlyOnceUsed(t *testing.T) {
	r := newRig(t, Config{})
	r.apply(Applied, stored(0, 6))
	r.expect(plain, 6, 0, 0)
	r.apply(Applied, about(engine.Stored, engine.CPU, 2, 4))
	r.apply(Noted, about(engine.Stored, engine.CPU, 50, 51))
	r.expect(plain, 6, 6, 0)
	r.apply(Applied, about(engine.Moved, engine.Disk, 4, 5))
	r.apply(Applied, about(engine.Removed, engine.GPU, 2, 4))
	r.expect(plain, 2, 4, 6)
	r.apply(Applied, about(engine.Stored, engine.CPU, 0, 2))
	r.apply(Applied, engine.Event{Kind: engine.Cleared})
	r.expect(plain, 0, 4, 5)
	r.apply(Applied, engine.Event{Kind: engine.ClearedAll})
	r.expect(plain, 0, 0, 0)
}

func TestAnEvictedChainIsOneChange(t *testing.T) {
	r := newRig(t, Config{})
	r.apply(Applied, stored(0, 200))
	r.flush()
	for i := 199; i >= 50; i-- {
		r.apply(Applied, about(engine.Removed, engine.GPU, i, i+1))
	}
	if changes := r.flush(); len(changes) != 1 || len(changes[0].Keys) > index.AnchorStride {
		t.Fatalf("%d changes", len(changes))
	}
	r.expect(plain, 50)
}

func TestTheMirrorIsBounded(t *testing.T) {
	r := newRig(t, Config{MaxBlocks: 10})
	r.apply(Applied, stored(0, 10))
	r.expect(plain, 10)
	r.apply(Overflowed, stored(10, 11))
	r.expect(plain, 0)
}

func TestBlocksThatFareAlikeShareANode(t *testing.T) {
	r := newRig(t, Config{})
	for i := range 2 * maxRun { // as from an engine that announces each block by itself
		r.apply(Applied, stored(i, i+1))
	}
	r.flush()
	r.apply(Applied, about(engine.Stored, engine.CPU, 0, maxRun+5))
	if r.expect(plain, 2*maxRun, 2*maxRun); r.forest.nodes.used != 3 {
		t.Errorf("%d nodes", r.forest.nodes.used)
	}
}

// churn stores a prompt of its own and evicts an older one, tail first, as a busy engine does.
type churn struct {
	*Mirror
	store, remove engine.Event
	resident      int
}

func newChurn(blocks, resident int) *churn {
	return &churn{
		Mirror: New(Config{}), resident: resident,
		store:  engine.Event{Hashes: make([]uint64, blocks), Tokens: count[uint32](0, blocks*16), BlockSize: 16},
		remove: engine.Event{Kind: engine.Removed, Hashes: make([]uint64, blocks)},
	}
}

func (c *churn) step(n int) {
	hash := func(prompt, i int) uint64 {
		x := uint64(prompt<<20+i) * 0xff51afd7ed558ccd
		return (x ^ x>>32) * 0xc4ceb9fe1a85ec53
	}
	for i := range c.store.Hashes {
		c.store.Hashes[i], c.remove.Hashes[i] = hash(n, i), hash(n-c.resident, len(c.store.Hashes)-1-i)
	}
	c.Apply(&c.remove)
	c.store.Tokens[0] = uint32(n)
	c.Apply(&c.store)
	c.Flush()
}

func TestChurnNeitherGrowsNorAllocatesForEachBlock(t *testing.T) {
	c, n := newChurn(64, 20), 0
	step := func() { c.step(n); n++ }
	for range 100 {
		step()
	}
	pages, slots := len(c.forest.handles.pages), len(c.forest.handles.slots)
	if allocations := testing.AllocsPerRun(500, step); allocations > 2 {
		t.Errorf("%v allocations for each batch", allocations)
	}
	if len(c.forest.handles.pages) != pages || len(c.forest.handles.slots) != slots || c.Handles() != 64*20 || len(c.forest.forks) > 20 {
		t.Errorf("grew to %d pages, %d slots, %d handles and %d forks", len(c.forest.handles.pages), len(c.forest.handles.slots), c.Handles(), len(c.forest.forks))
	}
}

// BenchmarkChurn holds 27,000 blocks. It counts each block twice: stored, and later removed.
func BenchmarkChurn(b *testing.B) {
	const blocks = 128
	c, n := newChurn(blocks, 27_000/blocks), 0
	b.ReportAllocs()
	for ; b.Loop(); n++ {
		c.step(n)
	}
	b.ReportMetric(float64(2*blocks*n)/b.Elapsed().Seconds(), "blocks/s")
}
