package mirror

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

// twin is the naive mirror: it counts copies in a map, and walks a prompt to find its overlap.
type twin struct {
	copies map[uint64]*[index.Tiers]int
	used   [index.Tiers]bool
}

func newTwin() twin {
	return twin{copies: map[uint64]*[index.Tiers]int{}, used: [index.Tiers]bool{true}}
}

// Every block has two hashes, as when an engine hashes the token after it too.
func hashOf(key block.Key, variant int) uint64 { return uint64(key)>>1<<1 | uint64(variant) }

func (w *twin) apply(event *engine.Event) {
	for _, hash := range event.Hashes {
		held := w.copies[hash]
		if held == nil {
			held = new([index.Tiers]int)
			w.copies[hash] = held
		}
		switch event.Kind {
		case engine.Removed:
			held[event.Medium] = max(0, held[event.Medium]-1)
		case engine.Dropped:
			clear(held[:])
		case engine.Moved:
			clear(held[:])
			fallthrough
		default:
			if w.used[event.Medium] = true; event.Medium == engine.GPU || held[event.Medium] == 0 {
				held[event.Medium]++
			}
		}
	}
	if event.Kind == engine.Cleared {
		for _, held := range w.copies {
			held[engine.GPU] = 0
		}
	}
	if event.Kind == engine.ClearedAll {
		*w = newTwin()
	}
}

// holder returns a hash of key that is held in a tier.
func (w *twin) holder(key block.Key, tier int) (uint64, bool) {
	for variant := range 2 {
		if held := w.copies[hashOf(key, variant)]; held != nil && slices.Max(held[:tier+1]) > 0 {
			return hashOf(key, variant), true
		}
	}
	return 0, false
}

func (w *twin) overlap(keys []block.Key) (overlap index.Overlap) {
	for tier, used := range w.used {
		for _, key := range keys {
			if _, held := w.holder(key, tier); !held || !used {
				break
			}
			overlap[tier]++
		}
	}
	return overlap
}

type prompt struct {
	salt   string
	tokens []uint32
	keys   []block.Key
}

// branchingPrompts share prefixes that end on, before and after the index's anchors and the ends of runs.
func branchingPrompts(random *rand.Rand) []prompt {
	prompts := []prompt{{salt: ""}, {salt: "s"}}
	for len(prompts) < 12 {
		p := prompts[random.IntN(len(prompts))]
		p.tokens = slices.Clone(p.tokens[:size*random.IntN(len(p.keys)+1)])
		for range size * (1 + random.IntN(maxRun+16)) {
			p.tokens = append(p.tokens, random.Uint32())
		}
		p.keys = block.NewScope(model, "", p.salt).AppendKeys(nil, p.tokens, size)
		prompts = append(prompts, p)
	}
	return prompts[2:]
}

func randomEvent(random *rand.Rand, w *twin, p prompt, media, aliasOneIn int) engine.Event {
	from := random.IntN(len(p.keys))
	event := engine.Event{Medium: engine.Medium(max(0, random.IntN(media+2)-2))}
	switch roll := random.IntN(400); {
	case roll < 2:
		return engine.Event{Kind: engine.Cleared + engine.Kind(roll)}
	case roll < 160:
		for ; from > 0; from-- {
			if event.Parent, event.HasParent = w.holder(p.keys[from-1], int(index.Disk)); event.HasParent {
				break
			}
		}
		end := from + 1 + random.IntN(len(p.keys)-from)
		event.Tokens, event.BlockSize, event.Salt = p.tokens[from*size:end*size], size, p.salt
		if len(w.copies) == 0 {
			event.Medium = engine.GPU // only the GPU's stores tell the block size
		}
		for _, key := range p.keys[from:end] {
			event.Hashes = append(event.Hashes, hashOf(key, random.IntN(aliasOneIn)/(aliasOneIn-1)))
		}
		return event
	case roll < 260:
		event.Kind = engine.Removed
	case roll < 340:
		event.Kind = engine.Dropped
	case roll < 370:
		event.Kind = engine.Moved
	}
	for _, key := range slices.Backward(p.keys[from:min(len(p.keys), from+1<<random.IntN(8))]) {
		if hash, held := w.holder(key, int(index.Disk)); held {
			event.Hashes = append(event.Hashes, hash)
		}
	}
	if random.IntN(3) == 0 {
		slices.Reverse(event.Hashes)
	}
	return event
}

func TestTheMirrorAgreesWithItsNaiveTwin(t *testing.T) {
	for seed := range uint64(45) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			r, w, prompts := newRig(t, Config{}), newTwin(), branchingPrompts(random)
			for step := range 300 {
				event := randomEvent(random, &w, prompts[random.IntN(len(prompts))], 1+int(seed%3), []int{8, 200}[seed%2])
				w.apply(&event)
				r.Apply(&event)
				if random.IntN(3) > 0 {
					continue
				}
				r.flush()
				trees := []*index.Tree{r.tree}
				if step%10 == 0 {
					trees = append(trees, r.fromSnapshot())
					r.reload(&w)
				}
				for _, p := range prompts {
					for i, tree := range trees {
						if got, want := overlap(tree, p.keys), w.overlap(p.keys); got != want {
							t.Fatalf("step %d, tree %d: overlap %v, want %v", step, i, got, want)
						}
					}
				}
			}
			r.Apply(&engine.Event{Kind: engine.Dropped, Hashes: slices.Collect(maps.Keys(w.copies))})
			if r.flush(); r.Handles() != 0 || r.forest.nodes.used+len(r.forest.forks)+len(r.forest.aliases) != 0 || r.forest.nodes.at(root).child != root || r.tree.Nodes() != 0 {
				t.Fatalf("%d handles, %d forks and %d runs are left", r.Handles(), len(r.forest.forks), r.tree.Nodes())
			}
		})
	}
}

func (r *rig) fromSnapshot() *index.Tree {
	tree := index.NewTree()
	if err := tree.Follow(0).Restore(index.Snapshot{Epoch: 1, Sequence: 1, Changes: r.Snapshot()}); err != nil {
		r.Fatal(err)
	}
	return tree
}

// reload replaces the mirror by its own encoding, if that would forget no tier that has emptied.
func (r *rig) reload(w *twin) {
	restored, err := Restore(r.config, r.Append(nil))
	if err != nil {
		r.Fatal(err)
	}
	if restored.forest.used == r.forest.used && len(w.copies) > 0 {
		r.Mirror = restored
		r.flush()
	}
}

// FuzzRestore has no checksum in its way, so it reaches the structure behind a checkpoint's.
func FuzzRestore(f *testing.F) {
	r := newRig(f, Config{})
	f.Add(r.Append(nil))
	r.apply(Applied, stored(0, 5))
	r.apply(Applied, about(engine.Stored, engine.CPU, 0, 2))
	r.apply(Applied, about(engine.Removed, engine.GPU, 3, 4))
	r.apply(Orphaned, engine.Event{Hashes: []uint64{1}, Tokens: make([]uint32, size), BlockSize: size, Origin: engine.Unknown})
	r.flush()
	f.Add(r.Append(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		restored, err := Restore(Config{Model: model, MaxBlocks: 1000}, data)
		if err != nil {
			return
		}
		r := newRig(t, Config{})
		r.Mirror = restored
		r.flush()
		r.fromSnapshot()
		everything := engine.Event{Kind: engine.Dropped, Group: r.layout.group}
		for at := range r.forest.handles.all() {
			everything.Hashes = append(everything.Hashes, r.forest.handles.hashOf(at))
		}
		r.Apply(&everything)
		if r.flush(); r.Handles() != 0 || r.tree.Nodes() != 0 || r.Unexplained() {
			t.Fatalf("%d handles and %d runs are left", r.Handles(), r.tree.Nodes())
		}
	})
}
