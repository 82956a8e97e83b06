package prompt

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/kvrouter/kvrouter/internal/jinja"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// plainField names the member that holds the prompts of a request without messages.
func plainField(endpoint openai.Endpoint) string {
	if endpoint.Pools() {
		return "input"
	}
	return "prompt"
}

// plainInputs reads a string, a list of token ids, or a list of either.
func (j *job) plainInputs(special bool) ([]input, error) {
	name := plainField(j.req.Endpoint)
	if raw := j.req.Field("prompt_embeds"); raw != nil && string(raw) != "null" {
		return nil, errors.New("prompt_embeds have no tokens")
	}
	if ids, ok := parseIDs(j.req.Field(name)); ok {
		return []input{{ids: ids}}, nil
	}
	value := j.field(name)
	if j.err != nil {
		return nil, j.err
	}
	batch := oneOrMore(value)
	inputs := make([]input, len(batch))
	for i, item := range batch {
		if text, ok := item.(string); ok {
			inputs[i] = input{text: text, special: special}
		} else if inputs[i].ids = listIDs(asList(item)); inputs[i].ids == nil {
			return nil, fmt.Errorf("%s must be a string, a list of token ids, or a list of either", name)
		}
	}
	return inputs, nil
}

// parseIDs reads valid JSON that is a list of token ids, without making a value of each.
func parseIDs(raw []byte) ([]uint32, bool) {
	body, isList := bytes.CutPrefix(raw, []byte("["))
	if body = bytes.TrimSpace(body); !isList || len(body) == 0 || body[0]-'0' > 9 {
		return nil, false
	}
	ids := make([]uint32, 0, bytes.Count(body, []byte(","))+1)
	var id uint64
	for _, b := range body {
		switch {
		case b-'0' <= 9:
			if id = 10*id + uint64(b-'0'); id > math.MaxUint32 {
				return nil, false
			}
		case b == ',' || b == ']':
			ids, id = append(ids, uint32(id)), 0
		case b > ' ':
			return nil, false
		}
	}
	return ids, true
}

// listIDs returns nil unless the list holds token ids and nothing else.
func listIDs(list jinja.List) (ids []uint32) {
	ids = slices.Grow(ids, len(list))
	for _, item := range list {
		id, ok := item.(int)
		if !ok || id < 0 || id > math.MaxUint32 {
			return nil
		}
		ids = append(ids, uint32(id))
	}
	return ids
}

// pairs returns a prompt for each document, after its own query or the only one. How a model joins
// the two is its own affair, so only the query is tokenized.
func (j *job) pairs(encode func(query string) []uint32) ([]Prompt, error) {
	queryField, documentField := j.req.PairFields()
	queries, documents := oneOrMore(j.field(queryField)), oneOrMore(j.field(documentField))
	if j.err != nil || (len(queries) > 1 && len(queries) != len(documents)) {
		return nil, errors.Join(j.err, fmt.Errorf("%s must be one, or one for each of %s", queryField, documentField))
	}
	var tokens []uint32
	prompts := make([]Prompt, len(documents))
	for i, document := range documents {
		if i < len(queries) {
			query, isText := queries[i].(string)
			if !isText {
				return nil, fmt.Errorf("%s must be a string", queryField)
			}
			tokens = encode(query)
		}
		var s sketch
		s.add(document)
		prompts[i] = Prompt{Tokens: tokens, Length: len(tokens) + s.length()}
	}
	return prompts, nil
}

func oneOrMore(value jinja.Value) jinja.List {
	if list := asList(value); len(list) > 0 {
		return list
	}
	return jinja.List{value}
}
