//go:build !purego

package jsonrun

const windowBytes = 32

func length(data []byte) (n int, ascii bool) {
	n, ascii = lengthInWindows(data)
	if n < len(data)&^(windowBytes-1) {
		return n, ascii
	}
	rest, restIsASCII := portableLength(data[n:])
	return n + rest, ascii && restIsASCII
}

// lengthInWindows is portableLength of the whole windows of data. It needs only SSE2, which every x86-64 has.
//
//go:noescape
func lengthInWindows(data []byte) (n int, ascii bool)
