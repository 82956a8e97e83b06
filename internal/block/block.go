// Package block names the blocks of a prompt.
//
// Requests and engine events are hashed by the same functions here, so the two
// cannot disagree. Everything in the package is pure and safe for concurrent use.
package block

import (
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/zeebo/xxh3"
	"lukechampine.com/blake3"
)

// Key names one block together with everything before it: the earlier blocks,
// the block size and the Scope. Equal keys therefore mean equal prefixes.
type Key uint64

// Scope is a namespace of the KV cache. Prompts in different scopes share no
// keys. It keeps only a digest, so it can travel where a salt must not.
type Scope struct{ seed Key }

// NewScope returns the scope of a canonical model name, an adapter's
// engine-side name and a cache salt. An empty part is absent.
func NewScope(model, adapter, salt string) Scope {
	var buffer [256]byte
	input := buffer[:0]
	// Tags and lengths keep adapter "x" apart from salt "x", and "ab"+"c" from "a"+"bc".
	for tag, part := range [...]string{model, adapter, salt} {
		input = append(input, byte(tag))
		input = binary.LittleEndian.AppendUint64(input, uint64(len(part)))
		input = append(input, part...)
	}
	digest := blake3.Sum256(input)
	return Scope{Key(binary.LittleEndian.Uint64(digest[:]))}
}

// Seed is the parent of every first block in the scope.
func (s Scope) Seed() Key { return s.seed }

// AppendKeys appends the key of each whole block of a prompt.
func (s Scope) AppendKeys(dst []Key, tokens []uint32, blockSize int) []Key {
	return s.seed.AppendChildren(dst, tokens, blockSize)
}

// AppendChildren appends the key of each whole block of tokens that follow k.
func (k Key) AppendChildren(dst []Key, tokens []uint32, blockSize int) []Key {
	if blockSize <= 0 {
		return dst
	}
	dst = slices.Grow(dst, len(tokens)/blockSize)
	data, stride := littleEndian(tokens), 4*blockSize
	for ; len(data) >= stride; data = data[stride:] {
		k = Key(xxh3.HashSeed(data[:stride], uint64(k)))
		dst = append(dst, k)
	}
	return dst
}

var hostIsLittleEndian = binary.NativeEndian.Uint16([]byte{1, 0}) == 1

// littleEndian views tokens as bytes, so that agents and routers agree on any CPU.
func littleEndian(tokens []uint32) []byte {
	if hostIsLittleEndian {
		return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(tokens))), 4*len(tokens))
	}
	data := make([]byte, 0, 4*len(tokens))
	for _, token := range tokens {
		data = binary.LittleEndian.AppendUint32(data, token)
	}
	return data
}
