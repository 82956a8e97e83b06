package index

import (
	"time"

	"github.com/kvrouter/kvrouter/internal/block"
)

// maxRemembered bounds one column's finished prompts.
const maxRemembered = 1 << 14

// Predictions are the prefixes that real routes leave behind: prompts in flight,
// and finished ones that no event will confirm.
type Predictions struct {
	inFlight, remembered radix
	columns              []*predictedColumn
	marks                block.Key
	scratch              []block.Key
}

type predictedColumn struct {
	inFlight, remembered *holder
	openPrompts          int
	memories             []memory // oldest first
}

type memory struct {
	tip     *node
	expires time.Time
}

// An OpenPrompt is one prompt in flight. The zero value is none.
type OpenPrompt struct {
	column *predictedColumn
	tip    *node
}

// PredictionReader is the read-only side of Predictions.
type PredictionReader interface {
	InFlight(keys []block.Key, overlaps []Overlap)
	Remembered(keys []block.Key, overlaps []Overlap)
	InFlightHolders(keys []block.Key, limit int, columns []int) (_ []int, rest int)
	RememberedHolders(keys []block.Key, limit int, columns []int) (_ []int, rest int)
	OverlapsOf(column int, keys []block.Key) (inFlight, remembered Overlap)
	Sharers(prefix []block.Key) int
	BlocksInFlight(column int) int
}

// InFlight is Reader.Lookup for the prompts in flight.
func (p *Predictions) InFlight(keys []block.Key, overlaps []Overlap) {
	p.inFlight.lookup(keys, overlaps)
}

// Remembered is Reader.Lookup for the finished prompts.
func (p *Predictions) Remembered(keys []block.Key, overlaps []Overlap) {
	p.remembered.lookup(keys, overlaps)
}

// Sharers counts the prompts in flight, on any column, that start with prefix.
func (p *Predictions) Sharers(prefix []block.Key) int {
	if len(prefix) == 0 {
		return 0
	}
	depth := AnchorFor(len(prefix) - 1)
	if n, _ := p.inFlight.find(depth, prefix[depth:]); n != nil {
		return int(n.chains)
	}
	return 0
}

// BlocksInFlight counts the distinct blocks of a column's prompts in flight.
func (p *Predictions) BlocksInFlight(column int) int {
	if column >= len(p.columns) || p.columns[column] == nil {
		return 0
	}
	return p.columns[column].inFlight.blocks - p.columns[column].openPrompts
}

// BlocksRemembered counts the distinct blocks of a column's finished prompts.
func (p *Predictions) BlocksRemembered(column int) int {
	if column >= len(p.columns) || p.columns[column] == nil {
		return 0
	}
	return p.columns[column].rememberedBlocks()
}

// AddOpen predicts a prompt until it is given to RemoveOpen.
func (p *Predictions) AddOpen(column int, keys []block.Key) OpenPrompt {
	c := p.column(column)
	tip := p.addChain(&p.inFlight, c.inFlight, keys)
	if tip == nil {
		return OpenPrompt{}
	}
	c.openPrompts++
	for n := tip; n != nil; n = n.parent {
		n.chains++
	}
	return OpenPrompt{c, tip}
}

// RemoveOpen takes a prediction back, and leaves what other open prompts share with it. It is idempotent.
func (p *Predictions) RemoveOpen(f *OpenPrompt) {
	if f.tip == nil {
		return
	}
	for n := f.tip; n != nil; n = n.parent {
		n.chains--
	}
	f.column.openPrompts--
	p.inFlight.retreat(f.column.inFlight, f.tip, 0)
	*f = OpenPrompt{}
}

// Remember predicts a finished prompt until it expires. Past capacity blocks, the
// oldest prompts lose the blocks that no newer one shares, as in an engine's LRU.
func (p *Predictions) Remember(column int, keys []block.Key, expires time.Time, capacity int) {
	c := p.column(column)
	if tip := p.addChain(&p.remembered, c.remembered, keys[:min(len(keys), capacity)]); tip != nil {
		c.memories = append(c.memories, memory{tip, expires})
	}
	for len(c.memories) > maxRemembered || c.rememberedBlocks() > capacity {
		p.forgetOldest(c)
	}
}

// Expire forgets those of a column's prompts whose time has come.
func (p *Predictions) Expire(column int, now time.Time) {
	if column >= len(p.columns) {
		return
	}
	for c := p.columns[column]; c != nil && len(c.memories) > 0 && !c.memories[0].expires.After(now); {
		p.forgetOldest(c)
	}
}

// Forget drops a column's finished prompts.
func (p *Predictions) Forget(column int) {
	for c := p.column(column); len(c.memories) > 0; {
		p.forgetOldest(c)
	}
}

// Close frees a column's number. Its open prompts stop counting, and must still be removed.
func (p *Predictions) Close(column int) {
	p.Forget(column)
	p.columns[column].inFlight.column = hidden
	p.columns[column] = nil
}

// Nodes counts the runs that predictions take.
func (p *Predictions) Nodes() int { return p.inFlight.nodes + p.remembered.nodes }

func (p *Predictions) column(column int) *predictedColumn {
	for len(p.columns) <= column {
		p.columns = append(p.columns, nil)
	}
	if p.columns[column] == nil {
		p.columns[column] = &predictedColumn{
			inFlight:   p.inFlight.newHolder(column, Device),
			remembered: p.remembered.newHolder(column, Device),
		}
	}
	return p.columns[column]
}

// addChain ends the chain in a mark that no other chain has. That makes every chain
// a leaf, so taking one back is a retreat to the nearest fork, with no reference counts.
func (p *Predictions) addChain(tree *radix, h *holder, keys []block.Key) *node {
	if len(keys) == 0 {
		return nil
	}
	p.marks += 0x9E3779B97F4A7C15
	p.scratch = append(append(p.scratch[:0], keys...), p.marks)
	tip, _ := tree.store(h, 0, p.scratch) // fails only if two keys collide, and then predicts nothing
	return tip
}

func (p *Predictions) forgetOldest(c *predictedColumn) {
	p.remembered.retreat(c.remembered, c.memories[0].tip, 0)
	c.memories[0] = memory{}
	if c.memories = c.memories[1:]; len(c.memories) == 0 {
		c.memories = nil
	}
}

func (c *predictedColumn) rememberedBlocks() int { return c.remembered.blocks - len(c.memories) }
