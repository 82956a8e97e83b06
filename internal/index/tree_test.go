package index

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
)

// chain returns the keys of a prompt whose blocks are single tokens.
func chain(tokens ...uint32) []block.Key {
	return block.NewScope("m", "", "").AppendKeys(nil, tokens, 1)
}

// randomChain draws from a family of prompts that share prefixes and cross several anchors.
func randomChain(random *rand.Rand) []block.Key {
	tokens := make([]uint32, 1+random.IntN(100))
	for range random.IntN(3) {
		tokens[random.IntN(1+len(tokens)/8)*7%len(tokens)] = uint32(random.IntN(3))
	}
	return chain(tokens...)
}

// naiveSource is one worker as a plain set of whole chains. It writes the changes that an agent would.
type naiveSource struct {
	follower        *Follower
	epoch, sequence uint64
	held            map[block.Key][]block.Key
}

func (s *naiveSource) overlap(keys []block.Key) int {
	for i, key := range keys {
		if s.held[key] == nil {
			return i
		}
	}
	return len(keys)
}

func (s *naiveSource) update(changes ...Change) Update {
	s.sequence++
	return Update{Epoch: s.epoch, Sequence: s.sequence, Changes: changes}
}

func (s *naiveSource) store(keys []block.Key) Update {
	depth := AnchorFor(max(s.overlap(keys)-1, 0))
	for i, key := range keys {
		s.held[key] = keys[:i+1]
	}
	return s.update(Change{Depth: depth, Keys: keys[depth:]})
}

// cut removes the last block of keys and everything below it, deepest first.
func (s *naiveSource) cut(keys []block.Key) Update {
	var doomed [][]block.Key
	for _, path := range s.held {
		if len(path) >= len(keys) && path[len(keys)-1] == keys[len(keys)-1] {
			doomed = append(doomed, path)
		}
	}
	slices.SortFunc(doomed, func(a, b []block.Key) int {
		if len(a) != len(b) {
			return len(b) - len(a)
		}
		return slices.Compare(a, b)
	})
	var changes []Change
	for _, path := range doomed {
		if s.held[path[len(path)-1]] == nil {
			continue
		}
		keep := len(path)
		for keep >= len(keys) && !s.hasChild(path[:keep]) {
			keep--
			delete(s.held, path[keep])
		}
		depth := AnchorFor(len(path) - 1)
		changes = append(changes, Change{Remove: true, Depth: depth, Keep: keep, Keys: path[depth:]})
	}
	return s.update(changes...)
}

func (s *naiveSource) hasChild(path []block.Key) bool {
	for token := range uint32(3) {
		if s.held[path[len(path)-1].AppendChildren(nil, []uint32{token}, 1)[0]] != nil {
			return true
		}
	}
	return false
}

func (s *naiveSource) restart() {
	s.epoch, s.sequence, s.held = s.epoch+1, 0, map[block.Key][]block.Key{}
}

func (s *naiveSource) snapshot() Snapshot {
	snapshot := Snapshot{Epoch: s.epoch, Sequence: s.sequence}
	for _, path := range s.held {
		if !s.hasChild(path) {
			snapshot.Changes = append(snapshot.Changes, Change{Keys: path})
		}
	}
	return snapshot
}

func newSources(tree *Tree, count int) []*naiveSource {
	sources := make([]*naiveSource, count)
	for column := range sources {
		sources[column] = &naiveSource{follower: tree.Follow(column)}
		sources[column].restart()
		sources[column].follower.Observe(1, 0)
	}
	return sources
}

func (s *naiveSource) randomUpdate(random *rand.Rand) Update {
	keys := randomChain(random)
	if held := s.overlap(keys); held > 0 && random.IntN(2) == 0 {
		return s.cut(keys[:1+random.IntN(held)])
	}
	return s.store(keys)
}

func requireTwin(t *testing.T, tree *Tree, sources []*naiveSource, keys []block.Key) {
	t.Helper()
	overlaps := make([]Overlap, len(sources))
	tree.Lookup(keys, overlaps)
	listed, rest := tree.Holders(keys, 1, nil)
	for column, source := range sources {
		if own := tree.OverlapOf(column, keys); own != overlaps[column] || (int(own[Device]) > rest && !slices.Contains(listed, column)) {
			t.Fatalf("column %d has %v by itself and %v in a lookup; only %v have over %d blocks", column, own, overlaps[column], listed, rest)
		}
		if got, want := int(overlaps[column][Device]), source.overlap(keys); got != want {
			t.Fatalf("column %d overlaps %d blocks, want %d", column, got, want)
		}
		if got, want := source.follower.Blocks(), len(source.held); got != want || source.follower.Behind() {
			t.Fatalf("column %d holds %d blocks, want %d; behind: %v", column, got, want, source.follower.Behind())
		}
	}
}

func TestTreeMatchesANaiveTwin(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random, tree := rand.New(rand.NewPCG(seed, 0)), NewTree()
			sources := newSources(tree, 5)
			for range 600 {
				source := sources[random.IntN(len(sources))]
				if random.IntN(60) == 0 {
					source.restart()
				}
				source.follower.Apply(source.randomUpdate(random))
				requireTwin(t, tree, sources, randomChain(random))
			}
			requireCompressed(t, &tree.radix)
			for _, source := range sources {
				source.follower.Close()
			}
			requireEmpty(t, &tree.radix)
		})
	}
}

func requireCompressed(t *testing.T, r *radix) {
	t.Helper()
	for _, shard := range r.directory {
		for _, e := range shard.entries {
			if n := e.node; n != nil && (n.children == 1 || len(n.holdings) == 0) {
				t.Fatalf("a node has %d children and %d holders", n.children, len(n.holdings))
			}
		}
	}
}

func requireEmpty(t *testing.T, r *radix) {
	t.Helper()
	entries := 0
	for _, shard := range r.directory {
		entries += shard.used
	}
	if r.nodes != 0 || entries != 0 {
		t.Fatalf("%d nodes and %d directory entries are left", r.nodes, entries)
	}
}

func TestFollowerConvergesOverABadNetwork(t *testing.T) {
	for seed := range uint64(30) {
		random, tree := rand.New(rand.NewPCG(seed, 1)), NewTree()
		sources := newSources(tree, 1)
		source := sources[0]
		var inTransit []func()
		for range 120 {
			if random.IntN(25) == 0 {
				source.restart()
			}
			update := source.randomUpdate(random)
			for range random.IntN(3) { // lost, delivered or repeated
				inTransit = append(inTransit, func() { source.follower.Apply(update) })
			}
			if source.follower.Behind() && random.IntN(8) == 0 {
				snapshot := source.snapshot()
				inTransit = append(inTransit, func() { _ = source.follower.Restore(snapshot) })
			}
			for len(inTransit) > 0 && random.IntN(5) < 3 {
				i := random.IntN(len(inTransit))
				inTransit[i]()
				inTransit = slices.Delete(inTransit, i, i+1)
			}
		}
		for _, deliver := range inTransit {
			deliver()
		}
		if source.follower.Observe(source.epoch, source.sequence); source.follower.Behind() {
			if err := source.follower.Restore(source.snapshot()); err != nil {
				t.Fatal(seed, err)
			}
		}
		for range 20 {
			requireTwin(t, tree, sources, randomChain(random))
		}
	}
}

func TestReorderedUpdatesNeedNoSnapshot(t *testing.T) {
	tree := NewTree()
	sources := newSources(tree, 1)
	s := sources[0]
	updates := []Update{s.store(chain(0, 0, 0)), s.store(chain(1)), s.cut(chain(0, 0)), s.store(chain(2)), s.store(chain(0, 1))}
	for _, i := range []int{0, 1, 3, 3} {
		s.follower.Apply(updates[i])
	}
	if !s.follower.Behind() {
		t.Fatal("the gap went unnoticed")
	}
	s.follower.Apply(updates[2])
	s.follower.Apply(updates[4])
	requireTwin(t, tree, sources, chain(0, 0, 0))
	requireTwin(t, tree, sources, chain(0, 1))
}

func TestALateUpdateOfAnEndedEpochIsIgnored(t *testing.T) {
	tree := NewTree()
	sources := newSources(tree, 1)
	s := sources[0]
	s.follower.Apply(s.store(chain(0, 0)))
	late := s.store(chain(1, 1))
	s.restart()
	s.follower.Observe(s.epoch, 0)
	s.follower.Apply(late)
	requireTwin(t, tree, sources, chain(0, 0))
	requireTwin(t, tree, sources, chain(1, 1))
}

func TestChangesThatDoNotFitAskForASnapshot(t *testing.T) {
	long := chain(make([]uint32, 40)...)
	for name, change := range map[string]Change{
		"an orphan":              {Depth: 32, Keys: long[32:]},
		"an unaligned depth":     {Depth: 1, Keys: long[1:]},
		"no keys":                {},
		"an unknown tier":        {Tier: 9, Keys: long},
		"removing what is not":   {Remove: true, Keys: chain(2, 2)},
		"removing from mid-run":  {Remove: true, Keys: long[:2]},
		"removing a shared root": {Remove: true, Keys: long[:3]},
	} {
		tree := NewTree()
		s := newSources(tree, 1)[0]
		s.follower.Apply(s.store(long[:3]))
		s.follower.Apply(s.store(chain(0, 1)))
		s.follower.Apply(s.update(change))
		overlaps := make([]Overlap, 1)
		if tree.Lookup(long, overlaps); !s.follower.Behind() || overlaps[0][Device] > 3 {
			t.Errorf("%s: behind is %v and the overlap %v", name, s.follower.Behind(), overlaps)
		}
	}
}

func TestLookupsSeeASnapshotWholeOrNotAtAll(t *testing.T) {
	tree := NewTree()
	follower, keys := tree.Follow(0), chain(make([]uint32, 96)...)
	restore := func(epoch uint64) {
		changes := []Change{{Keys: keys[:40]}, {Depth: 32, Keys: keys[32:70]}, {Depth: 64, Keys: keys[64:]}}
		if err := follower.Restore(Snapshot{Epoch: epoch, Sequence: 1, Changes: changes}); err != nil {
			t.Error(err)
		}
	}
	restore(1)
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		for epoch := range uint64(2000) {
			restore(2 + epoch)
		}
	})
	for range 20000 {
		var overlaps [1]Overlap
		if tree.Lookup(keys, overlaps[:]); overlaps[0][Device] != 96 {
			t.Fatalf("saw %d of 96 blocks", overlaps[0][Device])
		}
	}
}

func TestPredictionsMatchANaiveTwin(t *testing.T) {
	type flying struct {
		OpenPrompt
		column int
		keys   []block.Key
	}
	random := rand.New(rand.NewPCG(3, 3))
	var predictions Predictions
	var openPrompts []*flying
	for range 3000 {
		if len(openPrompts) > random.IntN(30) {
			i := random.IntN(len(openPrompts))
			predictions.RemoveOpen(&openPrompts[i].OpenPrompt)
			predictions.RemoveOpen(&openPrompts[i].OpenPrompt)
			openPrompts = slices.Delete(openPrompts, i, i+1)
		} else {
			f := &flying{column: random.IntN(3), keys: randomChain(random)}
			f.OpenPrompt = predictions.AddOpen(f.column, f.keys)
			openPrompts = append(openPrompts, f)
		}
		keys := randomChain(random)
		got, want, sharers := make([]Overlap, 3), make([]Overlap, 3), 0
		for _, f := range openPrompts {
			shared := 0
			for shared < min(len(keys), len(f.keys)) && keys[shared] == f.keys[shared] {
				shared++
			}
			want[f.column][Device] = max(want[f.column][Device], int32(shared))
			if shared == len(keys) {
				sharers++
			}
		}
		if predictions.InFlight(keys, got); !slices.Equal(got, want) || predictions.Sharers(keys) != sharers {
			t.Fatalf("overlaps %v and %d sharers, want %v and %d", got, predictions.Sharers(keys), want, sharers)
		}
	}
	for _, f := range openPrompts {
		predictions.RemoveOpen(&f.OpenPrompt)
	}
	requireEmpty(t, &predictions.inFlight)
}

func TestRememberedPromptsAreBoundedBySizeAndAge(t *testing.T) {
	var predictions Predictions
	remembered := func(tokens ...uint32) int32 {
		var overlaps [1]Overlap
		predictions.Remembered(chain(tokens...), overlaps[:])
		return overlaps[0][Device]
	}
	start := time.Unix(0, 0)
	predictions.Remember(0, chain(7, 7, 1, 1), start.Add(time.Second), 6)
	predictions.Remember(0, chain(7, 7, 2, 2), start.Add(2*time.Second), 6)
	predictions.Remember(0, chain(7, 7, 3, 3), start.Add(3*time.Second), 6)
	if oldest, newer := remembered(7, 7, 1, 1), remembered(7, 7, 2, 2); oldest != 2 || newer != 4 {
		t.Fatalf("over capacity, the oldest keeps %d blocks and the next %d, want 2 and 4", oldest, newer)
	}
	predictions.Expire(0, start.Add(2*time.Second))
	if expired, live := remembered(7, 7, 2, 2), remembered(7, 7, 3, 3); expired != 2 || live != 4 {
		t.Fatalf("an expired prompt keeps %d blocks and a live one %d, want 2 and 4", expired, live)
	}
	predictions.Expire(0, start.Add(time.Hour))
	requireEmpty(t, &predictions.remembered)
}

// fleetOf128 gives every worker a shared 2,000-token system prompt and 50 conversations of 8,000 tokens.
func fleetOf128() (*Tree, [][]block.Key) {
	random, tree := rand.New(rand.NewPCG(1, 2)), NewTree()
	var prompts [][]block.Key
	for column := range 128 {
		update := Update{Epoch: 1, Sequence: 1}
		for range 50 {
			tokens := make([]uint32, 8000)
			for i := 2000; i < len(tokens); i += 16 {
				tokens[i] = random.Uint32()
			}
			keys := block.NewScope("m", "", "").AppendKeys(nil, tokens, 16)
			prompts = append(prompts, keys)
			update.Changes = append(update.Changes, Change{Keys: keys})
		}
		tree.Follow(column).Apply(update)
	}
	return tree, prompts
}

func TestLookupAllocatesNothing(t *testing.T) {
	tree, prompts := fleetOf128()
	overlaps := make([]Overlap, 128)
	if allocations := testing.AllocsPerRun(20, func() { tree.Lookup(prompts[0], overlaps) }); allocations != 0 {
		t.Errorf("a lookup allocates %v times", allocations)
	}
	if overlaps[0][Device] != 500 || overlaps[127][Device] != 125 {
		t.Errorf("overlaps are %v and %v, want 500 and 125 blocks", overlaps[0], overlaps[127])
	}
}

func BenchmarkLookup8000TokensAmong128Workers(b *testing.B) {
	tree, prompts := fleetOf128()
	overlaps := make([]Overlap, 128)
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		clear(overlaps)
		tree.Lookup(prompts[i*61%len(prompts)], overlaps)
	}
}
