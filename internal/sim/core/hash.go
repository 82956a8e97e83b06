package core

import "math/bits"

// The simulator hashes blocks in a way of its own, which shares nothing with
// the router's keys. A test could otherwise pass on a fault common to both.

func mix(state, value uint64) uint64 {
	high, low := bits.Mul64(state^value^0xA0761D6478BD642F, 0xE7037ED1A0B428DB)
	return high ^ low
}

func mixString(state uint64, s string) uint64 {
	state = mix(state, uint64(len(s)))
	for i := range len(s) {
		state = mix(state, uint64(s[i]))
	}
	return state
}

func (c *cache) rootHash(scope Scope) uint64 {
	return mixString(mixString(mixString(c.seed, scope.Adapter), scope.Version), scope.Salt)
}

// hashBlock hashes the tokens of the block at a position in a prompt.
func (c *cache) hashBlock(parent uint64, prompt *Prompt, position int, tokens []uint32) uint64 {
	hash := mix(parent, uint64(len(tokens)))
	for ; len(tokens) >= 2; tokens = tokens[2:] {
		hash = mix(hash, uint64(tokens[0])<<32|uint64(tokens[1]))
	}
	if len(tokens) == 1 {
		hash = mix(hash, uint64(tokens[0]))
	}
	for _, media := range prompt.Media {
		if media.Overlaps(position*c.blockSize, c.blockSize) {
			hash = mixString(hash, media.ID)
		}
	}
	return hash
}

// Overlaps reports whether the item covers any of length tokens from start.
func (m Media) Overlaps(start, length int) bool {
	return m.Start < start+length && start < m.Start+m.Length
}

// hashChain hashes every full block of the prompt and of its known output.
func (c *cache) hashChain(prompt Prompt) []uint64 {
	count := max(0, len(prompt.Tokens)-c.lookahead) / c.idsPerBlock
	if c.idsPerBlock != c.blockSize {
		count = min(count, prompt.Length/c.blockSize)
	}
	hashes := make([]uint64, count)
	hash := c.rootHash(prompt.Scope)
	for i := range hashes {
		hash = c.hashBlock(hash, &prompt, i, prompt.Tokens[i*c.idsPerBlock:(i+1)*c.idsPerBlock+c.lookahead])
		hashes[i] = hash
	}
	return hashes
}

func (c *cache) parentHash(prompt *Prompt, hashes []uint64, position int) uint64 {
	if position == 0 {
		return c.rootHash(prompt.Scope)
	}
	return hashes[position-1]
}
