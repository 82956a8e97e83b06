package zmq

import "sync"

// A long prompt's events fill a frame of hundreds of kilobytes, and new memory for each costs about as much as the read.
const minRecycledBytes, maxRecycledBytes = 16 << 10, 4 << 20

var spareFrames sync.Pool // of *[]byte

// Recycle gives up frames that Receive returned. Their memory may then hold any later message.
func Recycle(frames [][]byte) {
	for _, frame := range frames {
		if minRecycledBytes <= len(frame) && cap(frame) <= maxRecycledBytes {
			spareFrames.Put(new(frame[:0]))
		}
	}
}

// emptyFrame returns a slice to read a frame into, which may have room for some of it.
func emptyFrame(size uint64) []byte {
	if size >= minRecycledBytes {
		if spare, ok := spareFrames.Get().(*[]byte); ok {
			return *spare
		}
	}
	return []byte{}
}
