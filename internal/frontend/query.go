package frontend

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/call"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router/tokens"
)

// answerQuery says where the request would go, in the shape of Dynamo's answer to the same annotation.
func (x *exchange) answerQuery(body *openai.Request) error {
	endpoint := x.endpoint
	if !endpoint.IsCompletion() {
		return apierror.Invalid("nvext.annotations", "query_instance_id works on %s and %s", openai.Chat, openai.Completions)
	}
	decision, err := x.call.Query(x.client.Context())
	if err != nil {
		return err
	}
	ids := []uint32{}
	if decision.TokenSource != tokens.FromBytes && len(decision.Tokens) > 0 {
		ids = decision.Tokens
	}
	const bytesPerID = 16 // six digits and a comma, in the encoder's buffer and in the answer
	if err := x.payForDecoded(bytesPerID * int64(len(ids))); err != nil {
		return err
	}
	x.describeChoice(&decision)
	object, choice := "text_completion", map[string]any{"index": 0, "finish_reason": "stop"}
	switch message := map[string]any{"role": "assistant", "content": ""}; {
	case endpoint == openai.Completions:
		choice["text"] = ""
	case body.Stream:
		object, choice["delta"] = "chat.completion.chunk", message
	default:
		object, choice["message"] = "chat.completion", message
	}
	reply := map[string]any{
		"id": x.call.ID(), "object": object, "created": time.Now().Unix(), "model": cmp.Or(body.Model, decision.Model),
		"choices": []any{choice},
		"nvext":   map[string]any{"token_ids": ids, "worker_id": call.WorkerIDs(&decision)},
	}
	if !body.Stream {
		return x.answerJSON(reply)
	}
	chunk, err := json.Marshal(reply)
	if err == nil {
		x.answer(http.StatusOK, "text/event-stream", fmt.Appendf(nil, "data: %s\n\ndata: [DONE]\n\n", chunk))
	}
	return err
}
