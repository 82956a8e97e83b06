package monitor

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/router/pool"
)

const (
	// maxLinkedRanks is the largest fleet whose links are all opened ahead of need. vLLM keeps 128 for each rank.
	maxLinkedRanks = 64
	// maxLinks bounds those that are remembered. Forgetting one costs only the prediction of its next pull.
	maxLinks = 1 << 16
	// handshakeTime is how long a link may take to open.
	handshakeTime = 2 * time.Second
)

// A link joins the peer tiers of two ranks, in both directions. The first request that names one rank to the other
// only opens it, and pulls nothing. It is known by the ranks' epochs, since it ends when either restarts.
type link [2]uint64

func linkBetween(a, b *pool.Rank) link {
	first, second := a.Worker.Status.Ranks[a.Number].Epoch, b.Worker.Status.Ranks[b.Number].Epoch
	return link{min(first, second), max(first, second)}
}

// UseLink notes that a request names one rank to another. It reports whether it is the first, and whether their link has had time to open.
func (g *Group) UseLink(now time.Time, a, b *pool.Rank) (isFirst, isOpen bool) {
	used := linkBetween(a, b)
	if since, exists := g.links[used]; exists {
		return false, now.Sub(since) > handshakeTime
	}
	if g.links == nil || len(g.links) >= maxLinks {
		g.links = map[link]time.Time{}
	}
	g.links[used] = now
	return true, false
}

// UnlinkedPeer returns a rank that this one may come to pull from or serve, and has no link to; or nil.
func (g *Group) UnlinkedPeer(own *pool.Rank) *pool.Rank {
	if len(g.monitors)*len(own.Worker.Ranks) > maxLinkedRanks {
		return nil
	}
	for _, m := range g.monitors {
		other := m.worker
		if !other.PeerTier || other.Health != pool.Healthy || other.Busy || other.Status.BlockSize != own.Worker.Status.BlockSize {
			continue
		}
		for _, peer := range other.Ranks {
			if _, exists := g.links[linkBetween(own, peer)]; !exists && peer != own {
				return peer
			}
		}
	}
	return nil
}
