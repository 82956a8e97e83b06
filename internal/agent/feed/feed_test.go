package feed

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tinylib/msgp/msgp"
	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/agent/mirror"
	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/engine/msgpackevents"
	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Prompts have one token in a block. Token and hash i of prompt p are both id(p, i).
func id(prompt, i int) uint32 { return uint32(prompt<<20 + i + 1) }

func span(prompt, from, end int) (ids []any) {
	for i := from; i < end; i++ {
		ids = append(ids, id(prompt, i))
	}
	return ids
}

func stored(prompt, from, end int) []any {
	var parent any
	if from > 0 {
		parent = id(prompt, from-1)
	}
	return []any{"BlockStored", span(prompt, from, end), parent, span(prompt, from, end), 1}
}

func removed(prompt, from, end int) []any { return []any{"BlockRemoved", span(prompt, from, end)} }

// rig is a feed between a scripted engine and a real index.
type rig struct {
	testing.TB
	*Feed
	config Config
	now    time.Time

	log    []engine.Message // of the engine's current process
	oldest int              // the first batch that can be replayed

	tree     *index.Tree
	follower *index.Follower
	updates  []index.Update
}

func newRig(t testing.TB, replays bool, options ...func(*Config)) *rig {
	r := &rig{TB: t, now: time.Unix(1000, 0), tree: index.NewTree()}
	r.follower = r.tree.Follow(0)
	var epochs uint64
	r.config = Config{
		Mirror: mirror.Config{Model: "m"}, Decoder: &msgpackevents.Decoder{}, Replays: replays, ProbeEvery: time.Second,
		NewEpoch: func() uint64 { epochs++; return epochs },
		Publish: func(update index.Update) {
			r.updates = append(r.updates, update)
			r.follower.Apply(update)
		},
	}
	for _, option := range options {
		option(&r.config)
	}
	r.Feed = New(r.config)
	return r
}

func (r *rig) connect() *rig {
	r.Connected(r.now, false)
	r.replays()
	return r
}

// emit has the engine make a batch, which nobody has received yet.
func (r *rig) emit(events ...any) engine.Message {
	r.now = r.now.Add(time.Microsecond)
	payload, err := msgp.AppendIntf(nil, []any{float64(r.now.UnixMicro()) / 1e6, events})
	if err != nil {
		r.Fatal(err)
	}
	r.log = append(r.log, engine.Message{Sequence: uint64(len(r.log)), Payload: payload})
	return r.log[len(r.log)-1]
}

func (r *rig) deliver(messages ...engine.Message) {
	for _, message := range messages {
		message.Payload = slices.Clone(message.Payload)
		r.Receive(r.now, message)
		clear(message.Payload) // as the subscription, which reuses it
	}
}

func (r *rig) restartEngine() { r.log, r.oldest = nil, 0 }

func (r *rig) kept(from uint64) []engine.Message {
	return r.log[min(max(int(from), r.oldest), len(r.log)):]
}

func (r *rig) replays() {
	for from, ok := r.StartReplay(r.now); ok; from, ok = r.StartReplay(r.now) {
		complete := true
		for _, message := range r.kept(from) {
			if complete = r.Replayed(r.now, message); !complete {
				break
			}
		}
		r.ReplayEnded(r.now, complete)
	}
}

func (r *rig) wait(duration time.Duration) {
	for end := r.now.Add(duration); r.now.Before(end); r.now = r.now.Add(50 * time.Millisecond) {
		r.replays()
		r.Tick(r.now)
	}
}

// held is a prompt's overlap as a router sees it, after a heartbeat.
func (r *rig) held(prompt, blocks int) int {
	r.follower.Observe(r.State().Epoch, r.State().Sequence)
	tokens := make([]uint32, blocks)
	for i := range tokens {
		tokens[i] = id(prompt, i)
	}
	var overlaps [1]index.Overlap
	r.tree.Lookup(block.NewScope("m", "", "").AppendKeys(nil, tokens, 1), overlaps[:])
	return int(overlaps[0][index.Device])
}

// expect checks the doubt, and the overlaps of prompts 0, 1 and so on.
func (r *rig) expect(doubt Doubt, overlaps ...int) {
	r.Helper()
	r.follower.Observe(r.State().Epoch, r.State().Sequence)
	for prompt, want := range overlaps {
		if got := r.held(prompt, want+8); got != want {
			r.Fatalf("prompt %d: %d blocks, want %d", prompt, got, want)
		}
	}
	if got := r.State().Doubt; got != doubt || r.follower.Behind() {
		r.Fatalf("doubt %d, want %d; the index is behind: %v", got, doubt, r.follower.Behind())
	}
}

func (r *rig) fiveBatches() []engine.Message {
	return []engine.Message{
		r.emit(stored(0, 0, 4)), r.emit(stored(0, 4, 6)), r.emit(removed(0, 5, 6)), r.emit(stored(1, 0, 2)), r.emit(stored(2, 0, 3)),
	}
}

func TestRepeatsAndReorderingChangeNothing(t *testing.T) {
	for _, replays := range []bool{false, true} {
		r := newRig(t, replays).connect()
		b, epoch := r.fiveBatches(), r.State().Epoch
		r.deliver(b[0], b[1], b[3], b[3], b[2], b[4], b[0], b[3], r.emit(removed(1, 1, 2)))
		r.wait(3 * time.Second)
		if r.expect(None, 5, 1, 3); r.State().Epoch != epoch {
			t.Error("the epoch changed")
		}
	}
}

func TestAGapIsFilledByReplay(t *testing.T) {
	r := newRig(t, true).connect()
	b := r.fiveBatches()
	r.deliver(b[0], b[1], b[3], b[4])
	r.replays()
	if r.expect(None, 5, 2, 3); r.State().Counts.Gaps != 1 {
		t.Errorf("%+v", r.State().Counts)
	}
}

func TestAGapThatCannotBeFilledResetsToPartial(t *testing.T) {
	for _, replays := range []bool{false, true} {
		r := newRig(t, replays).connect()
		b := r.fiveBatches()
		r.oldest = 3
		r.deliver(b[0], b[1], b[3], b[4])
		r.wait(200 * time.Millisecond)
		if r.expect(Gap, 0, 2, 3); r.State().Counts.Gaps != 1 || r.State().Mode() != worker.Partial {
			t.Errorf("%+v", r.State())
		}
		r.deliver(r.emit([]any{"AllBlocksCleared"}, stored(0, 0, 1)))
		r.expect(None, 1, 0, 0)
	}
}

func TestAReplaySocketThatNeverAnswersIsGivenUp(t *testing.T) {
	r := newRig(t, true).connect()
	b := r.fiveBatches()
	r.deliver(b[0], b[3], b[4])
	for range 30 {
		if _, ok := r.StartReplay(r.now); ok {
			r.ReplayEnded(r.now, false)
		}
		r.now = r.now.Add(50 * time.Millisecond)
		r.Tick(r.now)
	}
	r.expect(Gap, 0, 2, 3)
}

func TestALostLastBatchIsFound(t *testing.T) {
	r := newRig(t, true).connect()
	r.deliver(r.emit(stored(0, 0, 4)))
	r.emit(removed(0, 1, 4))
	r.wait(1100 * time.Millisecond)
	r.expect(None, 1)
}

func TestAWarmEngineIsExactOnlyWithItsWholeHistory(t *testing.T) {
	r := newRig(t, true)
	r.fiveBatches()
	if r.connect().expect(None, 5, 2, 3); len(r.updates) != 1 {
		t.Errorf("the replay took %d updates", len(r.updates))
	}
	r = newRig(t, true)
	r.fiveBatches()
	r.oldest = 1
	r.connect().expect(Warm, 0, 2, 3)
}

func TestAColdEngineIsExactBeforeItsFirstEvent(t *testing.T) {
	newRig(t, true).expect(Disconnected)
	newRig(t, true).connect().expect(None)
	r := newRig(t, false).connect()
	r.expect(Unconfirmed)
	r.Cold()
	r.expect(None)
}

func TestARestartIsNoticedEvenWhenTheSequenceHasCaughtUp(t *testing.T) {
	const old = 300
	for _, c := range []struct {
		name           string
		replays, broke bool
		missed         int
		doubt          Doubt
		held           int
	}{
		{"from 0", false, false, 0, None, 1},
		{"from 0, on a new socket", false, true, 0, None, 1},
		{"behind", false, false, 7, Warm, 0},
		{"behind, with replay", true, false, 7, None, 8},
		{"caught up", false, true, old, Warm, 0},
		{"caught up, with replay", true, true, old, None, old + 1},
		{"ahead, with replay", true, false, old + 5, None, old + 6},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newRig(t, c.replays).connect()
			for i := range old {
				r.deliver(r.emit(stored(0, i, i+1)))
			}
			late := []engine.Message{r.log[0], r.log[1], r.log[old-1], r.emit(stored(2, 0, 1))}
			r.restartEngine()
			for i := range c.missed + 1 {
				r.emit(stored(1, i, i+1))
			}
			if c.broke {
				r.Disconnected()
				r.Connected(r.now, false)
			}
			r.deliver(r.log[c.missed])
			r.wait(200 * time.Millisecond)
			r.expect(c.doubt, 0, c.held, 0)
			r.deliver(late...)
			r.wait(3 * time.Second)
			r.expect(c.doubt, 0, c.held, 0)
		})
	}
}

func TestABrokenSubscriptionToTheSameProcessKeepsTheMirror(t *testing.T) {
	for _, replays := range []bool{false, true} {
		r := newRig(t, replays).connect()
		r.deliver(r.fiveBatches()...)
		r.Disconnected()
		r.Connected(r.now, !replays)
		r.expect(Unconfirmed, 5, 2, 3)
		r.deliver(r.emit(stored(1, 2, 3)))
		r.replays()
		r.expect(None, 5, 3, 3)
	}
}

func TestVouchingForAProcessDoesNotCoverAnEarlierBreak(t *testing.T) {
	r := newRig(t, true).connect()
	r.deliver(r.emit(stored(0, 0, 4)))
	r.Disconnected()
	r.restartEngine()
	r.Connected(r.now, false)
	r.Disconnected()
	r.emit()
	r.Connected(r.now, true)
	r.deliver(r.emit(stored(1, 0, 2)))
	r.outage()
	r.expect(Warm, 0, 2)
}

func TestAnUndecodableBatchIsAGap(t *testing.T) {
	r := newRig(t, true).connect()
	r.deliver(r.emit(stored(0, 0, 4)), r.emit("?"), r.emit(stored(1, 0, 2)))
	r.expect(Gap, 0, 2)
	r.deliver(r.emit("?"), r.emit("?"), r.emit("?"))
	if r.expect(Unreadable, 0, 0); r.State().Counts.Undecodable != 4 || r.State().Mode() != worker.Predicted {
		t.Errorf("%+v", r.State())
	}
}

func TestDistrustAndOrphansLowerTheMode(t *testing.T) {
	r := newRig(t, true).connect()
	r.deliver(r.emit(stored(0, 0, 4)), r.emit(stored(1, 3, 4)))
	r.expect(Orphans, 4, 0)
	r.Distrust(true)
	r.wait(3 * time.Second)
	r.expect(Distrusted, 0)
}

func TestUpdatesAreSplitToTheirBound(t *testing.T) {
	for _, limit := range []int{index.MinSplitKeys, 68, 69, 1000} {
		r := newRig(t, false, func(c *Config) { c.MaxUpdateKeys = func() int { return limit } }).connect()
		events := []any{stored(0, 0, 3000)}
		for prompt := 1; prompt < 100; prompt++ {
			events = append(events, stored(prompt, 0, 40))
		}
		r.deliver(r.emit(events...), r.emit(removed(0, 2000, 2001), removed(1, 3, 40)))
		r.expect(None, 2000, 3, 40)
		for _, update := range r.updates {
			weight := 0
			for _, change := range update.Changes {
				weight += len(change.Keys) + 4
			}
			if weight > limit {
				t.Fatalf("an update of %d keys, over %d", weight, limit)
			}
		}
	}
}

// hider is a decoder whose chains have no scope until it gets a hint.
type hider struct {
	msgpackevents.Decoder
	hinted bool
}

func (h *hider) Learn(worker.ScopeHint) bool { h.hinted = true; return true }

func TestAChainWaitsBrieflyForItsHint(t *testing.T) {
	for _, hinted := range []bool{true, false} {
		h := &hider{}
		h.Adjust = func(event *engine.Event, _ msgpackevents.Details, _ *engine.Batch) bool {
			if !h.hinted {
				event.Origin = engine.Unknown
			}
			return true
		}
		r := newRig(t, true, func(c *Config) { c.Decoder = h }).connect()
		r.deliver(r.emit(stored(0, 0, 2)), r.emit(stored(0, 2, 3)))
		r.wait(hintWait / 2)
		h.hinted = hinted
		if r.wait(hintWait); hinted {
			r.expect(None, 3)
			continue
		}
		r.expect(Unexplained, 0)
		r.deliver(r.emit(removed(0, 0, 3)))
		r.expect(None, 0)
	}
}

// reborn replaces the feed by one that starts from its checkpoint.
func (r *rig) reborn(checkpoint []byte) {
	r.Feed = New(r.config)
	if err := r.Restore(checkpoint); err != nil {
		r.Fatal(err)
	}
}

func TestACheckpointOutlivesTheReplayBuffer(t *testing.T) {
	r := newRig(t, true).connect()
	r.deliver(r.fiveBatches()...)
	checkpoint := r.Checkpoint()
	r.emit(removed(0, 4, 5))
	r.oldest = 4
	r.reborn(checkpoint)
	if r.Connected(r.now, false); len(r.Snapshot().Changes) > 0 {
		t.Fatal("a checkpoint counted before the engine confirmed it")
	}
	r.replays()
	if r.held(0, 1); !r.follower.Behind() {
		t.Fatal("routers would not pull a snapshot")
	}
	if err := r.follower.Restore(r.Snapshot()); err != nil {
		t.Fatal(err)
	}
	r.expect(None, 4, 2, 3)
}

func TestACheckpointNeedsTheSameProcessAndNoGap(t *testing.T) {
	for _, batches := range []int{1, 5, 9} {
		r := newRig(t, true).connect()
		r.deliver(r.fiveBatches()...)
		r.reborn(r.Checkpoint())
		r.restartEngine()
		for i := range batches {
			r.emit(stored(1, i, i+1))
		}
		r.connect().expect(None, 0, batches, 0)
	}
	r := newRig(t, true).connect()
	r.deliver(r.fiveBatches()...)
	r.reborn(r.Checkpoint())
	r.emit(removed(0, 0, 5))
	r.emit(stored(3, 0, 1))
	r.oldest = 6
	r.connect().expect(Warm, 0, 0, 0, 1)
}

func TestACheckpointHoldsNoTokensOrSalts(t *testing.T) {
	r := newRig(t, true).connect()
	const token = 0x7a7b7c7d
	r.deliver(r.emit(map[string]any{
		"type": "BlockStored", "block_hashes": []any{1}, "token_ids": []any{token}, "block_size": 1, "cache_salt": "pepper",
	}))
	checkpoint := r.Checkpoint()
	for _, secret := range []string{"pepper", "z{|}", "}|{z"} {
		if len(checkpoint) == 0 || bytes.Contains(checkpoint, []byte(secret)) {
			t.Errorf("%q is in %q", secret, checkpoint)
		}
	}
}

func TestAMirrorThatIsOnlyAnUpperBoundIsNeverDistrusted(t *testing.T) {
	r := newRig(t, true).connect()
	chunked := map[string]any{"type": "BlockStored", "block_hashes": span(0, 2, 3), "group_idx": 1, "kv_cache_spec_kind": "chunked_local_attention"}
	r.deliver(r.emit(stored(0, 0, 3), chunked))
	r.Distrust(true)
	if r.expect(None, 3); !r.State().UpperBound {
		t.Error("routers are not told")
	}
}

func TestOnlyARouterThatKnowsWindowsCanDistrustAHybridModel(t *testing.T) {
	r := newRig(t, true).connect()
	window := map[string]any{
		"type": "BlockStored", "block_hashes": span(0, 2, 3), "group_idx": 1, "block_size": 1, "token_ids": []any{1},
		"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 64,
	}
	r.deliver(r.emit(stored(0, 0, 3), window))
	r.Distrust(false)
	if state := r.State(); state.Doubt != None || state.UpperBound {
		t.Fatalf("after an older router's order: %+v", state)
	}
	r.Distrust(true)
	r.expect(Distrusted, 0)

	plain := newRig(t, true).connect()
	plain.deliver(plain.emit(stored(0, 0, 3)))
	plain.Distrust(false)
	plain.expect(Distrusted, 0)
}

func TestABadCheckpointNamesItsFault(t *testing.T) {
	r := newRig(t, true).connect()
	r.deliver(r.fiveBatches()...)
	good := r.Checkpoint()
	for i := range good {
		flipped := bytes.Clone(good)
		flipped[i] ^= 0x10
		if New(r.config).Restore(flipped) == nil || New(r.config).Restore(good[:i]) == nil {
			t.Fatalf("damage at byte %d went unnoticed", i)
		}
	}
	newer := bytes.Clone(good)
	newer[len(checkpointMagic)] = checkpointVersion + 1
	if err := New(r.config).Restore(newer); err == nil || !strings.Contains(err.Error(), "format version 3") {
		t.Error(err)
	}
	r.config.Mirror.Model = "other"
	if err := New(r.config).Restore(good); err == nil || !strings.Contains(err.Error(), "another model") {
		t.Error(err)
	}
}

func FuzzCheckpoint(f *testing.F) {
	r := newRig(f, true).connect()
	r.deliver(r.fiveBatches()...)
	good := r.Checkpoint()
	f.Add(good[:len(good)-8])
	f.Fuzz(func(t *testing.T, data []byte) {
		r := newRig(t, true)
		r.fiveBatches()
		if r.Restore(binary.LittleEndian.AppendUint64(bytes.Clone(data), xxh3.Hash(data))) != nil {
			return
		}
		if err := r.follower.Restore(r.connect().Snapshot()); err != nil {
			t.Fatal(err)
		}
	})
}
