package engine

import (
	"context"
	"errors"
	"slices"
)

// Models is an engine's answer to /v1/models.
type Models struct {
	Names      []string // of the base model; never empty
	Adapters   []string // never nil
	Owner      string
	Root       string // where the base model was loaded from
	MaxContext int
}

// Models lists what the engine serves. An entry with a parent is an adapter.
func (c *Client) Models(ctx context.Context) (Models, error) {
	var reply struct {
		Data []struct {
			ID, Root, Parent string
			Owner            string `json:"owned_by"`
			MaxContext       int    `json:"max_model_len"`
		}
	}
	if err := c.Get(ctx, "/v1/models", &reply); err != nil {
		return Models{}, err
	}
	models := Models{Adapters: []string{}}
	for _, entry := range reply.Data {
		switch {
		case entry.ID == "":
		case entry.Parent != "":
			models.Adapters = append(models.Adapters, entry.ID)
		case models.Names == nil:
			models.Owner, models.Root, models.MaxContext = entry.Owner, entry.Root, entry.MaxContext
			fallthrough
		default:
			models.Names = append(models.Names, entry.ID)
		}
	}
	if models.Names == nil {
		return Models{}, errors.New("the engine lists no model at /v1/models")
	}
	slices.Sort(models.Adapters)
	models.Adapters = slices.Compact(models.Adapters)
	return models, nil
}

// Facts returns what the list tells.
func (m Models) Facts() Facts {
	return Facts{Models: m.Names, Tokenizer: m.Root, MaxContext: m.MaxContext}
}
