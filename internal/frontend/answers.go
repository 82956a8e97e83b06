package frontend

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/router"
)

type modelCard struct {
	ID         string  `json:"id"`
	Object     string  `json:"object"`
	Created    int64   `json:"created"`
	OwnedBy    string  `json:"owned_by"`
	Parent     *string `json:"parent"`
	MaxContext int     `json:"max_model_len,omitempty"`
}

// models answers with the tenant's models, or with the one that is named.
func (x *exchange) models(only string) error {
	x.server.Router.AwaitStart(x.client.Context())
	cards := []modelCard{}
	for _, name := range x.server.Router.Models() {
		if !x.tenant.MayUse(name.Name) {
			continue
		}
		card := modelCard{ID: name.Name, Object: "model", Created: name.Created.Unix(), OwnedBy: "kvrouter", MaxContext: name.MaxContext}
		if name.Parent != "" {
			card.Parent = &name.Parent
		}
		if card.ID == only {
			return x.answerJSON(card)
		}
		cards = append(cards, card)
	}
	if only != "" {
		return router.ModelNotFound(only)
	}
	return x.answerJSON(map[string]any{"object": "list", "data": cards})
}

func (x *exchange) answerJSON(value any) error {
	body, err := json.Marshal(value)
	if err == nil {
		x.answer(http.StatusOK, "application/json", body)
	}
	return err
}

// answerQuery says where the request would go, in the shape of Dynamo's answer to the same annotation.
func (x *exchange) answerQuery(request router.Request) error {
	endpoint := x.record.Endpoint
	if !endpoint.IsCompletion() {
		return openai.Invalid("nvext.annotations", "query_instance_id works on %s and %s", openai.Chat, openai.Completions)
	}
	decision, err := x.server.Router.Query(x.client.Context(), request)
	if err != nil {
		return err
	}
	x.describeChoice(&decision)
	tokens := []uint32{}
	if decision.TokenSource != router.FromBytes {
		tokens = append(tokens, decision.Tokens...)
	}
	object, choice := "text_completion", map[string]any{"index": 0, "finish_reason": "stop"}
	switch message := map[string]any{"role": "assistant", "content": ""}; {
	case endpoint == openai.Completions:
		choice["text"] = ""
	case x.body.Stream:
		object, choice["delta"] = "chat.completion.chunk", message
	default:
		object, choice["message"] = "chat.completion", message
	}
	reply := map[string]any{
		"id": x.record.ID, "object": object, "created": time.Now().Unix(), "model": cmp.Or(x.body.Model, decision.Model),
		"choices": []any{choice},
		"nvext": map[string]any{
			"token_ids": tokens,
			"worker_id": map[string]any{
				"prefill_worker_id": decision.InstanceID, "decode_worker_id": decision.InstanceID,
				"prefill_dp_rank": decision.Rank, "decode_dp_rank": decision.Rank,
			},
		},
	}
	if !x.body.Stream {
		return x.answerJSON(reply)
	}
	chunk, err := json.Marshal(reply)
	if err == nil {
		x.answer(http.StatusOK, "text/event-stream", fmt.Appendf(nil, "data: %s\n\ndata: [DONE]\n\n", chunk))
	}
	return err
}

func (x *exchange) describeChoice(decision *router.Decision) {
	header := x.writer.Header()
	header[workerHeader] = []string{decision.Worker}
	if x.tenant.May(access.SeeCache) {
		header[cachedHeader] = []string{strconv.Itoa(decision.CachedTokens)}
	}
}
