//go:build !purego

package tokenizer

import (
	"slices"

	"golang.org/x/sys/cpu"
)

var haveMasks = cpu.X86.HasAVX2 && cpu.X86.HasBMI1 && cpu.X86.HasPOPCNT

// classify fills in the masks of a window.
//
//go:noescape
func classify(window *[windowBytes]byte, m *masks)

// spreadBits stores base plus the position of each set bit, and returns how many there are. It may
// write anything to the rest of offsets.
//
//go:noescape
func spreadBits(offsets *[windowBytes]uint32, base uint32, set uint64) int

func (c *wordCache) aim(b *probeBatch, text []byte, bounds []uint32) []uint16 {
	_, _ = b.probes[len(bounds)-2], text[:bounds[len(bounds)-1]+16] // the assembly checks no bounds
	return b.long[:aimAndPrefetch(c, b, text, bounds)]
}

// aimAndPrefetch is aimPortably, and also asks for each slot. It returns the number of long words.
//
//go:noescape
func aimAndPrefetch(c *wordCache, b *probeBatch, text []byte, bounds []uint32) int

//go:noescape
func prefetch(slot *wordSlot)

// copyHits is copyHitsPortably, except that it may stop early where two keys start alike. On
// this processor a plain load is as ordered as an atomic one.
//
//go:noescape
func copyHits(c *wordCache, out []uint32, probes []probe) (words, ids int)

func lowest(values *[laneSize]uint32) uint32 {
	if haveMasks {
		return lowestAVX2(values)
	}
	return slices.Min(values[:])
}

//go:noescape
func lowestAVX2(values *[laneSize]uint32) uint32
