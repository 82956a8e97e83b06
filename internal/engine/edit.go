package engine

import (
	"bytes"
	"net/http"
	"strconv"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/openai"
)

// RankHeader picks a data-parallel rank in vLLM and SGLang.
const RankHeader = "X-Data-Parallel-Rank"

// SetRank addresses the target's rank, and overrules a rank that the client chose.
func SetRank(header http.Header, target Target) {
	if target.Ranks > 1 {
		header.Set(RankHeader, strconv.Itoa(target.Rank))
	} else {
		header.Del(RankHeader)
	}
}

// SetModel names the model, unless the request already does so.
func SetModel(request *openai.Request, edits *openai.Edits, model string) {
	if request.Model != model {
		edits.SetString("model", model)
	}
}

// SetSalt writes the salt into a request, or takes it out where it means nothing.
// Where it matters and the engine would ignore it, the request is refused.
func SetSalt(request *openai.Request, edits *openai.Edits, target Target, honoured bool) error {
	switch {
	case target.Salt == "" || !request.Endpoint.NeedsSalt():
		edits.Delete("cache_salt")
	case honoured:
		edits.SetString("cache_salt", target.Salt)
	default:
		return apierror.Invalid("cache_salt", "this model's engine (%s) takes no cache salt on %s, so it cannot keep a salted "+
			"request's cache apart there, and every request of a tenant is salted; use /v1/chat/completions", target.Worker.Engine, request.Endpoint)
	}
	return nil
}

// RefuseAdapter is the error for a route on which the engine would answer with the base model.
func RefuseAdapter(request *openai.Request, target Target) error {
	return apierror.Invalid("model", "this model's engine (%s) cannot use an adapter on %s; "+
		"use /v1/chat/completions or /v1/completions", target.Worker.Engine, request.Endpoint)
}

// RenderBody returns a request's body as it is sent to be tokenized: for the
// base model, which needs no adapter to be loaded, and not streamed.
func RenderBody(request *openai.Request, target Target, edits *openai.Edits) []byte {
	edits.SetString("model", ServedName(target.Worker))
	for _, name := range []string{"nvext", "stream", "stream_options", "cache_salt"} {
		edits.Delete(name)
	}
	return bytes.Join(request.Splice(edits), nil)
}
