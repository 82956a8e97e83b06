package openai

import (
	"bytes"
	"encoding/json"
)

const (
	// A prompt of a batch costs the router about this much, and its sender three bytes.
	bytesPerPrompt  = 128
	bytesPerTokenID = 4
	maxTokenPrompts = 1 << 16
)

// TokenPrompts returns the prompts of a completion that gives them as token ids, unless they are too many.
func TokenPrompts(r *Request) ([][]uint32, bool) {
	raw := r.Field("prompt")
	if r.Endpoint != Completions || len(raw) == 0 || raw[0] != '[' {
		return nil, false
	}
	if first := bytes.TrimSpace(raw[1:])[0]; first == ']' || isDigit(first) {
		var ids []uint32
		err := json.Unmarshal(raw, &ids)
		return [][]uint32{ids}, err == nil
	}
	var batch [][]uint32
	items := json.NewDecoder(bytes.NewReader(raw))
	for _, err := items.Token(); items.More(); {
		var ids []uint32
		if err != nil || len(batch) == maxTokenPrompts || items.Decode(&ids) != nil {
			return nil, false
		}
		batch = append(batch, ids)
	}
	return batch, true
}

// ListBytes estimates the memory that the request's token ids and batches take once they are
// decoded, which can be many times the body's size. It decodes nothing.
func (r *Request) ListBytes() int64 {
	switch r.Endpoint {
	case Completions:
		return listBytes(r.Field("prompt"))
	case Embeddings, Classify, Pooling:
		return listBytes(r.Field("input"))
	case Rerank, Score:
		queries, documents := r.PairFields()
		return listBytes(r.Field(queries)) + listBytes(r.Field(documents))
	}
	return 0
}

// scorePairs are vLLM's four ways to name what is scored, and SGLang's.
var scorePairs = [][2]string{{"queries", "documents"}, {"queries", "items"}, {"data_1", "data_2"}, {"text_1", "text_2"}, {"query", "items"}}

// PairFields names the members that hold the queries and the documents, on an endpoint that takes pairs.
func (r *Request) PairFields() (queries, documents string) {
	for _, pair := range scorePairs {
		if r.Endpoint == Score && r.Field(pair[0]) != nil && r.Field(pair[1]) != nil {
			return pair[0], pair[1]
		}
	}
	return "query", "documents"
}

func listBytes(raw []byte) int64 {
	s := scanner{data: raw}
	if s.at(0) != '[' {
		return 0
	}
	total := bytesPerTokenID * int64(1+bytes.Count(raw, []byte(",")))
	if at := s.space(1); !isDigit(s.at(at)) {
		for ; at < len(raw)-1; at = s.space(s.space(s.value(at, 1)) + 1) { // Parse has found it valid
			total += bytesPerPrompt
		}
	}
	return total
}
