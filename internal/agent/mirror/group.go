package mirror

import "github.com/kvrouter/kvrouter/internal/engine"

// A hashGroup holds the blocks of one cache group that are known by their hashes alone.
//
// For a window group, that is all of them: its hashes are those of the followed group, which has the
// tokens. For any other, they are offloaded blocks that no store on the GPU has placed in a chain yet.
// An engine that pulls a prefix from a peer announces it in that order.
type hashGroup struct {
	id        int
	lookback  int // see engine.Event.Lookback; 0 unless it is a window group
	blockSize int
	blocks    table[copies]
}

func (g *hashGroup) isWindow() bool { return g.lookback > 0 }

func (g *hashGroup) copiesOf(hash uint64) copies {
	if _, held := g.blocks.find(hash); held != nil {
		return *held
	}
	return 0
}

// change applies an event to one of its blocks.
func (g *hashGroup) change(hash uint64, event *engine.Event) {
	if event.Kind == engine.Stored {
		_, held, added := g.blocks.claim(hash)
		if added {
			*held = 0
		}
		*held = held.after(event)
	} else if id, held := g.blocks.find(hash); held != nil {
		g.setCopies(id, held.after(event))
	}
}

// take removes a block, and returns the copies that it had.
func (g *hashGroup) take(hash uint64) copies {
	id, held := g.blocks.find(hash)
	if held == nil {
		return 0
	}
	g.blocks.delete(id)
	return *held
}

func (g *hashGroup) clearDevice() {
	for id, held := range g.blocks.all() {
		g.setCopies(id, *held&^gpuCopies)
	}
}

func (g *hashGroup) clear() { g.blocks = table[copies]{} }

func (g *hashGroup) setCopies(id entryID, c copies) {
	if *g.blocks.at(id) = c; c == 0 {
		g.blocks.delete(id)
	}
}
