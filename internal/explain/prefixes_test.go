package explain

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
)

var testScope = block.NewScope("m", "", "")

// branchingPrompt is over two tokens, so that prompts fork everywhere.
func branchingPrompt(random *rand.Rand) []block.Key {
	tokens := make([]uint32, 1+random.IntN(12))
	for i := range tokens {
		tokens[i] = random.Uint32N(2)
	}
	return testScope.AppendKeys(nil, tokens, 1)
}

func TestPrefixesAgreeWithAListOfAllPrompts(t *testing.T) {
	for seed := range uint64(30) {
		random, p := rand.New(rand.NewPCG(seed, 0)), newPrefixes(1<<20)
		var earlier [][]block.Key
		for range 100 {
			keys := branchingPrompt(random)
			var want match
			for _, other := range earlier {
				shared := 0
				for shared < min(len(keys), len(other)) && keys[shared] == other[shared] {
					shared++
				}
				forks := shared > 0 && shared < min(len(keys), len(other))
				if shared >= want.keys {
					want = match{keys: shared, forks: forks || shared == want.keys && want.forks}
				}
			}
			if got := p.visit(keys, time.Time{}, &sighting{}); got.keys != want.keys || got.forks != want.forks {
				t.Fatalf("seed %d, after %d prompts: got %+v, want %+v", seed, len(earlier), got, want)
			}
			earlier = append(earlier, keys)
		}
	}
}

func TestPrefixesKeepWhatIsUsedAndStayBounded(t *testing.T) {
	const capacity = 2000
	p := newPrefixes(capacity)
	visit := func(tokens ...[]uint32) int {
		return p.visit(testScope.AppendKeys(nil, slices.Concat(tokens...), 1), time.Time{}, &sighting{}).keys
	}
	opening := slices.Repeat([]uint32{1}, 50)
	visit(opening, []uint32{2, 2})
	visit([]uint32{3, 3})
	for i := range uint32(500) {
		if seen := visit(opening, slices.Repeat([]uint32{10 + i}, 30)); seen != 50 || p.weight > capacity {
			t.Fatalf("prompt %d: %d keys were seen, and the weight is %d", i, seen, p.weight)
		}
	}
	if seen := visit([]uint32{3, 3}); seen != 0 || len(p.runs) > capacity/runOverhead {
		t.Errorf("%d keys of a cold prompt are kept, among %d runs", seen, len(p.runs))
	}
}

func TestAPromptThatWasStillInFlightDoesNotCountAsSeen(t *testing.T) {
	p, start, keys := newPrefixes(1000), time.Now(), testScope.AppendKeys(nil, []uint32{1, 2, 3}, 1)
	p.visit(keys, start, &sighting{at: start.Add(time.Second), worker: "a"})
	if got := p.visit(keys, start, &sighting{at: start.Add(2 * time.Second), worker: "b"}); got.keys != 0 {
		t.Errorf("a request that began before the first had ended got %+v", got)
	}
	if got := p.visit(keys, start.Add(3*time.Second), &sighting{}); got.keys != 3 || got.by.worker != "b" {
		t.Errorf("a later one got %+v", got)
	}
}
