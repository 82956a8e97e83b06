//go:build !amd64 || purego

package tokenizer

import "slices"

// Without vector instructions, masks cost more than scanning one character at a time.
const haveMasks = false

func classify(*[windowBytes]byte, *masks) { panic("tokenizer: no masks on this processor") }

func spreadBits(*[windowBytes]uint32, uint32, uint64) int {
	panic("tokenizer: no masks on this processor")
}

func (c *wordCache) aim(b *probeBatch, text []byte, bounds []uint32) []uint16 {
	return c.aimPortably(b, text, bounds)
}

func prefetch(*wordSlot) {}

func copyHits(c *wordCache, out []uint32, probes []probe) (words, ids int) {
	return c.copyHitsPortably(out, probes)
}

func lowest(values *[laneSize]uint32) uint32 { return slices.Min(values[:]) }
