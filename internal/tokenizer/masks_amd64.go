//go:build !purego

package tokenizer

import "golang.org/x/sys/cpu"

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
