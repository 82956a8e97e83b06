package engine

import (
	"context"
	"errors"
	"slices"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// ErrNoHandover says that a prefill leg was served, but that its reply does not tell the decode leg where the KV is.
var ErrNoHandover = errors.New("the prefill worker's reply has no KV to hand over")

// Splitter is the part of a dialect that runs a request as a prefill leg and a decode leg. Its methods are pure.
type Splitter interface {
	// Obstacle names what keeps a request from being split, or is empty.
	Obstacle(request *openai.Request) string
	// AddressLegs adds the edits that are known before either leg is sent. id is random.
	AddressLegs(request *openai.Request, sender Target, id uint64, prefill, decode *openai.Edits)
	// SplitAdvice names the flags that both workers need.
	SplitAdvice() string
}

// Sequencer is a Splitter whose decode leg follows the prefill leg's reply. The legs of any other are sent at once.
type Sequencer interface {
	// HandOver takes that reply. It fails with ErrNoHandover.
	HandOver(request *openai.Request, reply []byte, decode *openai.Edits) (Handover, error)
}

// TransferCounter is a Splitter whose engine counts the KV that it receives.
type TransferCounter interface {
	Transfers(ctx context.Context, client *Client) (count float64, known bool)
}

// Handover is what a prefill leg's reply holds, beyond the decode leg's edits.
type Handover struct {
	// Answer is set if the first token ended the request. It is in the form that the client asked for.
	Answer []byte
	// Release, if set, is a body for /v1/completions with which another worker frees the KV in place of the decode leg.
	Release []byte
}

// SplitObstacle is what no engine can split: several sequences, which would each read and free the same blocks,
// figures that only the prefill worker would have, and state that only the decode worker has.
func SplitObstacle(request *openai.Request) string {
	if bestOf, _ := openai.Count(request.Field("best_of")); request.Choices > 1 || bestOf > 1 {
		return "several choices"
	}
	if request.SkipsCache() {
		return "echo or the prompt's log probabilities"
	}
	for _, name := range []string{"use_beam_search", "previous_response_id", "conversation", "background", "session_params"} {
		if openai.IsSet(request.Field(name)) {
			return name
		}
	}
	if request.Endpoint == openai.Responses && slices.ContainsFunc(request.ToolTypes(), runsInEngine) {
		return "a tool that the engine runs"
	}
	return ""
}

// The engine answers such a tool's call itself, and goes on with a new prompt under the same parameters.
func runsInEngine(toolType string) bool {
	return toolType != "function" && toolType != "custom" && toolType != "namespace"
}

// AsPrefill makes a leg's reply come whole, and leave nothing stored.
func AsPrefill(request *openai.Request, edits *openai.Edits) {
	edits.Delete("stream")
	edits.Delete("stream_options")
	if request.Endpoint == openai.Responses {
		edits.Set("store", []byte("false"))
	}
}
