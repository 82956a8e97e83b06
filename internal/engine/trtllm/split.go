package trtllm

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/kvrouter/kvrouter/internal/engine"
	"github.com/kvrouter/kvrouter/internal/openai"
)

const splitField = "disaggregated_params"

// Obstacle implements engine.Splitter.
func (Dialect) Obstacle(request *openai.Request) string {
	if !request.Endpoint.IsCompletion() {
		return "the route " + string(request.Endpoint)
	}
	return engine.SplitObstacle(request)
}

// AddressLegs makes the context leg. It stops by itself at the first token, which is the answer's own.
func (Dialect) AddressLegs(request *openai.Request, _ engine.Target, id uint64, prefill, _ *openai.Edits) {
	engine.AsPrefill(request, prefill)
	// The engine numbers its other requests from 0, so this id stays far above them.
	prefill.Set(splitField, fmt.Appendf(nil, `{"request_type":"context_only","disagg_request_id":%d}`, 1<<52|id>>12))
}

type object = map[string]json.RawMessage

// HandOver makes the generation leg, which takes the context leg's tokens as its prompt.
func (Dialect) HandOver(request *openai.Request, reply []byte, decode *openai.Edits) (engine.Handover, error) {
	var choices []object
	if json.Unmarshal(openai.Member(reply, "choices"), &choices) != nil || len(choices) != 1 {
		return engine.Handover{}, engine.ErrNoHandover
	}
	params, ids := choices[0][splitField], openai.Member(reply, "prompt_token_ids")
	reason, _ := openai.String(choices[0]["finish_reason"])
	if reason == "stop" && !openai.IsSet(openai.Member(params, "remote_tail_start")) {
		return engine.Handover{Answer: asAnswer(request, reply, choices[0])}, nil
	}
	if !openai.IsSet(openai.Member(params, "ctx_request_id")) {
		return engine.Handover{}, engine.ErrNoHandover
	}
	decode.Merge(splitField, params)
	decode.SetMember(splitField, "request_type", []byte(`"generation_only"`))
	// A release that has this member reports the context leg's cached tokens from it. An older one would refuse it.
	if openai.Member(params, "ctx_usage") != nil {
		decode.SetMember(splitField, "ctx_usage", openai.Member(reply, "usage"))
	}
	if openai.IsSet(ids) && request.Endpoint == openai.Chat {
		decode.Set("prompt_token_ids", ids)
	} else if openai.IsSet(ids) {
		decode.Set("prompt", ids)
	}
	return engine.Handover{}, nil
}

// asAnswer turns the reply of a context leg that has ended the request into what a worker alone would have sent.
func asAnswer(request *openai.Request, reply []byte, choice object) []byte {
	var answer object
	_ = json.Unmarshal(reply, &answer) // its choices have been read
	delete(answer, "prompt_token_ids")
	delete(choice, splitField)
	encode := func(choices ...object) []byte {
		answer["choices"], _ = json.Marshal(append([]object{}, choices...)) // raw values that were decoded always encode
		encoded, _ := json.Marshal(answer)
		return encoded
	}
	if !request.Stream {
		return encode(choice)
	}
	if request.Endpoint == openai.Chat {
		answer["object"], choice["delta"] = openai.Quote("chat.completion.chunk"), choice["message"]
		delete(choice, "message")
	}
	usage := answer["usage"]
	delete(answer, "usage")
	events := [][]byte{encode(choice)}
	if request.WantsUsage {
		answer["usage"] = usage
		events = append(events, encode())
	}
	return fmt.Appendf(nil, "data: %s\n\ndata: [DONE]\n\n", bytes.Join(events, []byte("\n\ndata: ")))
}

// SplitAdvice implements engine.Splitter.
func (Dialect) SplitAdvice() string {
	return "give both workers the trtllm-serve option cache_transceiver_config: {backend: DEFAULT}, and let each reach the other's host"
}
