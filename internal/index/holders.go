package index

import "github.com/kvrouter/kvrouter/internal/block"

// Lookup takes a step for each holder, and a whole fleet may hold a system prompt.
// These calls take the place of one there: they list the few that hold more, and ask about any other column by itself.

// Holders implements Reader.
func (t *Tree) Holders(keys []block.Key, limit int, columns []int) (_ []int, rest int) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.radix.listHolders(keys, limit, columns)
}

// OverlapOf implements Reader.
func (t *Tree) OverlapOf(column int, keys []block.Key) (overlap Overlap) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if column < len(t.shown) && t.shown[column] != nil {
		for tier, h := range t.shown[column] {
			overlap[tier] = t.radix.heldBy(h, keys)
		}
	}
	return overlap
}

// InFlightHolders is Reader.Holders for the prompts in flight.
func (p *Predictions) InFlightHolders(keys []block.Key, limit int, columns []int) (_ []int, rest int) {
	return p.inFlight.listHolders(keys, limit, columns)
}

// RememberedHolders is Reader.Holders for the finished prompts.
func (p *Predictions) RememberedHolders(keys []block.Key, limit int, columns []int) (_ []int, rest int) {
	return p.remembered.listHolders(keys, limit, columns)
}

// OverlapsOf is Reader.OverlapOf for both kinds of prediction.
func (p *Predictions) OverlapsOf(column int, keys []block.Key) (inFlight, remembered Overlap) {
	if p.Nodes() > 0 && column < len(p.columns) && p.columns[column] != nil {
		c := p.columns[column]
		inFlight[Device], remembered[Device] = p.inFlight.heldBy(c.inFlight, keys), p.remembered.heldBy(c.remembered, keys)
	}
	return inFlight, remembered
}

// examples is how many holders of a widely held prefix are listed, to show that it is there to be had.
const examples = 4

// listHolders stops at the first node with few enough holders, since they include those of every deeper node.
func (r *radix) listHolders(keys []block.Key, limit int, columns []int) (_ []int, rest int) {
	var wide []holding
	for n := (*node)(nil); rest < len(keys); {
		if n = r.child(n, keys[rest]); n == nil {
			break
		}
		if len(n.holdings) <= limit {
			columns = appendColumns(columns, n.holdings)
			break
		}
		matched := commonPrefix(n.keys, keys[rest:])
		if wide, rest = n.holdings, rest+matched; matched < len(n.keys) {
			break
		}
	}
	return appendColumns(columns, wide[:min(len(wide), examples)]), rest
}

func appendColumns(columns []int, holdings []holding) []int {
	for i := range holdings {
		if column := holdings[i].holder.column; column != hidden {
			columns = append(columns, int(column))
		}
	}
	return columns
}

func (r *radix) heldBy(h *holder, keys []block.Key) (blocks int32) {
	for n := (*node)(nil); h.blocks > 0 && int(blocks) < len(keys); {
		if n = r.child(n, keys[blocks]); n == nil {
			break
		}
		held := n.holdingOf(h)
		if held == nil {
			break
		}
		matched := min(held.blocks, int32(commonPrefix(n.keys, keys[blocks:])))
		if blocks += matched; int(matched) < len(n.keys) {
			break
		}
	}
	return blocks
}
