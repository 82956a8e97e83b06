package mirror

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/index"
)

// inWindow is an event of group 1, which a hit needs for its last three blocks.
func inWindow(kind engine.Kind, from, end int) engine.Event {
	event := about(kind, engine.GPU, from, end)
	event.Group, event.Sparse, event.Lookback, event.BlockSize = 1, true, 2*size+1, size
	return event
}

func (r *rig) expectHit(blocks, want int) {
	r.Helper()
	r.flush()
	if got := r.follower.HitEnd(index.Device, plain[:blocks]); got != want || !r.follower.Windowed() {
		r.Fatalf("a prompt that shares %d blocks hits %d, want %d", blocks, got, want)
	}
}

func TestAHitEndsOnlyAfterAWholeWindow(t *testing.T) {
	r := newRig(t, Config{})
	r.apply(Noted, inWindow(engine.Stored, 0, 0))
	r.apply(Applied, stored(0, 12))
	r.expectHit(12, 0)
	r.apply(Noted, inWindow(engine.Stored, 7, 10))
	r.expectHit(12, 10)
	r.expectHit(9, 0)
	r.apply(Noted, inWindow(engine.Stored, 0, 2)) // the start of a prompt has less to look back on
	r.expectHit(9, 2)
	r.apply(Noted, inWindow(engine.Removed, 7, 8))
	r.expectHit(12, 2)
	if r.expect(plain, 12); r.UpperBound() {
		t.Error("every group is followed")
	}
}

func TestAGroupThatCannotBeFollowedMakesAnUpperBound(t *testing.T) {
	narrow, smaller := stored(0, 2), inWindow(engine.Stored, 0, 2)
	narrow.Group, narrow.Window, smaller.BlockSize = 1, 8, size/2
	for name, event := range map[string]engine.Event{"no rule": {Group: 1, Sparse: true}, "narrower": narrow, "smaller blocks": smaller} {
		for _, order := range [][]engine.Event{{event, stored(0, 4)}, {stored(0, 4), event}} {
			r := newRig(t, Config{})
			r.Apply(&order[0])
			r.Apply(&order[1])
			if r.expect(plain, 4); !r.UpperBound() {
				t.Errorf("%s: the mirror takes itself for exact", name)
			}
		}
	}
}

func TestOffloadedBlocksMayComeBeforeTheirTokens(t *testing.T) {
	r := newRig(t, Config{})
	r.apply(Noted, about(engine.Stored, engine.CPU, 0, 3)) // the engine's very first event
	r.apply(Applied, stored(0, 1))
	r.apply(Noted, about(engine.Stored, engine.CPU, 3, 6))
	r.apply(Applied, about(engine.Removed, engine.CPU, 5, 6))
	r.apply(Applied, engine.Event{Kind: engine.Cleared})
	r.flush()
	r.reopen()
	r.apply(Applied, stored(1, 8))
	r.apply(Applied, about(engine.Removed, engine.GPU, 1, 8))
	r.expect(plain, 0, 5)
	if r.apply(Applied, about(engine.Removed, engine.CPU, 0, 5)); r.layout.findGroup(0).blocks.used != 0 {
		t.Error("placed blocks still wait")
	}
	r.expect(plain, 0, 0)
}

func TestBlocksKnownByHashAreBounded(t *testing.T) {
	r := newRig(t, Config{MaxBlocks: 10})
	r.apply(Applied, stored(0, 2))
	for i := 10; i < 100; i++ {
		r.apply(Noted, about(engine.Stored, engine.CPU, i, i+1))
	}
	if r.expect(plain, 2, 2); r.layout.findGroup(0).blocks.used > 10 {
		t.Errorf("%d blocks wait", r.layout.findGroup(0).blocks.used)
	}
	r.apply(Overflowed, inWindow(engine.Stored, 0, 11))
}

// The first release kept no window blocks, so following their group now would undercount in silence.
func TestAHybridModelFromFormat1StaysAnUpperBound(t *testing.T) {
	const ambiguous, group, window, otherGroups, otherGroup, nodes = 0, 0, 0, 1, 1, 0
	restored, err := Restore(Config{Model: model}, FromFormat1([]byte{ambiguous, size, group, window, otherGroups, otherGroup, nodes}))
	if err != nil {
		t.Fatal(err)
	}
	r := newRig(t, Config{})
	r.Mirror = restored
	r.apply(Applied, stored(0, 8))
	r.apply(Skipped, inWindow(engine.Stored, 5, 8))
	if r.expect(plain, 8); !r.UpperBound() || r.follower.Windowed() {
		t.Error("the window group is followed")
	}
}

// reopen replaces the mirror by its own encoding.
func (r *rig) reopen() {
	restored, err := Restore(r.config, r.Append(nil))
	if err != nil {
		r.Fatal(err)
	}
	r.Mirror = restored
}

// naiveWindow is a window group as a map, with vLLM's rule in its plainest form.
type naiveWindow struct {
	twin
	lookback, stride int
}

func (w *naiveWindow) serves(keys []block.Key, tier int) bool {
	for end := len(keys); end > 0 && (len(keys)-end)*size < w.lookback; end -= w.stride {
		if _, held := w.holder(keys[end-1], tier); !held || end%w.stride != 0 {
			return false
		}
	}
	return true
}

// randomHybridEvent is about a stretch of a prompt, in the full group 0 or in a window group.
func randomHybridEvent(random *rand.Rand, p prompt, windows []*naiveWindow, offloads bool) engine.Event {
	from, event := random.IntN(len(p.keys)), engine.Event{Group: random.IntN(1 + len(windows)), BlockSize: size}
	end := min(len(p.keys), from+1+random.IntN(24))
	switch roll := random.IntN(200); {
	case roll == 0:
		return engine.Event{Kind: engine.Cleared}
	case roll < 50:
		event.Kind, end = engine.Dropped, min(end, from+3)
	case roll < 70:
		event.Kind = engine.Removed
	case event.Group == 0:
		from, event.Tokens, event.Salt = 0, p.tokens[:end*size], p.salt
	case offloads && roll < 110:
		event.Medium = engine.CPU
	default:
		w := windows[event.Group-1]
		event.Sparse, event.Lookback, event.BlockSize = true, w.lookback, w.stride*size
	}
	for _, key := range p.keys[from:end] {
		event.Hashes = append(event.Hashes, hashOf(key, 0))
	}
	return event
}

func TestHitPointsAgreeWithTheNaiveRule(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random, r, full := rand.New(rand.NewPCG(seed, 1)), newRig(t, Config{}), newTwin()
			prompts, hits := branchingPrompts(random), 0
			windows := []*naiveWindow{{newTwin(), 1 + random.IntN(5*size), 1}, {newTwin(), 1 + random.IntN(3*size), 1 + int(seed%2)}}
			for i, w := range windows {
				r.Apply(&engine.Event{Group: 1 + i, Sparse: true, Lookback: w.lookback, BlockSize: w.stride * size})
			}
			r.Apply(&engine.Event{Hashes: []uint64{1}, Tokens: make([]uint32, size), BlockSize: size})
			for step := range 300 {
				event := randomHybridEvent(random, prompts[random.IntN(len(prompts))], windows, seed%3 > 0)
				r.Apply(&event)
				for group, w := range []*twin{&full, &windows[0].twin, &windows[1].twin} {
					if group == event.Group || event.Kind == engine.Cleared {
						w.apply(&event)
					}
				}
				if random.IntN(5) > 0 {
					continue
				}
				r.flush()
				follower := r.follower
				switch step % 4 {
				case 0:
					follower = index.NewTree().Follow(0)
					if err := follower.Restore(index.Snapshot{Epoch: 1, Sequence: 1, Changes: splitAndJoin(r.Snapshot())}); err != nil {
						t.Fatal(err)
					}
				case 1:
					r.reopen()
					r.flush()
				}
				for _, p := range prompts {
					for tier, held := range overlap(r.tree, p.keys) {
						want := random.IntN(int(held) + 1)
						got := follower.HitEnd(index.Tier(tier), p.keys[:want])
						for !windows[0].serves(p.keys[:want], tier) || !windows[1].serves(p.keys[:want], tier) {
							want--
						}
						if hits += got; got != want {
							t.Fatalf("step %d, tier %d: the hit ends at %d, want %d", step, tier, got, want)
						}
					}
				}
			}
			if hits == 0 {
				t.Error("nothing ever hit")
			}
		})
	}
}

func splitAndJoin(changes []index.Change) (joined []index.Change) {
	for part := range index.Split(changes, 0) {
		joined = slices.Concat(joined, part)
	}
	return joined
}

// BenchmarkHybridChurn is BenchmarkChurn with five window groups that keep the last 64 blocks of each prompt.
func BenchmarkHybridChurn(b *testing.B) {
	const blocks, window = 128, 64
	c, n := newChurn(blocks, 27_000/blocks), 0
	b.ReportAllocs()
	for ; b.Loop(); n++ {
		c.step(n)
		for group := 1; group <= 5; group++ {
			c.Apply(&engine.Event{Kind: engine.Removed, Group: group, Hashes: c.remove.Hashes[:window]})
			c.Apply(&engine.Event{Group: group, Hashes: c.store.Hashes[blocks-window:], BlockSize: 16, Sparse: true, Lookback: window * 16})
		}
	}
	b.ReportMetric(float64(2*blocks*n)/b.Elapsed().Seconds(), "blocks/s")
}
