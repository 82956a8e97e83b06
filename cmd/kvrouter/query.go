package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"unicode/utf8"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

const maxQueryBytes = 64 << 20

type queryCommand struct {
	Prompt    string     `arg:"" optional:"" help:"The prompt, as text in quotes."`
	Request   *os.File   `placeholder:"FILE" help:"A body for chat, completions, /v1/messages or /v1/responses instead; - for standard input."`
	TokenIDs  []uint32   `name:"token-ids" placeholder:"ID" help:"Token ids instead, with commas."`
	Model     string     `placeholder:"NAME" help:"A base model or an adapter. It may be left out if only one model is served."`
	CacheSalt string     `placeholder:"TEXT" help:"The request's cache salt."`
	Tenant    string     `placeholder:"NAME" help:"The tenant to ask for."`
	Flags     adminFlags `embed:""`
}

// Run prints the candidates, best first.
func (c *queryCommand) Run(ctx context.Context) error {
	query := &pb.QueryRequest{Model: c.Model, CacheSalt: c.CacheSalt, Tenant: c.Tenant, Prompt: c.Prompt, TokenIds: c.TokenIDs}
	if c.Request != nil {
		body, err := readAtMost(asUTF8(c.Request), maxQueryBytes)
		if err != nil {
			return fmt.Errorf("--request: %w", err)
		}
		query.RequestJson = string(body)
	}
	given := []bool{query.Prompt != "", query.RequestJson != "", len(query.TokenIds) > 0}
	if len(slices.DeleteFunc(given, func(is bool) bool { return !is })) != 1 {
		return errors.New("give one of a prompt, --request FILE and --token-ids")
	}
	if !utf8.ValidString(query.Prompt) || !utf8.ValidString(query.RequestJson) {
		return errors.New("the prompt is not UTF-8 text; save it in that encoding")
	}
	var reply pb.QueryResponse
	return c.Flags.show(ctx, http.MethodPost, "/v1/router/query", query, &reply, func(t *table) {
		t.line("It would go to %s, which has %d of its %d tokens cached.", reply.Worker.GetId(), reply.CachedTokens, reply.PromptTokens)
		if leg := reply.Prefill; leg != nil {
			t.line("It would be split, with the prompt computed on %s, which has %d cached.", leg.Worker.GetId(), leg.CachedTokens)
		}
		t.line("")
		t.row("WORKER", "RANK", "CACHED TOKENS", "COST")
		for _, candidate := range reply.Candidates {
			t.row(candidate.Worker.GetId(), candidate.Worker.GetDpRank(), candidate.CachedTokens, whole(candidate.Cost))
		}
	})
}
