package pool

import (
	"slices"

	"github.com/kvrouter/kvrouter/internal/index"
	"github.com/kvrouter/kvrouter/internal/scheduler"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Pull is a prefix that the chosen rank should copy from another worker instead of computing it.
type Pull struct {
	Source worker.Info
	Rank   int
	Tokens int // past the decision's CachedTokens
}

// A holder is a rank that has the first blocks of a prompt.
type holder struct {
	rank   *Rank
	blocks int
}

// offerPulls gives each candidate with the peer tier the rank that holds the most of the prompt. It reads the
// lookups that price has just left in s, for one variant of a request with one prompt.
func (v view) offerPulls(request *Request, variant int, s *scratch) {
	prompt := &request.variant(variant).Prompts[0]
	var deepest holder
	searched := 0 // the block size that deepest is for
	for i, rank := range s.ranks {
		w, size := rank.Worker, rank.Worker.Status.BlockSize
		if !w.PeerTier || request.VariantOf(w.Status.ID) != variant {
			continue
		}
		if size != searched {
			deepest, searched = v.deepestHolder(request, variant, size, s), size
		}
		if deepest.rank == nil || deepest.rank == rank {
			continue
		}
		held := w.Addressing.Reusable(deepest.blocks*size, prompt.Length, size)
		if more := held - s.candidates[i].CachedTokens; more > 0 {
			sources := s.sourcesOf(i)
			sources.PullTokens, sources.PrefillAfterPull = more, scheduler.PrefillWork(prompt.Length, float64(held))
			s.offers[i].holder = deepest.rank
		}
	}
}

// deepestHolder looks past the candidates, since a worker that is draining or has just lost a stream can still serve its cache.
// It serves only from host memory, and only events show what is there.
func (v view) deepestHolder(request *Request, variant, blockSize int, s *scratch) (deepest holder) {
	prompt := &request.variant(variant).Prompts[0]
	for _, w := range v.workers {
		id := w.Status.ID
		if !w.PeerTier || w.Health >= Ejected || w.Status.BlockSize != blockSize ||
			request.VariantOf(id) != variant || slices.Contains(request.AvoidSources, id) {
			continue
		}
		for _, rank := range w.Ranks {
			if !rank.trustsMirror() {
				continue
			}
			blocks := s.mirrored[rank.column][index.Host]
			if rank.Follower.Windowed() {
				keys := w.reusableKeys(request.keys(prompt, blockSize), prompt.Length)
				blocks = int32(rank.Follower.HitEnd(index.Host, keys[:min(int(blocks), len(keys))]))
			}
			// Between equals, the one with fewer requests has the freer link.
			isFreer := deepest.rank != nil && rank.load.Requests() < deepest.rank.load.Requests()
			if int(blocks) > deepest.blocks || (int(blocks) == deepest.blocks && isFreer) {
				deepest = holder{rank, int(blocks)}
			}
		}
	}
	return deepest
}

// PullMissed says, before Release, that the worker computed what it should have pulled, so that its time is not taken for the link's.
func (r *Reservation) PullMissed() { r.load.TransferMissed() }
