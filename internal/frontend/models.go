package frontend

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/router"
)

// modelCard has OpenAI's fields, vLLM's and Anthropic's, so that every client finds its own.
type modelCard struct {
	ID         string  `json:"id"`
	Object     string  `json:"object"`
	Created    int64   `json:"created"`
	OwnedBy    string  `json:"owned_by"`
	Parent     *string `json:"parent"`
	MaxContext int     `json:"max_model_len,omitempty"`

	Type        string `json:"type"`
	DisplayName string `json:"display_name"`
	CreatedAt   string `json:"created_at"`
}

// models answers with the tenant's models, or with the one that is named.
func (x *exchange) models(only string) error {
	x.server.Gate.Router.AwaitStart(x.client.Context())
	cards := []modelCard{}
	for _, name := range x.server.Gate.Router.Models() {
		if !x.call.Tenant().MayUse(name.Name) {
			continue
		}
		card := modelCard{
			ID: name.Name, Object: "model", Created: name.Created.Unix(), OwnedBy: "kvrouter", MaxContext: name.MaxContext,
			Type: "model", DisplayName: name.Name, CreatedAt: name.Created.UTC().Format(time.RFC3339),
		}
		if name.Parent != "" && x.call.Tenant().MayUse(name.Parent) {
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
	list := map[string]any{"object": "list", "data": cards, "has_more": false, "first_id": nil, "last_id": nil}
	if len(cards) > 0 {
		list["first_id"], list["last_id"] = cards[0].ID, cards[len(cards)-1].ID
	}
	return x.answerJSON(list)
}
