//go:build !amd64 || purego

package jsonrun

func length(data []byte) (n int, ascii bool) { return portableLength(data) }
