package pool

import (
	"cmp"
	"math"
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
func (v view) deepestHolder(request *Request, variant, blockSize int, s *scratch) (deepest holder) {
	prompt := &request.variant(variant).Prompts[0]
	if !s.isPartial {
		for _, rank := range v.ranks {
			deepest.consider(request, variant, blockSize, rank, s.mirrored[rank.column][index.Host])
		}
		return deepest
	}
	deepest = v.deepestAmong(s.holders.columns, request, blockSize)
	if rest := s.holders.restMirrored; deepest.blocks <= rest {
		for i, rank := range s.ranks {
			if w := rank.Worker; w.PeerTier && s.candidates[i].CachedTokens < w.Addressing.Reusable(rest*blockSize, prompt.Length, blockSize) {
				all, _ := v.mirror.Holders(request.keys(prompt, blockSize), math.MaxInt, nil)
				return v.deepestAmong(all, request, blockSize)
			}
		}
	}
	return deepest
}

func (v view) deepestAmong(columns []int, request *Request, blockSize int) (deepest holder) {
	keys := request.keys(&request.Prompts[0], blockSize)
	for _, column := range columns {
		if rank := v.byColumn[column]; rank != nil {
			deepest.consider(request, -1, blockSize, rank, v.mirror.OverlapOf(column, keys)[index.Host])
		}
	}
	return deepest
}

// consider takes a rank that has so many blocks in host memory. It serves only from there, and only events show what is there.
func (deepest *holder) consider(request *Request, variant, blockSize int, rank *Rank, blocks int32) {
	w := rank.Worker
	if blocks == 0 || int(blocks) < deepest.blocks || !w.PeerTier || w.Health >= Ejected || w.Status.BlockSize != blockSize || !rank.trustsMirror() ||
		request.VariantOf(w.Status.ID) != variant || slices.Contains(request.AvoidSources, w.Status.ID) {
		return
	}
	if rank.Follower.Windowed() {
		prompt := &request.variant(variant).Prompts[0]
		keys := w.reusableKeys(request.keys(prompt, blockSize), prompt.Length)
		blocks = int32(rank.Follower.HitEnd(index.Host, keys[:min(int(blocks), len(keys))]))
	}
	if int(blocks) > deepest.blocks || (blocks > 0 && int(blocks) == deepest.blocks && rank.isFreer(deepest.rank)) {
		*deepest = holder{rank, int(blocks)}
	}
}

// isFreer prefers the source with fewer requests, which has the freer link.
func (r *Rank) isFreer(other *Rank) bool {
	return cmp.Or(r.load.Requests()-other.load.Requests(), cmp.Compare(r.Worker.Status.ID, other.Worker.Status.ID), r.Number-other.Number) < 0
}

// PullMissed says, before Release, that the worker computed what it should have pulled, so that its time is not taken for the link's.
func (r *Reservation) PullMissed() { r.load.TransferMissed() }
