//go:build !linux

package tokenizer

func newSlots(count int) []wordSlot { return make([]wordSlot, count) }
