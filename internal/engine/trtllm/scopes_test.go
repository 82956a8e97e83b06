package trtllm

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// A vector is the hash of a chain's first block in a scope.
type vector struct {
	Algo    string   `json:"algo"`
	Adapter uint64   `json:"lora_id,string"`
	Salt    string   `json:"salt"`
	Shown   bool     `json:"event_shows_salt"` // when polled
	Hashes  []string `json:"hashes"`
	tokens  []any
}

func (v vector) polled() []byte {
	hash, more := v.Hashes[0], ""
	if v.Algo == "v2_sha256" {
		hash = strconv.Quote(hash)
	}
	if v.Shown && v.Salt != "" {
		more = `,"cache_salt":` + string(openai.Quote(v.Salt))
	}
	return storeJSON("null", blockJSON(hash, more, v.tokens...))
}

// published is the store as it comes over ZMQ: a signed hash, and never a salt.
func (v vector) published() []byte {
	hash, _ := strconv.ParseUint(v.Hashes[0], 10, 64)
	if v.Algo == "v2_sha256" {
		hash, _ = strconv.ParseUint(v.Hashes[0][:16], 16, 64)
	}
	event := map[string]any{"type": "BlockStored", "block_hashes": []any{int64(hash)}, "token_ids": v.tokens, "block_size": len(v.tokens)}
	payload, _ := msgp.AppendIntf(nil, []any{1.0, []any{event}})
	return payload
}

const rightSeed = 99

// explains reports whether a decoder that has a hint, and those of other scopes, puts a store in the vector's scope.
func (v vector) explains(t *testing.T, payload []byte, hint worker.ScopeHint) bool {
	d := Dialect{}.NewDecoder().(*decoder)
	decode(t, d, payload) // a store may come before its hint
	hint.Seed = rightSeed
	d.Learn(hint)
	for i, other := range []worker.ScopeHint{hintFor(v.Adapter+1, v.Salt), hintFor(v.Adapter, v.Salt+"x")} {
		other.Seed = uint64(i)
		d.Learn(other)
		other.Seed, other.Root = uint64(i+10), nil
		d.Learn(other)
	}
	event := decode(t, d, payload)[0]
	right := event.Origin == engine.Seeded && event.Seed == rightSeed || event.Origin == engine.Named && v.Adapter == 0 && event.Salt == v.Salt
	if !right && event.Origin != engine.Unknown {
		t.Errorf("%+v is put in another scope: %+v", v, event)
	}
	return right
}

func (v vector) check(t *testing.T) {
	hint := hintFor(v.Adapter, v.Salt)
	if !v.explains(t, v.polled(), hint) || !v.explains(t, v.published(), hint) {
		t.Errorf("%+v is not explained", v)
	}
	hint.Root = nil // as the first release's routers send it
	needsRoot := v.Shown && v.Salt != "" && v.Algo != "v1_block_key"
	if !v.explains(t, v.polled(), hint) || v.explains(t, v.published(), hint) == needsRoot {
		t.Errorf("%+v: without a root, all must be explained but string salts over ZMQ", v)
	}
}

// Python's hashlib made these from the byte layout of manager V2's root, for the tokens 1, 2, 3, 4.
var stringSalts = []vector{
	{Salt: "tenant-a", Hashes: []string{"1c03d1de2beb1e8579392bc3709cc73c61ff8ec300dec0de8654779c953cfd42"}},
	{Adapter: 7, Salt: "tenant-a", Hashes: []string{"9662abdbaa9f899abf1cccadceeb479c192577a27f56a7accfa2f535551c5518"}},
	{Salt: "größe-盐", Hashes: []string{"e5a6b87ea44b89b1212daaf957d6390989265114dd6acb2a0ec836fba09d7ae4"}},
	{Adapter: 1<<63 - 1, Salt: "größe-盐", Hashes: []string{"d4a8aa9920d89da5601fb55b461e4204c159c5b9794e6d1255e941c3dba81d3f"}},
}

func TestStringSaltsAreExplained(t *testing.T) {
	for _, v := range stringSalts {
		v.Algo, v.Shown, v.tokens = "v2_sha256", true, []any{1, 2, 3, 4}
		v.check(t)
	}
}

func TestEveryVectorFromTheEnginesOwnHashesIsExplained(t *testing.T) {
	data, err := os.ReadFile(filepath.Join(os.Getenv("KVROUTER_TEST_DATA"), "trtllm-vectors.json"))
	if err != nil {
		t.Skip("KVROUTER_TEST_DATA has no trtllm-vectors.json")
	}
	var file struct {
		BlockSize int `json:"block_size"`
		Tokens    []int
		Cases     []vector
	}
	if err := json.Unmarshal(data, &file); err != nil || len(file.Cases) == 0 {
		t.Fatal(len(file.Cases), err)
	}
	for _, v := range file.Cases {
		for _, id := range file.Tokens[:file.BlockSize] {
			v.tokens = append(v.tokens, id)
		}
		v.check(t)
	}
	t.Logf("%d vectors", len(file.Cases))
}

func TestRoutersOfTwoReleasesMayHintAtOneScope(t *testing.T) {
	v := stringSalts[1]
	v.Algo, v.tokens = "v2_sha256", []any{1, 2, 3, 4}
	d, current := Dialect{}.NewDecoder().(*decoder), hintFor(v.Adapter, v.Salt)
	old, cut := current, current
	old.Root, cut.Root = nil, current.Root[:9]
	for i, step := range []struct {
		hint   worker.ScopeHint
		isNew  bool
		origin engine.Origin
	}{{old, true, engine.Unknown}, {cut, false, engine.Unknown}, {current, true, engine.Seeded}, {old, false, engine.Seeded}} {
		if isNew, event := d.Learn(step.hint), decode(t, d, v.published())[0]; isNew != step.isNew || event.Origin != step.origin {
			t.Errorf("hint %d: new %v, and then %+v", i, isNew, event)
		}
	}
}

func TestOnlyChatTakesASalt(t *testing.T) {
	target := engine.Target{Worker: worker.Info{Engine: "trtllm", Model: "m"}, Salt: "pepper"}
	for _, endpoint := range []openai.Endpoint{openai.Chat, openai.Completions, openai.Responses} {
		request, err := openai.Parse(endpoint, []byte(`{"model":"m"}`))
		if err != nil {
			t.Fatal(err)
		}
		err = Dialect{}.Address(request, target, &openai.Edits{}, nil)
		if named := strings.Contains(fmt.Sprint(err), "takes no cache salt on "+string(endpoint)); named == (endpoint == openai.Chat) {
			t.Errorf("%s: %v", endpoint, err)
		}
	}
}

func TestLayerGroupsAreToldApartByIDAndKind(t *testing.T) {
	for fields, want := range map[string]engine.Event{
		`"layer_group_id":2`: {Group: 2, Window: 512},
		`"layer_group_id":0,"layer_group_kind":"attention"`:      {},
		`"layer_group_id":1,"layer_group_kind":"sliding_window"`: {Group: 1, Window: 512},
		`"layer_group_id":3,"layer_group_kind":"mamba"`:          {Group: 3, Window: 512, Sparse: true},
	} {
		for _, payload := range [][]byte{storeJSON("7", blockJSON("1", "", 5, 6)), eventJSON(`{"type":"removed","block_hashes":[1]}`)} {
			got := decode(t, Dialect{}.NewDecoder(), append([]byte("{"+fields+","), payload[1:]...))[0]
			if got.Group != want.Group || got.Window != want.Window || got.Sparse != want.Sparse {
				t.Errorf("%s: %+v", fields, got)
			}
		}
	}
}
