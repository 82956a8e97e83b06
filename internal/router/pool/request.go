package pool

import (
	"slices"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/scheduler"
)

// MaxScoredPrompts is how many prompts of a batch are looked up. The rest count as uncached.
const MaxScoredPrompts = 32

// Prompt is one prompt of a request.
type Prompt struct {
	Length int           // in tokens
	Keys   [][]block.Key // for each of Request.BlockSizes; may cover less than Length
	// StandIns counts the last tokens whose keys only predictions can match, such as those from an unknown image on.
	StandIns int
	// Stored is how many tokens a worker holds if it holds all the keys, where the prompt continues a stored response.
	Stored int
}

// Request is what the pool needs to place a request. It must not change once submitted.
type Request struct {
	Prompts    []Prompt // at least one
	BlockSizes []int
	Hash       uint64 // of the prompts; breaks ties
	Choices    int    // sequences for each prompt; 0 means 1
	MaxTokens  int    // 0 if unknown
	// Guessed says that the keys are not of the engine's tokens, so no event will match them.
	Guessed  bool
	Variants []Variant
	Session  block.Key // names the conversation, within its scope; 0 for none
	// SaltedOn is the route of a request with a salt, and else empty. Some engines take none on some routes.
	SaltedOn openai.Endpoint
	// Route is that of a request which generates nothing, and else empty. Some engines lack some.
	Route openai.Endpoint

	Adapter       string // its engine-side name; empty for the base model
	AdapterSource AdapterSource

	Workers    []string // ids to choose from; empty for all
	Pinned     bool     // Workers names the one worker to use, even if it is draining
	Avoid      IDs      // workers to use only if there is no other
	Exclude    IDs      // workers not to use at all
	SkipQueue  bool
	Priority   int // higher goes first
	PrefillEnd scheduler.PrefillEnd
	Candidates int // how many of the best to report

	// Split must be SplitNever for a request that is unsafe to split. A batch, or one with several choices, is never split.
	// Workers and Pinned are about the worker that answers, while Avoid and Exclude hold for both legs.
	Split scheduler.SplitMode
	// PrefillWorker pins the prefill leg, even to a draining worker, and so forces a split if Split allows one.
	PrefillWorker string
	// Rank and PrefillRank are the one rank of a worker to use for each leg; nil for any.
	Rank, PrefillRank *int
	// AnyRole says that a worker of any role will do alone: no prompt is run, or the caller pairs workers itself.
	AnyRole      bool
	MayPull      bool     // the caller can act on Decision.Pull
	AvoidSources []string // workers not to pull from; those in Exclude may still be

	Tenant string  // empty for the one anonymous tenant
	Weight float64 // the tenant's share of a busy fleet, against the others'; 0 means 1
}

func (r *Request) owner() scheduler.Owner {
	return scheduler.Owner{Tenant: r.Tenant, Weight: r.Weight, Priority: r.Priority}
}

// AdapterSource says which workers can serve an adapter.
type AdapterSource uint8

// Where adapters come from.
const (
	Preloaded AdapterSource = iota // only the workers that list it
	Registry                       // also those whose agent can load it
	Forwarded                      // any, since the engines resolve names themselves
)

func (r *Request) keys(prompt *Prompt, blockSize int) []block.Key {
	if i := slices.Index(r.BlockSizes, blockSize); i >= 0 && i < len(prompt.Keys) {
		return prompt.Keys[i]
	}
	return nil
}

func (r *Request) scoredPrompts() []Prompt { return r.Prompts[:min(len(r.Prompts), MaxScoredPrompts)] }
