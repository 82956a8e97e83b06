package msgpackevents

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/tinylib/msgp/msgp"
)

// The first bytes of some msgpack values.
const (
	oneItemList           = 0x91
	nilCode               = 0xc0
	bin8Code, bin32Code   = 0xc4, 0xc6
	uint64Code, int64Code = 0xcf, 0xd3
)

// reader consumes msgpack. After its first fault it yields zero values, so
// callers check once, at the end.
type reader struct {
	data []byte
	err  error
}

// advance moves to rest, or notes that what was expected is not there. The
// library's own errors can quote the data, so they are not passed on.
func (r *reader) advance(rest []byte, err error, expected string) {
	if err == nil {
		r.data = rest
	} else {
		r.fail(fmt.Errorf("expected %s, found %s", expected, r.found()))
	}
}

func (r *reader) found() string {
	if len(r.data) == 0 {
		return "the end of the payload"
	}
	return "a msgpack " + r.next().String()
}

func (r *reader) fail(err error) {
	if r.err == nil {
		r.err = err
	}
	r.data = nil
}

func (r *reader) next() msgp.Type { return msgp.NextType(r.data) }

// null consumes a nil if one is next.
func (r *reader) null() bool {
	if len(r.data) > 0 && r.data[0] == nilCode {
		r.data = r.data[1:]
		return true
	}
	return false
}

func (r *reader) skip() {
	rest, err := msgp.Skip(r.data)
	r.advance(rest, err, "a whole value")
}

// raw consumes a value and returns its bytes.
func (r *reader) raw() []byte {
	start := r.data
	r.skip()
	return start[:len(start)-len(r.data)]
}

// nulls consumes a list of nothing but nils if one is next.
func (r *reader) nulls() bool {
	n, rest, err := msgp.ReadArrayHeaderBytes(r.data)
	if err != nil || uint64(n) > uint64(len(rest)) || bytes.Count(rest[:n], []byte{nilCode}) != int(n) {
		return false
	}
	r.data = rest[n:]
	return true
}

var errOverlong = errors.New("a list claims more items than the payload has bytes")

// bounded keeps a false length from costing memory or time.
func (r *reader) bounded(n uint32) int {
	if uint64(n) > uint64(len(r.data)) {
		r.fail(errOverlong)
		return 0
	}
	return int(n)
}

// list reads an array's length. A nil is an empty array.
func (r *reader) list() int {
	if r.null() {
		return 0
	}
	n, rest, err := msgp.ReadArrayHeaderBytes(r.data)
	r.advance(rest, err, "an array")
	return r.bounded(n)
}

func (r *reader) pairs() int {
	n, rest, err := msgp.ReadMapHeaderBytes(r.data)
	r.advance(rest, err, "a map")
	return r.bounded(n)
}

// text reads a string without copying it. A nil is an empty string.
func (r *reader) text() []byte {
	if r.null() {
		return nil
	}
	text, rest, err := msgp.ReadStringZC(r.data)
	r.advance(rest, err, "a string")
	return text
}

// integer reads an integer of any width and sign, and keeps its 64 bits.
func (r *reader) integer() uint64 {
	if len(r.data) >= 9 && r.data[0] == uint64Code {
		n := binary.BigEndian.Uint64(r.data[1:])
		r.data = r.data[9:]
		return n
	}
	n, rest, err := msgp.ReadInt64Bytes(r.data)
	r.advance(rest, err, "an integer")
	return uint64(n)
}

// count reads a small number that is not negative. A nil is 0.
func (r *reader) count() int {
	if r.null() {
		return 0
	}
	n := r.integer()
	if n > math.MaxInt32 {
		r.fail(errors.New("a size or index is out of range"))
		return 0
	}
	return int(n)
}

func (r *reader) seconds() float64 {
	if r.next() != msgp.Float64Type {
		r.skip()
		return 0
	}
	seconds, rest, err := msgp.ReadFloat64Bytes(r.data)
	r.advance(rest, err, "a time")
	return seconds
}

// hash reads an integer, or a digest, whose last 8 bytes are what the integer would be.
func (r *reader) hash() uint64 {
	if len(r.data) == 0 || r.data[0] < bin8Code || r.data[0] > bin32Code {
		return r.integer()
	}
	digest, rest, err := msgp.ReadBytesZC(r.data)
	r.advance(rest, err, "a hash")
	var last [8]byte
	copy(last[max(0, 8-len(digest)):], digest[max(0, len(digest)-8):])
	return binary.BigEndian.Uint64(last[:])
}

func (r *reader) appendHashes(hashes []uint64) []uint64 {
	n := r.list()
	for hashes = slices.Grow(hashes, n); n > 0 && r.err == nil; n-- {
		if data := r.data; len(data) >= 9 && data[0] == uint64Code { // the usual form, without a call
			hashes, r.data = append(hashes, binary.BigEndian.Uint64(data[1:])), data[9:]
		} else {
			hashes = append(hashes, r.hash())
		}
	}
	return hashes
}
