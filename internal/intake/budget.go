// Package intake reads request bodies into memory, within limits on each and on all together.
//
// A Budget is safe for concurrent use. A Share belongs to one request.
package intake

import (
	"sync/atomic"

	"github.com/kvrouter/kvrouter/internal/openai"
)

// Budget bounds the bytes that the requests of one port hold together.
type Budget struct {
	limit int64
	held  atomic.Int64
}

// NewBudget returns a Budget of limit bytes.
func NewBudget(limit int64) *Budget { return &Budget{limit: limit} }

// Held is how much of the budget is taken.
func (b *Budget) Held() int64 { return b.held.Load() }

// Share is one request's part of a Budget.
type Share struct {
	budget *Budget
	held   int64
}

// NewShare returns a Share that holds nothing yet.
func (b *Budget) NewShare() Share { return Share{budget: b} }

// Take adds to the share, or refuses the request.
func (s *Share) Take(bytes int64) error {
	if s.budget.held.Add(bytes) > s.budget.limit {
		s.budget.held.Add(-bytes)
		return openai.Overloaded("too_many_bytes", "the router already holds its limit of %d bytes of bodies", s.budget.limit)
	}
	s.held += bytes
	return nil
}

// Held is the size of the share.
func (s *Share) Held() int64 { return s.held }

// Release gives all of the share back.
func (s *Share) Release() {
	s.budget.held.Add(-s.held)
	s.held = 0
}
