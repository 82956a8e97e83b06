package engine

import (
	"context"
	"errors"
	"net/http"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// ErrUnsupported says that an engine has no route for what was asked.
var ErrUnsupported = errors.New("the engine does not support this")

// Target is where a request is going, and in which scope.
type Target struct {
	Worker  worker.Info
	Rank    int
	Ranks   int
	Adapter worker.Adapter // the zero value is the base model
	Salt    string         // empty for none
}

// Addressing is the part of a dialect that routers use. Its methods are pure,
// except Render, and safe for concurrent use.
type Addressing interface {
	// EngineModel is the value of model that selects the target's adapter or base model.
	EngineModel(Target) string
	// Address adds the edits and headers that select the target's model, salt and
	// rank. It sets or deletes cache_salt as the endpoint allows. It fails with an
	// *apierror.Error when it would have to drop a salt that guards cached blocks.
	Address(request *openai.Request, target Target, edits *openai.Edits, header http.Header) error
	// Path is where the engine serves a request that its client sent to a path.
	Path(request *openai.Request, asked string) string
	// TakesSalt reports whether the engine keeps salts apart on a route that runs the model.
	TakesSalt(openai.Endpoint) bool
	// TakesAdapter reports whether the engine obeys an adapter on a route.
	TakesAdapter(openai.Endpoint) bool
	// Lacks reports whether the engine is known not to have a route.
	Lacks(openai.Endpoint) bool
	// Reusable is the cached_tokens that the engine reports for a prompt of
	// promptTokens when it holds the first heldTokens, a whole number of blocks.
	Reusable(heldTokens, promptTokens, blockSize int) int
	// ReloadsLastBlock reports whether a prompt of whole blocks that is offloaded to its end counts as cached to its end.
	ReloadsLastBlock() bool
	// Hint describes a scope to the agent of a worker whose events hide it.
	Hint(target Target, seed uint64) worker.ScopeHint
	// Resumption says how the engine can continue a broken stream.
	Resumption() Resumption
	// HealthPath is a route that answers 200 while the engine can serve.
	HealthPath() string
	// Render asks the engine for the token ids of each prompt in a request. It
	// fails with ErrUnsupported if the engine has no way to tell.
	Render(ctx context.Context, client *Client, request *openai.Request, target Target) ([][]uint32, error)
	// Advice names the engine's flags that cure a problem; it may be empty.
	Advice(worker.ProblemKind) string
}

// AdapterHost is the part of a dialect that puts adapters into an engine. Both
// calls succeed when there is nothing to do.
type AdapterHost interface {
	LoadAdapter(ctx context.Context, client *Client, adapter worker.Adapter) error
	UnloadAdapter(ctx context.Context, client *Client, adapter worker.Adapter) error
}
