package router

import (
	"math"
	"slices"
	"testing"

	"github.com/kvrouter/kvrouter/internal/worker"
)

func TestDrawsFollowTheWeightsAndMoveOnlyTowardASideThatGains(t *testing.T) {
	const draws = 20_000
	var sides Sides
	onCanary := map[uint64]bool{}
	for _, percent := range []float64{0, 1, 10, 50, 99, 100} {
		count := 0.0
		for draw := range uint64(draws) {
			i, _ := sides.choose(&conversation{draw: draw}, "a", []option{{id: "one", weight: 100 - percent}, {id: "two", weight: percent}})
			if onCanary[draw] && i == 0 {
				t.Fatalf("draw %d left the canary when that rose to %v%%", draw, percent)
			}
			onCanary[draw], count = i == 1, count+float64(i)
		}
		if want := draws * percent / 100; math.Abs(count-want) > 4*math.Sqrt(want*(1-percent/100)) {
			t.Errorf("%v%% got %v of %d", percent, count, draws)
		}
	}
}

func TestASharedPrefixThatWasSentAloneDoesNotDecideForAll(t *testing.T) {
	var memory sideMemory
	send := func(ids ...uint32) (inherited bool) {
		c := conversationOf(&Request{TokenIDs: append(slices.Repeat([]uint32{7}, 100), ids...)})
		_, inherited = memory.find(c, 1)
		for _, note := range memory.notesOf(c, 1, 2) {
			memory.put(note)
		}
		return inherited
	}
	for i := range uint32(3 * maxHeirs) {
		if send() || send(i) != (i < maxHeirs) || !send(i, 1) || !send(i, 1) {
			t.Errorf("conversation %d is not told from the prefix, or its later turn is not known", i)
		}
	}
}

func TestWeightsDifferByTheirRootOrElseByTheEnginesNames(t *testing.T) {
	info := func(root string, given bool, aliases ...string) weights {
		return weightsOf(&worker.Info{Model: "m", Tokenizer: root, NamedByOperator: given, Aliases: aliases})
	}
	for name, c := range map[string]struct {
		before, after weights
		differ        bool
	}{
		"another root":             {info("Qwen/Qwen3-8B", false), info("Qwen/Qwen3-4B", false), true},
		"renamed":                  {info("Qwen/Qwen3-8B", true, "x"), info("Qwen/Qwen3-8B", true, "y"), false},
		"one more name":            {info("/model", false), info("/model", false, "y"), false},
		"another in the same path": {info("/model", false), info("/model", true, "y"), true},
	} {
		if c.before.differ(c.after) != c.differ {
			t.Errorf("%s: differ is not %t", name, c.differ)
		}
	}
}
