package pool

import (
	"math"
	"slices"
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
)

// sessionDiscount is the share of its prefill that a request is spared, in the choice alone, on a rank that has served
// its session. The engine may hold more of the conversation than its prompt shows. Load still outweighs it.
const sessionDiscount = 0.25

// favouringSession calls score with a discount for the ranks that have served the request's session,
// unless another has more of the prompt cached.
func (v view) favouringSession(request *Request, s *scratch, score func()) {
	if request.Session == 0 {
		score()
		return
	}
	s.sessionColumns, _ = v.predictions.RememberedHolders([]block.Key{request.Session}, math.MaxInt, s.sessionColumns[:0])
	slices.Sort(s.sessionColumns)
	most := 0
	for i := range s.candidates {
		most = max(most, s.candidates[i].CachedTokens)
	}
	scalePrefill := func(factor float64) {
		for i, rank := range s.ranks {
			_, hasServed := slices.BinarySearch(s.sessionColumns, rank.column)
			if c := &s.candidates[i]; hasServed && c.CachedTokens == most {
				c.Prefill *= factor
			}
		}
	}
	scalePrefill(1 - sessionDiscount)
	defer scalePrefill(1 / (1 - sessionDiscount)) // a booking is charged the real work
	score()
}

// RememberSession notes that a reservation's rank has served its session, as a prediction of one block that no
// prompt has. It returns that prediction, or nil if there is no session.
func (p *Pool) RememberSession(now time.Time, r *Reservation) []block.Key {
	if r.request.Session == 0 || r.rank == nil {
		return nil
	}
	keys := []block.Key{r.request.Session}
	p.Remember(now, r.rank, keys, true)
	return keys
}
