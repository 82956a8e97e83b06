package trtllm

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/worker"
)

func blockJSON(hash, more string, tokens ...any) string {
	var list []string
	for _, id := range tokens {
		list = append(list, fmt.Sprintf(`{"type":"unique_token","token_id":%#v,"token_extra_id":0}`, id))
	}
	return fmt.Sprintf(`{"type":"stored_block","block_hash":%s,"tokens":[%s]%s}`, hash, strings.Join(list, ","), more)
}

func eventJSON(data string) []byte {
	return fmt.Appendf(nil, `{"event_id":3,"window_size":512,"data":%s}`, data)
}

func storeJSON(parent string, blocks ...string) []byte {
	return eventJSON(fmt.Sprintf(`{"type":"stored","parent_hash":%s,"blocks":[%s]}`, parent, strings.Join(blocks, ",")))
}

func decode(t *testing.T, d engine.Decoder, payload []byte) []engine.Event {
	t.Helper()
	var batch engine.Batch
	if err := d.Decode(payload, &batch); err != nil {
		t.Fatal(err)
	}
	return batch.Events
}

// The hashes of the tokens 1, 2, 3, 4. Those marked are from TensorRT-LLM's own tests and reports.
var vectors = []struct {
	hash    string
	adapter uint64
	salts   []uint64
}{
	{hash: "924206229973855"},                           // upstream
	{hash: "6280297290684427985", salts: []uint64{123}}, // upstream
	{hash: "15718075209399076427", adapter: 123},
	{hash: "2396092350866851993", salts: saltIDs("tenant-a")},
	{hash: `"d640331a8566b89199962bb4552f386a57361738fef5a92ac3d8a5c7bfbb4231"`},             // upstream
	{hash: `"08b6fad376be32e79fa575f56037ce617df32f5349a6931826a0df9248353bfc"`, adapter: 7}, // upstream
	{hash: `"e432228522a304ab556d66e6e40979ad05575f28b19b554264dd3c6277aaf073"`},
	{hash: `"7e4ad4f8cb28400cd4c606251584643a4fb654d50f1bed85f967ec55f8b76946"`, adapter: 7},
	{hash: strconv.FormatUint(0x7e4ad4f8cb28400c, 10), adapter: 7},
}

func TestTheFirstHashTellsTheScope(t *testing.T) {
	for _, v := range vectors {
		d, payload := Dialect{}.NewDecoder().(*decoder), storeJSON("null", blockJSON(v.hash, "", 1, 2, 3, 4))
		d.Learn(worker.ScopeHint{Seed: 1, AdapterID: 8, SaltIDs: v.salts})
		if v.adapter == 0 && v.salts == nil {
			if event := decode(t, d, payload)[0]; event.Origin != engine.Named {
				t.Errorf("%s is the base model's, got %+v", v.hash, event)
			}
			continue
		}
		if event := decode(t, d, payload)[0]; event.Origin != engine.Unknown {
			t.Errorf("%s has no hint yet, got %+v", v.hash, event)
		}
		d.Learn(worker.ScopeHint{Seed: 2, AdapterID: v.adapter, SaltIDs: v.salts})
		if event := decode(t, d, payload)[0]; event.Origin != engine.Seeded || event.Seed != 2 {
			t.Errorf("%s has its hint, got %+v", v.hash, event)
		}
	}
}

func TestASaltThatIsShownNeedsNoHint(t *testing.T) {
	if id := stdHash("tenant-a"); id != 957734481489835948 {
		t.Errorf("std::hash is %d", id)
	}
	payload := storeJSON("null", blockJSON("2396092350866851993", `,"cache_salt":"tenant-a"`, 1, 2, 3, 4))
	if event := decode(t, Dialect{}.NewDecoder(), payload)[0]; event.Origin != engine.Named || event.Salt != "tenant-a" {
		t.Errorf("%+v", event)
	}
}

func TestHintsAreBoundedAndTheBusyOnesStay(t *testing.T) {
	d, busy := Dialect{}.NewDecoder().(*decoder), worker.ScopeHint{Seed: 0, AdapterID: 123}
	d.Learn(busy)
	for seed := range uint64(2 * maxHints) {
		if !d.Learn(worker.ScopeHint{Seed: seed + 1, AdapterID: 1}) || d.Learn(busy) {
			t.Fatal("a new hint must be news, and a repeated one not")
		}
	}
	if len(d.bySeed) != maxHints || d.hints.Len() != maxHints {
		t.Errorf("%d hints", len(d.bySeed))
	}
}

func TestAdapterIDIsSixtyThreeBitsOfTheDigest(t *testing.T) {
	for digest, want := range map[string]uint64{"ffffffffffffffff00": 1<<63 - 1, "000000000000000177": 1, "123456789abcdef0ff": 0x091a2b3c4d5e6f78} {
		if got := AdapterID(worker.Adapter{Digest: digest}); got != want {
			t.Errorf("%s: %x, want %x", digest, got, want)
		}
	}
}

func TestBlockCountersAreReadAsTokens(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, map[string]string{"/v1/models": `{"data":[{"id":"m"}]}`, metricsPath: `trtllm_num_requests_running 2
trtllm_kv_cache_tokens_per_block 32
trtllm_kv_cache_missed_blocks_total 10
trtllm_kv_cache_reused_blocks_total 5
trtllm_request_success_total{finished_reason="stop"} 3`}[r.URL.Path])
	}))
	defer server.Close()
	vitals, err := Dialect{}.Observe(t.Context(), &engine.Client{URL: server.URL, HTTP: server.Client()})
	want := []engine.RankVitals{{Requests: 2, HasCounters: true, PromptTokens: 480, CachedTokens: 160, Finished: 3}}
	if err != nil || !reflect.DeepEqual(vitals.Ranks, want) || vitals.Adapters != nil {
		t.Errorf("%+v, %v", vitals, err)
	}
}

const top = 1<<64 - 1

var polled = []struct {
	payload []byte
	want    []engine.Event
}{
	{ // two cache levels, an image, and a short last block
		storeJSON("18446744073709551615", blockJSON("1", "", 5, 6), blockJSON("2", `,"cache_level":1`, 7, 8),
			blockJSON("3", `,"cache_level":1,"mm_keys":[{}]`, 9, 9), blockJSON("4", "", 1)),
		[]engine.Event{
			{Hashes: []uint64{1}, Tokens: []uint32{5, 6}, BlockSize: 2, Parent: top, HasParent: true},
			{Medium: engine.CPU, Hashes: []uint64{2, 3}, Tokens: []uint32{7, 8, 9, 9}, BlockSize: 2, Parent: 1, HasParent: true, Media: 1},
		},
	},
	{storeJSON("null", blockJSON("1", "", 5, "ab")), []engine.Event{{Hashes: []uint64{1}, Tokens: []uint32{5, mediaToken}, BlockSize: 2, Media: 1}}},
	{eventJSON(`{"type":"removed","block_hashes":[18446744073709551614,-1]}`), []engine.Event{{Kind: engine.Dropped, Hashes: []uint64{top - 1, top}}}},
	{
		eventJSON(`{"type":"updated","block_hash":4,"cache_level":{"old_value":0,"new_value":1},"priority":null}`),
		[]engine.Event{{Kind: engine.Moved, Medium: engine.CPU, Hashes: []uint64{4}}},
	},
	{eventJSON(`{"type":"updated","block_hash":4,"cache_level":null,"priority":{"old_value":0,"new_value":1}}`), nil},
	{eventJSON(`{"type":"created","num_blocks_per_cache_level":[8,0]}`), nil},
}

func TestPolledEvents(t *testing.T) {
	for _, c := range polled {
		for i := range c.want {
			c.want[i].Group, c.want[i].Window, c.want[i].Single = 512, 512, true
		}
		if got := decode(t, Dialect{}.NewDecoder(), c.payload); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s:\n got %+v\nwant %+v", c.payload, got, c.want)
		}
	}
	for _, payload := range [][]byte{
		eventJSON(`"secret"`), eventJSON(`{}`), eventJSON(`{"type":"removed","block_hashes":[1.5e19]}`),
		storeJSON("null", blockJSON("1", "", 1), blockJSON("2", "", 1, 2)), storeJSON("null", blockJSON(`"secret"`, "", 1)),
	} {
		if err := (Dialect{}).NewDecoder().Decode(payload, new(engine.Batch)); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: %v", payload, err)
		}
	}
}

func FuzzPolledEvents(f *testing.F) {
	for _, c := range polled {
		f.Add(c.payload)
	}
	f.Add(storeJSON("null", blockJSON(vectors[4].hash, `,"cache_salt":"s"`, 1, 2, 3, 4)))
	f.Fuzz(func(t *testing.T, payload []byte) {
		var batch engine.Batch
		if (Dialect{}).NewDecoder().Decode(payload, &batch) != nil {
			return
		}
		for _, event := range batch.Events {
			if !event.Valid() {
				t.Fatalf("%+v is not valid", event)
			}
		}
	})
}

// The events of a lost answer are gone, so a silent second try would leave the rank exact without them.
func TestAPollWhoseAnswerIsLostFails(t *testing.T) {
	var polls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if polls.Add(1) == 2 {
			panic(http.ErrAbortHandler)
		}
		_, _ = io.WriteString(w, "[]")
	}))
	defer server.Close()
	client := &engine.Client{URL: server.URL, HTTP: server.Client()}
	for poll, lost := range []bool{false, true, false} {
		if err := (Dialect{}).Poll(t.Context(), client, func(int, engine.Message) {}); (err != nil) != lost {
			t.Errorf("poll %d: %v", poll, err)
		}
	}
}
