package sim

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"
)

// eventsOf returns the names of a stream's events, without repeats, and its last data.
func eventsOf(stream string) (names, last string) {
	for line := range strings.Lines(stream) {
		if name, ok := strings.CutPrefix(strings.TrimSpace(line), "event:"); ok && !strings.HasSuffix(names, name) {
			names += name
		} else if data, ok := strings.CutPrefix(line, "data: "); ok {
			last = data
		}
	}
	return strings.TrimSpace(names), last
}

func TestAResponseContinuesOnlyOnTheWorkerThatHoldsIt(t *testing.T) {
	type response struct {
		ID    string
		Usage struct {
			Total   int `json:"total_tokens"`
			Details struct {
				Cached int `json:"cached_tokens"`
			} `json:"input_tokens_details"`
		}
	}
	w := start(t, Config{OutputTokens: 40})
	first := decode[response](t, w.expect("/v1/responses", object{"input": question}, 200, `"status":"completed"`))
	next := object{"input": []object{user("And then?")}, "previous_response_id": first.ID, "stream": true}
	names, last := eventsOf(w.expect("/v1/responses", next, 200))
	if want := "created in_progress output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done completed"; strings.ReplaceAll(names, "response.", "") != want {
		t.Errorf("events: %s", names)
	}
	if got, want := decode[struct{ Response response }](t, last).Response.Usage.Details.Cached, (first.Usage.Total-1)/16*16; got != want {
		t.Errorf("%d tokens cached, want %d", got, want)
	}
	w.expect("/v1/responses/"+first.ID, nil, 200, first.ID)
	start(t, Config{}).expect("/v1/responses", next, 404, first.ID)
}

func TestMessagesShareTheCacheWithChatAndSplitTheirUsage(t *testing.T) {
	w := start(t, Config{})
	length := w.complete(object{"messages": []object{{"role": "system", "content": "Be brief."}, user(question)}}).Usage.Prompt
	body := object{"system": "Be brief.", "messages": []object{user(question)}, "max_tokens": 3}
	cached := fmt.Sprintf(`"cache_read_input_tokens":%d,"input_tokens":%d,"output_tokens":3`, (length-1)/16*16, length%16)
	w.expect("/v1/messages/count_tokens", body, 200, fmt.Sprintf(`{"input_tokens":%d}`, length))
	w.expect("/v1/messages", body, 200, cached, `"stop_reason":"max_tokens"`)
	body["stream"] = true
	if names, _ := eventsOf(w.expect("/v1/messages", body, 200, cached)); names != "message_start content_block_start content_block_delta content_block_stop message_delta message_stop" {
		t.Errorf("events: %s", names)
	}
}

func TestEmbeddingsFillTheCacheAndRerankPrefersSharedWords(t *testing.T) {
	w := start(t, Config{})
	floats := decode[struct {
		Data []struct{ Embedding []float32 }
	}](t, w.expect("/v1/embeddings", object{"input": [][]uint32{ids(1, 40), ids(1, 3)}}, 200, `"prompt_tokens":43`))
	if vector := floats.Data[1].Embedding; len(vector) != defaultDimensions || dot(vector, vector) < 0.999 || w.Cached(ids(1, 40), Scope{}) != 32 {
		t.Errorf("got %v, with %d tokens cached", vector, w.Cached(ids(1, 40), Scope{}))
	}
	packed := decode[struct{ Data []struct{ Embedding string } }](t, w.expect("/v1/embeddings", object{"input": "a", "dimensions": 8, "encoding_format": "base64"}, 200))
	if raw, err := base64.StdEncoding.DecodeString(packed.Data[0].Embedding); err != nil || len(raw) != 32 {
		t.Errorf("base64: %d bytes, %v", len(raw), err)
	}
	body := object{"query": "the old house by the water", "documents": []string{"more work each day", "an old house by the water"}, "top_n": 1}
	if got := decode[struct{ Results []struct{ Index int } }](t, w.expect("/v1/rerank", body, 200)); fmt.Sprint(got.Results) != "[{1}]" {
		t.Errorf("ranked %v", got.Results)
	}
}
