package msgpackevents

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
)

type (
	list   = []any
	object = map[string]any
)

func pack(events ...any) []byte {
	payload, err := msgp.AppendIntf(nil, list{1.5, events, 0, "more"})
	if err != nil {
		panic(err)
	}
	return payload
}

const high = math.MaxUint64 - 6

var (
	tokens = list{0, uint(200), 70_000, uint(math.MaxUint32 - 1)}
	ids    = []uint32{0, 200, 70_000, math.MaxUint32 - 1}
)

func store(more object) object {
	event := object{"type": "BlockStored", "block_hashes": list{1, uint64(high)}, "parent_block_hash": nil, "token_ids": tokens, "block_size": 2}
	for name, value := range more {
		event[name] = value
	}
	return event
}

func digest(last uint64) []byte {
	return binary.BigEndian.AppendUint64(bytes.Repeat([]byte{9}, 24), last)
}

type change func(*engine.Event)

func salted(e *engine.Event) { e.Salt = "s" }
func tuned(e *engine.Event)  { e.Adapter = "a" }
func child(e *engine.Event)  { e.Parent, e.HasParent = high, true }
func media(n int) change     { return func(e *engine.Event) { e.Media = n } }
func item(start int) change {
	return func(e *engine.Event) { e.Items = []block.MediaItem{{Start: start, ID: block.MediaID([]byte("id"))}} }
}
func sparse(e *engine.Event) { e.Sparse, e.Tokens = true, nil }

var stores = map[string]struct {
	event any
	want  []change
}{
	"map":             {store(nil), nil},
	"shortest array":  {list{"BlockStored", list{1, uint64(high)}, nil, tokens, 2}, nil},
	"signed hashes":   {list{"BlockStored", list{1, -7}, -7, tokens, 2, nil, "GPU"}, []change{child}},
	"digests":         {store(object{"block_hashes": list{digest(1), digest(high)}, "parent_block_hash": digest(high)}), []change{child}},
	"unknown fields":  {store(object{"new": object{"x": list{1}}, "session_id": "q", "locality": "LOCAL"}), nil},
	"longer array":    {list{"BlockStored", list{1, -7}, nil, tokens, 2, 3, nil, "a", list{list{"a", "s"}, list{"a"}}, 0, "mla_attention", nil, 5}, []change{tuned, salted}},
	"adapter once":    {store(object{"lora_name": "a", "extra_keys": list{list{"a"}, list{"a"}}}), []change{tuned}},
	"salt":            {store(object{"extra_keys": list{list{"s"}, nil}}), []change{salted}},
	"salt as adapter": {store(object{"lora_name": "a", "extra_keys": list{list{"a", "a"}, list{"a"}}}), []change{tuned, func(e *engine.Event) { e.Salt = "a" }}},
	"salt in a map":   {list{"BlockStored", list{1, -7}, nil, tokens, 2, nil, "GPU", object{"cache_salt": "s", "x": 1}}, []change{salted}},
	"salt field":      {store(object{"cache_salt": "s"}), []change{salted}},
	"image":           {store(object{"extra_keys": list{list{"s"}, list{list{"id", 1}}}}), []change{salted, item(3)}},
	"image first":     {store(object{"extra_keys": list{list{list{"id", 0}, "s"}, list{list{"id", -2}}}}), []change{salted, item(0)}},
	"bare image":      {store(object{"parent_block_hash": -7, "extra_keys": list{list{"id"}, nil}}), []change{child, media(2)}},
	"embeddings":      {store(object{"extra_keys": list{list{digest(1)}, list{digest(2)}}}), []change{media(2)}},
	"digest as token": {store(object{"token_ids": list{0, 200, 70_000, "ab"}}), []change{media(1), func(e *engine.Event) { e.Tokens[3] = 0 }}},
	"pairs":           {store(object{"token_ids": list{list{0, 200}, list{200, 70_000}, list{70_000, 5}, list{tokens[3], 6}}}), nil},
	"short last page": {store(object{"block_hashes": list{1, -7, 3}, "token_ids": append(slices.Clone(tokens), 9)}), nil},
	"sliding window":  {store(object{"kv_cache_spec_kind": "sliding_window"}), []change{sparse}},
	"blocks left out": {store(object{"token_ids": slices.Concat(tokens, tokens), "group_idx": 1}), []change{sparse, func(e *engine.Event) { e.Group = 1 }}},
	"offloaded": {store(object{"token_ids": list{}, "block_size": 0, "medium": "CPU"}), []change{func(e *engine.Event) {
		e.Medium, e.Tokens, e.BlockSize = engine.CPU, nil, 0
	}}},
	"removal": {list{"BlockRemoved", list{1, -7}, "STORAGE", 2}, []change{func(e *engine.Event) {
		*e = engine.Event{Kind: engine.Removed, Medium: engine.Disk, Group: 2, Hashes: e.Hashes}
	}}},
	"clear": {object{"type": "AllBlocksCleared"}, []change{func(e *engine.Event) { *e = engine.Event{Kind: engine.Cleared} }}},
}

func TestEveryLayoutGivesTheSameEvent(t *testing.T) {
	var decoder Decoder
	var batch engine.Batch
	for name, c := range stores {
		want := engine.Event{Hashes: []uint64{1, high}, Tokens: slices.Clone(ids), BlockSize: 2}
		for _, apply := range c.want {
			apply(&want)
		}
		err := decoder.Decode(pack(c.event, list{"Novel", 1}, store(object{"locality": "REMOTE"}), store(object{"medium": "TAPE"}), c.event), &batch)
		if err != nil || batch.Time != 1.5 || batch.Skipped != 3 || !reflect.DeepEqual(batch.Events, []engine.Event{want, want}) {
			t.Errorf("%s: %v, %+v, want %+v", name, err, batch.Events, want)
		}
	}
}

func TestWhatCannotBeReadIsAnErrorThatQuotesNothing(t *testing.T) {
	whole := pack(store(object{"cache_salt": "secret"}))
	payloads := [][]byte{
		[]byte("secret"), pack("secret"), pack(object{"secret": 1}), pack(list{"BlockRemoved"}),
		pack(store(object{"token_ids": list{1}})), pack(store(object{"block_size": 0})), pack(store(object{"block_size": "secret"})),
		pack(store(object{"block_hashes": list{"secret"}})), pack(store(object{"extra_keys": list{"secret"}})),
		{0x92, 0, 0xdd, 0xff, 0xff, 0xff, 0xff},
	}
	for end := range len(whole) - 6 { // what follows the events is not read
		payloads = append(payloads, whole[:end])
	}
	for _, payload := range payloads {
		if err := new(Decoder).Decode(payload, new(engine.Batch)); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: %v", payload, err)
		}
	}
}

func TestRemovalsAreJoinedOnlyWhenNothingElseDiffers(t *testing.T) {
	removal := func(hash uint64, medium string) any { return list{"BlockRemoved", list{hash}, medium} }
	var batch engine.Batch
	err := new(Decoder).Decode(pack(removal(high, "GPU"), removal(high+1, "GPU"), removal(high+2, "CPU"), removal(4, "CPU"), removal(5, "CPU")), &batch)
	want := []engine.Event{
		{Kind: engine.Removed, Hashes: []uint64{high, high + 1}}, {Kind: engine.Removed, Medium: engine.CPU, Hashes: []uint64{high + 2}},
		{Kind: engine.Removed, Medium: engine.CPU, Hashes: []uint64{4}}, {Kind: engine.Removed, Medium: engine.CPU, Hashes: []uint64{5}},
	}
	if err != nil || !reflect.DeepEqual(batch.Events, want) {
		t.Errorf("%v, %+v", err, batch.Events)
	}
}

func TestRemovalsOfDigestsAreJoined(t *testing.T) {
	removal := func(hash []byte) any { return list{"BlockRemoved", list{hash}, "GPU"} }
	other := append([]byte{1}, digest(high)[1:]...)
	var batch engine.Batch
	err := new(Decoder).Decode(pack(removal(digest(1)), removal(other), removal(digest(3)[25:]), removal(digest(4)[25:])), &batch)
	want := []engine.Event{
		{Kind: engine.Removed, Hashes: []uint64{1, high}}, {Kind: engine.Removed, Hashes: []uint64{3}}, {Kind: engine.Removed, Hashes: []uint64{4}},
	}
	if err != nil || !reflect.DeepEqual(batch.Events, want) {
		t.Errorf("%v, %+v", err, batch.Events)
	}
}

func TestTokensOfEveryWidthAreRead(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for count := range 600 {
		want, data := make([]uint32, count), msgp.AppendArrayHeader(nil, uint32(count))
		for i := range want {
			if want[i] = random.Uint32() >> random.IntN(32); random.IntN(4) == 0 {
				want[i] = 0xcecdcccf >> (8 * random.IntN(4)) // bytes that could start a token
			}
			if random.IntN(200) == 0 {
				data = msgp.AppendInt64(data, int64(want[i]))
			} else {
				data = msgp.AppendUint32(data, want[i])
			}
		}
		following := random.IntN(1 << random.IntN(10))
		r := reader{data: append(data, make([]byte, following)...)}
		if got, media := r.appendTokens(nil); r.err != nil || media != -1 || len(r.data) != following || !slices.Equal(got, want) {
			t.Fatalf("%d tokens: %v, media at %d, %d bytes left of %d, and %v", count, r.err, media, len(r.data), following, got)
		}
	}
}

// busyBatch is a step of a full engine: 128 evictions, and a store of as many blocks.
func busyBatch() []byte {
	random := rand.New(rand.NewPCG(1, 2))
	var events, hashes, text, keys list
	for range 128 {
		events = append(events, object{"type": "BlockRemoved", "block_hashes": list{random.Uint64()}, "medium": "GPU", "group_idx": 0})
		hashes, keys = append(hashes, random.Uint64()), append(keys, nil)
		for range 16 {
			text = append(text, uint(random.IntN(1<<(5+random.IntN(13)))))
		}
	}
	events = append(events, store(object{"block_hashes": hashes, "token_ids": text, "block_size": 16, "extra_keys": keys}))
	// Engines keep their fields in order, and Go's maps do not.
	payload := msgp.AppendArrayHeader(msgp.AppendFloat64([]byte{0x92}, 1), uint32(len(events)))
	for _, event := range events {
		fields := event.(object)
		payload = msgp.AppendMapHeader(payload, uint32(len(fields)))
		for _, name := range append([]string{"type"}, storedFields...) {
			if value, ok := fields[name]; ok {
				payload, _ = msgp.AppendIntf(msgp.AppendString(payload, name), value)
			}
		}
	}
	return payload
}

func TestDecodingDoesNotAllocate(t *testing.T) {
	decoder, batch, payload := new(Decoder), new(engine.Batch), busyBatch()
	if n := testing.AllocsPerRun(10, func() { _ = decoder.Decode(payload, batch) }); n != 0 || len(batch.Hashes) != 256 {
		t.Errorf("%v allocations, %d hashes", n, len(batch.Hashes))
	}
}

func BenchmarkDecode(b *testing.B) {
	decoder, batch, payload := new(Decoder), new(engine.Batch), busyBatch()
	b.SetBytes(int64(len(payload)))
	for b.Loop() {
		if err := decoder.Decode(payload, batch); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(256*b.N)/b.Elapsed().Seconds(), "blocks/s")
}

func FuzzEvents(f *testing.F) {
	for _, c := range stores {
		f.Add(pack(c.event))
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		var batch engine.Batch
		if new(Decoder).Decode(payload, &batch) != nil {
			return
		}
		for _, event := range batch.Events {
			if !event.Valid() {
				t.Fatalf("%+v is not valid", event)
			}
		}
	})
}

func TestASparseGroupSaysHowFarBackAHitNeedsIt(t *testing.T) {
	for _, c := range []struct {
		kind      string
		lookahead any
		want      int
	}{
		{"sliding_window", nil, 63}, {"mamba", nil, 1}, {"chunked_local_attention", nil, 0}, {"sliding_window", []any{[]any{7}}, 0},
	} {
		payload, _ := msgp.AppendIntf(nil, []any{1.0, []any{map[string]any{
			"type": "BlockStored", "block_hashes": []any{1}, "token_ids": []any{1, 2, 3, 4}, "block_size": 2,
			"kv_cache_spec_kind": c.kind, "kv_cache_spec_sliding_window": 64, "lookahead_token_ids": c.lookahead,
		}}})
		var batch engine.Batch
		if err := new(Decoder).Decode(payload, &batch); err != nil || !batch.Events[0].Sparse || batch.Events[0].Lookback != c.want {
			t.Errorf("%+v: %+v, %v", c, batch.Events, err)
		}
	}
}
