//go:build !amd64 || purego

package tokenizer

// Without vector instructions, masks cost more than scanning one character at a time.
const haveMasks = false

func classify(*[windowBytes]byte, *masks) { panic("tokenizer: no masks on this processor") }

func spreadBits(*[windowBytes]uint32, uint32, uint64) int {
	panic("tokenizer: no masks on this processor")
}
