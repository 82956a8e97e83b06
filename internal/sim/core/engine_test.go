package core

import (
	"errors"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"
)

func count(from, n int) []uint32 {
	tokens := make([]uint32, n)
	for i := range tokens {
		tokens[i] = uint32(from + i)
	}
	return tokens
}

// bench drives an engine and keeps all that it puts out.
type bench struct {
	*Engine
	t   testing.TB
	now time.Duration
	Output
}

func newBench(t testing.TB, config Config) *bench { return &bench{Engine: New(config), t: t} }

func (b *bench) submit(request Request) {
	b.t.Helper()
	if err := b.Submit(b.now, request); err != nil {
		b.t.Fatal(err)
	}
}

func (b *bench) advance(now time.Duration) {
	b.now = max(b.now, now)
	out := b.Advance(b.now)
	b.Progress = append(b.Progress, out.Progress...)
	b.Batches = append(b.Batches, out.Batches...)
}

func (b *bench) finish() {
	for next, ok := b.Next(); ok; next, ok = b.Next() {
		b.advance(next)
	}
}

// serve runs a prompt to its end and returns its cached tokens.
func (b *bench) serve(prompt Prompt, output int) int {
	b.submit(Request{Prompt: prompt, OutputTokens: output})
	b.finish()
	return b.Progress[len(b.Progress)-1].CachedTokens
}

func TestStepsTakeWhatTheModelSays(t *testing.T) {
	b := newBench(t, Config{})
	b.serve(Prompt{Tokens: count(0, 10_000)}, 3)
	// Two chunks: 2 x 6 ms + 10,000 x 25 us + 10,000^2 / 2 x 1.2 ns.
	first := 322 * time.Millisecond
	// Two decode steps, over contexts of 10,000 and 10,001 tokens.
	last := first + 2*6025*time.Microsecond + 20_001*48
	if len(b.Progress) != 2 || (b.Progress[0].At-first).Abs() > 2 || (b.Progress[1].At-last).Abs() > 2 {
		t.Errorf("got %+v, want tokens at %v and %v", b.Progress, first, last)
	}
	if len(b.Batches) != 2 || len(b.Batches[0].Events[0].Hashes) != 512 || b.Batches[1].Events[0].Start != 512 {
		t.Errorf("want a store for each chunk, got %d batches", len(b.Batches))
	}
}

func TestReceivedTokensAreStoredAndNotComputed(t *testing.T) {
	b, prompt := newBench(t, Config{}), Prompt{Tokens: count(0, 10_000)}
	b.submit(Request{Prompt: prompt, OutputTokens: 1, Received: 10_000})
	b.finish()
	if first := b.Progress[0]; first.At > 7*time.Millisecond || first.CachedTokens != 9999 || b.Held(prompt) != 625 {
		t.Errorf("got %+v, and %d blocks are held", first, b.Held(prompt))
	}
}

func TestHitsAreWholeBlocksAndNeverTheLastToken(t *testing.T) {
	for length, want := range map[int]int{1: 0, 16: 0, 17: 16, 32: 16, 47: 32} {
		b := newBench(t, Config{})
		prompt := Prompt{Tokens: count(0, length)}
		cold, asked, warm := b.serve(prompt, 1), b.Cached(prompt), b.serve(prompt, 1)
		if cold != 0 || asked != want || warm != want {
			t.Errorf("%d tokens: cached %d, then %d and %d; want 0, then %d", length, cold, asked, warm, want)
		}
	}
}

func TestARecomputedBlockIsASecondCopyExceptInARadixTree(t *testing.T) {
	for radix, want := range map[bool]int{false: 3, true: 2} {
		b := newBench(t, Config{Rules: Rules{Radix: radix}})
		b.serve(Prompt{Tokens: count(0, 32)}, 1)
		b.serve(Prompt{Tokens: count(0, 32)}, 1)
		if got := b.Stats().CachedBlocks; got != want {
			t.Errorf("radix %v: %d blocks, want %d", radix, got, want)
		}
	}
}

func TestGeneratedTokensAreCachedButForTheLast(t *testing.T) {
	for output, want := range map[int]int{28: 32, 29: 48} {
		b := newBench(t, Config{})
		b.serve(Prompt{Tokens: count(0, 20+output), Length: 20}, output)
		if got := b.Cached(Prompt{Tokens: count(0, 100)}); got != want {
			t.Errorf("%d generated: %d cached, want %d", output, got, want)
		}
	}
}

func TestEachScopeAndImageHasItsOwnBlocks(t *testing.T) {
	b := newBench(t, Config{})
	for _, scope := range []Scope{{}, {Salt: "x"}, {Adapter: "x"}, {Adapter: "x", Salt: "x"}, {Adapter: "x", Version: "2"}} {
		prompt := Prompt{Scope: scope, Tokens: count(0, 70)}
		if cold, warm := b.serve(prompt, 1), b.serve(prompt, 1); cold != 0 || warm != 64 {
			t.Errorf("%+v: cached %d then %d, want 0 then 64", scope, cold, warm)
		}
	}
	if got := b.Cached(Prompt{Tokens: count(0, 70), Media: []Media{{"cat", 40, 8}}}); got != 32 {
		t.Errorf("with an image at token 40: %d cached, want 32", got)
	}
}

func TestEvictionTakesTheTailOfTheOldestChain(t *testing.T) {
	b := newBench(t, Config{CacheTokens: 8 * 16})
	old, recent := Prompt{Tokens: count(0, 64)}, Prompt{Tokens: count(100, 64)}
	b.serve(old, 1)
	b.serve(recent, 1)
	b.serve(Prompt{Tokens: count(200, 48)}, 1)
	if b.Held(old) != 1 || b.Held(recent) != 4 {
		t.Errorf("held %d and %d blocks, want 1 and 4", b.Held(old), b.Held(recent))
	}
}

func TestTheHostTierServesEvictedBlocks(t *testing.T) {
	for _, rules := range []Rules{{}, {Radix: true, MoveToHost: true}} {
		b := newBench(t, Config{CacheTokens: 80, HostTokens: 1000, Rules: rules})
		prompt := Prompt{Tokens: count(0, 70)}
		b.serve(prompt, 1)
		b.serve(Prompt{Tokens: count(100, 80)}, 1)
		if held, cached := b.Held(prompt), b.serve(prompt, 1); held != 0 || cached != 64 || b.Held(prompt) != 4 {
			t.Errorf("%+v: %d blocks on the device and %d tokens cached, want 0 and 64", rules, held, cached)
		}
	}
}

func TestRulesChangeWhereAHitEnds(t *testing.T) {
	for _, c := range []struct {
		rules        Rules
		shared, want int
	}{
		{Rules{}, 32, 32},
		{Rules{Lookahead: true}, 32, 16},
		{Rules{Lookahead: true}, 33, 32},
		{Rules{PartialBlocks: true}, 40, 32},
		{Rules{PartialBlocks: true, PartialReuse: true}, 38, 38},
	} {
		b := newBench(t, Config{Rules: c.rules})
		b.serve(Prompt{Tokens: count(0, 40)}, 1)
		if got := b.serve(Prompt{Tokens: append(count(0, c.shared), count(900, 20)...)}, 1); got != c.want {
			t.Errorf("%+v sharing %d: %d cached, want %d", c.rules, c.shared, got, c.want)
		}
	}
}

func TestATraceMayGiveOneIDForEachBlock(t *testing.T) {
	b := newBench(t, Config{BlockSize: 512, IDPerBlock: true})
	b.serve(Prompt{Tokens: []uint32{7, 8, 9}, Length: 1100}, 900)
	if got := b.serve(Prompt{Tokens: []uint32{7, 8, 9, 10}, Length: 2000}, 1); got != 1024 {
		t.Errorf("%d cached, want the two full blocks", got)
	}
	if got := b.Batches[0].Events[0].Tokens; !slices.Equal(got, []uint32{7, 8}) {
		t.Errorf("the store carries %v, want 7 and 8", got)
	}
}

func TestAnAdapterWaitsForASlotAndReplacesTheLeastRecentlyUsed(t *testing.T) {
	b := newBench(t, Config{AdapterSlots: 2})
	for id, r := range []struct {
		adapter string
		output  int
	}{{"a", 50}, {"b", 10}, {"c", 5}, {"", 1}} {
		b.submit(Request{ID: uint64(id), Prompt: Prompt{Scope: Scope{Adapter: r.adapter}, Tokens: count(0, 5)}, OutputTokens: r.output})
	}
	b.finish()
	var order []uint64
	for _, p := range b.Progress {
		if p.Done {
			order = append(order, p.ID)
		}
	}
	resident := b.slots.resident
	if !slices.Equal(order, []uint64{3, 1, 2, 0}) || !slices.Equal(resident, []slot{{adapter: "c"}, {adapter: "a"}}) || b.Stats().AdapterLoads != 3 {
		t.Errorf("finished %v with %v resident after %d loads", order, resident, b.Stats().AdapterLoads)
	}
}

func TestResetWaitsForRunningRequests(t *testing.T) {
	b := newBench(t, Config{})
	prompt := Prompt{Tokens: count(0, 40)}
	b.submit(Request{ID: 1, Prompt: prompt, OutputTokens: 100})
	if b.Reset(0) || !b.Abort(0, 1) || b.Abort(0, 1) || b.Cached(prompt) != 32 || !b.Reset(time.Second) {
		t.Fatal("want a refusal, one abort that keeps the cache, and then a reset")
	}
	b.Publish(time.Second)
	b.finish()
	if last := b.Batches[len(b.Batches)-1]; last.Events[0].Kind != Cleared || b.Cached(prompt) != 0 {
		t.Errorf("after the reset: %+v", last)
	}
}

func TestRequestsThatCanNeverRunAreRefused(t *testing.T) {
	e := New(Config{CacheTokens: 64})
	if err := e.Submit(0, Request{}); !errors.Is(err, errEmptyPrompt) {
		t.Errorf("empty: %v", err)
	}
	if err := e.Submit(0, Request{Prompt: Prompt{Tokens: count(0, 60)}, OutputTokens: 6}); !errors.Is(err, errTooLong) {
		t.Errorf("too long: %v", err)
	}
}

// churn runs seeded traffic with shared prefixes and aborts through a small engine.
func churn(t *testing.T, seed uint64, everyToken bool) *bench {
	r := rand.New(rand.NewPCG(seed, 0))
	rules := []Rules{{}, {Radix: true, Lookahead: true}, {Radix: true, PartialBlocks: true, PartialReuse: true, MoveToHost: true}}
	b := newBench(t, Config{
		BlockSize: 1 + r.IntN(5), CacheTokens: 150, HostTokens: 60 * r.IntN(3), StepTokens: 24, MaxSequences: 5,
		AdapterSlots: 1, Rules: rules[seed%3], EveryToken: everyToken,
	})
	for id := range uint64(80) {
		tokens := append(count(100*r.IntN(3), 1+r.IntN(30)), count(1000*r.IntN(3), r.IntN(30))...)
		prompt := Prompt{Scope: Scope{Adapter: []string{"", "", "a", "b"}[r.IntN(4)]}, Tokens: tokens, Length: 1 + r.IntN(len(tokens))}
		b.now += time.Duration(r.IntN(80)) * time.Millisecond
		b.submit(Request{ID: id, Prompt: prompt, OutputTokens: 1 + r.IntN(25), SkipCache: r.IntN(20) == 0})
		if r.IntN(4) == 0 {
			b.now += time.Duration(r.IntN(20)) * time.Millisecond
			b.Abort(b.now, id-uint64(r.IntN(3)))
		}
	}
	b.finish()
	return b
}

func TestSkippingStepsChangesNothing(t *testing.T) {
	for seed := range uint64(24) {
		fast, slow := churn(t, seed, false), churn(t, seed, true)
		slow.Progress = slices.DeleteFunc(slow.Progress, func(p Progress) bool { return p.Generated > 1 && !p.Done })
		if !reflect.DeepEqual(fast.Output, slow.Output) || fast.Stats() != slow.Stats() {
			t.Fatalf("seed %d: the runs differ: %+v and %+v", seed, fast.Stats(), slow.Stats())
		}
	}
}

func TestEventsAddUpToTheCacheAndNothingStaysHeld(t *testing.T) {
	for seed := range uint64(24) {
		b := churn(t, seed, false)
		copies := [2]map[uint64]int{{}, {}}
		for _, batch := range b.Batches {
			for _, event := range batch.Events {
				if event.Kind == Stored && event.Start > 0 && copies[Device][event.Parent] == 0 {
					t.Fatalf("seed %d: a store whose parent is not held", seed)
				}
				for _, hash := range event.Hashes {
					copies[event.Tier][hash] += map[Kind]int{Stored: 1, Moved: 1, Removed: -1}[event.Kind]
					if event.Kind == Moved {
						copies[1-event.Tier][hash]--
					}
				}
			}
		}
		for tier, p := range []*pool{b.cache.device, b.cache.host} {
			for _, block := range p.blocks {
				if block.named {
					copies[tier][block.hash]--
				}
			}
			maps.DeleteFunc(copies[tier], func(_ uint64, n int) bool { return n == 0 })
			if len(copies[tier]) > 0 || p.used != 0 || b.Stats().Waiting != 0 {
				t.Fatalf("seed %d, tier %d: %d hashes are miscounted, %+v", seed, tier, len(copies[tier]), b.Stats())
			}
		}
	}
}

func BenchmarkTraceRequest(b *testing.B) {
	e := New(Config{BlockSize: 512, IDPerBlock: true})
	for id := 0; b.Loop(); id++ {
		now := time.Duration(id) * time.Second
		e.Advance(now)
		_ = e.Submit(now, Request{ID: uint64(id), Prompt: Prompt{Tokens: count(id%50*24, 24), Length: 12_000}, OutputTokens: 350})
	}
}
