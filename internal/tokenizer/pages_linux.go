package tokenizer

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	hugePageBytes = 2 << 20
	slotBytes     = int(unsafe.Sizeof(wordSlot{}))
)

// newSlots returns a table that lies on huge pages if it can. On small ones, most lookups also miss
// the processor's cache of page addresses, and even a prefetch waits for that.
func newSlots(count int) []wordSlot {
	if count*slotBytes < hugePageBytes {
		return make([]wordSlot, count)
	}
	slots := make([]wordSlot, count+hugePageBytes/slotBytes)
	unaligned := int(-uintptr(unsafe.Pointer(&slots[0])) % hugePageBytes)
	slots = slots[unaligned/slotBytes:][:count:count]
	for i := 0; i < count; i += hugePageBytes / slotBytes {
		slots[i].high.Store(0) // the kernel passes over memory that was never written
	}
	// Unlike MADV_HUGEPAGE, this leaves no mark on the heap once the table is freed. It fails
	// before Linux 6.1 and without free huge pages, which only costs speed.
	_ = unix.Madvise(unsafe.Slice((*byte)(unsafe.Pointer(&slots[0])), count*slotBytes), unix.MADV_COLLAPSE)
	return slots
}
