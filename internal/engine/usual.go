package engine

import (
	"cmp"

	"github.com/kvrouter/kvrouter/internal/openai"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Usual is the part of Addressing that most engines share. A dialect embeds it, and overrides what differs.
type Usual struct{}

// EngineModel returns the adapter's name, or else the base model's.
func (Usual) EngineModel(target Target) string {
	return cmp.Or(target.Adapter.EngineName, ServedName(target.Worker))
}

// Path is the client's own.
func (Usual) Path(_ *openai.Request, asked string) string { return asked }

// TakesSalt is true of every route.
func (Usual) TakesSalt(openai.Endpoint) bool { return true }

// TakesAdapter is true of every route.
func (Usual) TakesAdapter(openai.Endpoint) bool { return true }

// Lacks is true of no route.
func (Usual) Lacks(openai.Endpoint) bool { return false }

// Reusable counts whole blocks, and never the prompt's last token, which an engine always computes.
func (Usual) Reusable(heldTokens, promptTokens, blockSize int) int {
	if promptTokens <= 0 || blockSize <= 0 {
		return 0
	}
	return min(heldTokens, (promptTokens-1)/blockSize*blockSize)
}

// ReloadsLastBlock is false.
func (Usual) ReloadsLastBlock() bool { return false }

// Hint says only whether the scope has an adapter and a salt, since the agent cannot recover either.
func (Usual) Hint(target Target, seed uint64) worker.ScopeHint {
	hint := worker.ScopeHint{Seed: seed}
	if target.Adapter.EngineName != "" {
		hint.AdapterID = 1
	}
	if target.Salt != "" {
		hint.SaltIDs = []uint64{1}
	}
	return hint
}

// HealthPath returns "/health". SGLang's generates a token, and takes a second or more.
func (Usual) HealthPath() string { return "/health" }
