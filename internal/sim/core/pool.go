package core

// pool is the physical blocks of one tier. A block that no request holds keeps
// its content until it is handed out again, least recently released first.
type pool struct {
	size   int
	used   int              // blocks with references
	named  int              // blocks with a hash
	blocks []physical       // grows on demand; index 0 anchors the idle ring and means "none"
	blank  []int32          // idle and without content, so handed out first
	oldest map[uint64]int32 // hash to its first copy
}

type physical struct {
	hash         uint64
	refs         int32
	prev, next   int32 // in the idle ring
	older, newer int32 // in the ring of copies of the same hash
	named        bool
}

func newPool(size int) *pool {
	return &pool{size: size, blocks: make([]physical, 1), oldest: map[uint64]int32{}}
}

func (p *pool) free() int { return p.size - p.used }

// find returns a block with the hash, or 0.
func (p *pool) find(hash uint64) int32 { return p.oldest[hash] }

// leading counts the hashes before the first one that is missing.
func (p *pool) leading(hashes []uint64) int {
	for i, hash := range hashes {
		if p.find(hash) == 0 {
			return i
		}
	}
	return len(hashes)
}

// allocate hands out a block and says what it held. One must be free.
func (p *pool) allocate() (id int32, hash uint64, evicted bool) {
	switch {
	case len(p.blank) > 0:
		id, p.blank = p.blank[len(p.blank)-1], p.blank[:len(p.blank)-1]
	case len(p.blocks) <= p.size:
		id, p.blocks = int32(len(p.blocks)), append(p.blocks, physical{})
	default:
		id = p.blocks[0].next
		hash, evicted = p.blocks[id].hash, true
		p.unlink(id)
		p.unname(id)
	}
	p.blocks[id].refs = 1
	p.used++
	return id, hash, evicted
}

// retain adds a reference to a block that find returned.
func (p *pool) retain(id int32) {
	if p.blocks[id].refs == 0 {
		p.unlink(id)
		p.used++
	}
	p.blocks[id].refs++
}

func (p *pool) release(id int32) {
	b := &p.blocks[id]
	if b.refs--; b.refs > 0 {
		return
	}
	p.used--
	if !b.named {
		p.blank = append(p.blank, id)
		return
	}
	b.prev, b.next = p.blocks[0].prev, 0
	p.blocks[b.prev].next, p.blocks[0].prev = id, id
}

func (p *pool) unlink(id int32) {
	b := &p.blocks[id]
	p.blocks[b.prev].next, p.blocks[b.next].prev = b.next, b.prev
}

// name makes a held block findable, after any other copies.
func (p *pool) name(id int32, hash uint64) {
	b := &p.blocks[id]
	b.hash, b.named = hash, true
	p.named++
	first := p.oldest[hash]
	if first == 0 {
		p.oldest[hash], b.older, b.newer = id, id, id
		return
	}
	b.older, b.newer = p.blocks[first].older, first
	p.blocks[b.older].newer, p.blocks[first].older = id, id
}

func (p *pool) unname(id int32) {
	b := &p.blocks[id]
	b.named = false
	p.named--
	if b.newer == id {
		delete(p.oldest, b.hash)
		return
	}
	p.blocks[b.older].newer, p.blocks[b.newer].older = b.newer, b.older
	if p.oldest[b.hash] == id {
		p.oldest[b.hash] = b.newer
	}
}

// drop forgets the content of a block that find returned.
func (p *pool) drop(id int32) {
	p.retain(id)
	p.unname(id)
	p.release(id)
}

func (p *pool) wipe() {
	for id := range p.blocks {
		if p.blocks[id].named {
			p.drop(int32(id))
		}
	}
}
