package msgpackevents

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/tinylib/msgp/msgp"
)

// appendTokens reads a list of tokens. It also returns the position of the first
// that stands for media, or -1.
func (r *reader) appendTokens(tokens []uint32) ([]uint32, int) {
	n, firstMedia := r.list(), -1
	tokens = slices.Grow(tokens, n)
	out := tokens[len(tokens) : len(tokens)+n]
	for i := 0; i < n && r.err == nil; i++ {
		if i += r.plainTokens(out[i:]); i == n {
			break
		}
		var isText bool
		if out[i], isText = r.unusualToken(); !isText && firstMedia < 0 {
			firstMedia = i
		}
	}
	return tokens[:len(tokens)+n], firstMedia
}

// plainTokens fills out while the tokens are unsigned integers of up to 32 bits, and returns how many it read.
//
// Nearly all of a payload passes through here. Widths vary at random in real text, so they are handled without
// branching on them. Each token waits for the width of the one before, so the widths are worked out ahead.
func (r *reader) plainTokens(out []uint32) (read int) {
	for read < len(out) && len(r.data) >= 8 && tokenForms[r.data[0]].mask != 0 {
		stretch := r.data
		if len(stretch) < stretchBytes+8 {
			var padded [stretchBytes + 8]byte
			copy(padded[:], stretch)
			stretch = padded[:]
		}
		tokens, size := readStretch((*[stretchBytes + 8]byte)(stretch), min(stretchBytes, len(r.data)-7), out[read:])
		read, r.data = read+tokens, r.data[size:]
	}
	return read
}

const stretchBytes = 256

// readStretch reads the plain tokens that start before end, and returns their count and their size in bytes.
func readStretch(data *[stretchBytes + 8]byte, end int, out []uint32) (count, size int) {
	var widths [stretchBytes]byte // of a plain token, if one started at each byte
	for i := 0; i < stretchBytes; i += 8 {
		const ones = 0x0101_0101_0101_0101
		codes := binary.LittleEndian.Uint64(data[i:])
		long := codes >> 7 & ones // 0xcc, 0xcd and 0xce are followed by 1, 2 and 4 bytes
		binary.LittleEndian.PutUint64(widths[i:], ones+long+codes&long+3*(codes>>1&long))
	}
	at := uint(0)
	for limit := min(uint(end), stretchBytes); count < len(out) && at < limit; count++ {
		form := &tokenForms[data[at]]
		if form.mask == 0 {
			break
		}
		out[count] = uint32(binary.BigEndian.Uint64(data[at:at+8])>>(form.shift&63)) & form.mask
		at += uint(widths[at])
	}
	return count, int(at)
}

type tokenForm struct {
	mask  uint32 // 0 unless the token is plain
	shift uint8
}

// tokenForms says, by first byte, where a token lies in the next 8 bytes.
var tokenForms = func() (forms [256]tokenForm) {
	for first := range 0x80 {
		forms[first] = tokenForm{mask: 0x7f, shift: 56}
	}
	forms[0xcc] = tokenForm{mask: 0xff, shift: 48}
	forms[0xcd] = tokenForm{mask: 0xffff, shift: 40}
	forms[0xce] = tokenForm{mask: 0xffffffff, shift: 24}
	return forms
}()

func (r *reader) unusualToken() (token uint32, isText bool) {
	switch r.next() {
	case msgp.StrType, msgp.BinType: // TensorRT-LLM puts a media item's digest here
		r.skip()
		return 0, false
	case msgp.ArrayType: // with EAGLE, SGLang pairs each token with the next
		if r.list() != 2 {
			r.fail(errors.New("a token is a list but not a pair"))
		}
		id := r.integer()
		r.skip()
		return uint32(id), id <= math.MaxUint32
	default:
		id := r.integer()
		return uint32(id), id <= math.MaxUint32
	}
}
